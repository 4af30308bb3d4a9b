# An image for sandboxes that analyse data and draw charts, with Chinese, Japanese and Korean labels too.
#   docker build -f deploy/analysis.Dockerfile -t shutfast-analysis deploy
FROM debian:13-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates fonts-noto-cjk git python-is-python3 \
        python3-matplotlib python3-openpyxl python3-pandas python3-pip python3-scipy python3-yaml \
    && rm -rf /var/lib/apt/lists/* \
    && printf 'backend: Agg\nfont.family: DejaVu Sans, Noto Sans CJK JP\n' > /etc/shutfast-matplotlibrc
ENV MATPLOTLIBRC=/etc/shutfast-matplotlibrc
