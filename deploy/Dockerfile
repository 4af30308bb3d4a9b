# The server, and the `kubernetes` back end's guest image. From the repository's root:
#   docker build -f deploy/Dockerfile -t shutfast .
FROM rust:1-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY .cargo .cargo
COPY crates crates
# A pod's guest is this one file, so it must need no library.
RUN cargo build --release --locked && ! readelf -l target/release/shutfast | grep -q INTERP \
    && install -d /state

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/shutfast /usr/local/bin/
COPY --from=build --chown=65532:65532 /state /state
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["shutfast"]
CMD ["serve", "--state", "/state", "--config", "/etc/shutfast/shutfast.toml"]
