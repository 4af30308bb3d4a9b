"""nginx on loopback, ending TLS in front of a server, with the config that a page of the docs gives."""

import re
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from support import REPOSITORY
from support.certificates import certify
from support.host import WAIT, wait_until
from support.needs import SYSTEM_PATH, need_program
from support.server import Server

CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port} ssl reuseport;
        ssl_certificate {chain}; ssl_certificate_key {key};
        {location}
    }}
}}
"""


@contextmanager
def behind_nginx(server: Server, folder: Path, page: str = "console.md") -> Iterator[str]:
    """The proxy's URL. Its certificate is `etc/proxy.pem` in the server's scratch folder."""
    nginx = need_program("nginx", f"/usr/sbin:{SYSTEM_PATH}")
    chain, key = certify(server.scratch, "proxy")
    documented = re.search(r"```nginx\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.S)[1]
    location = documented.replace("http://127.0.0.1:7878", server.url)
    # This socket never listens. It keeps other programs off the port, which it shares with nginx.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        (folder / "nginx.conf").write_text(CONFIG.format(port=port, chain=chain, key=key, location=location))
        process = subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"])
        try:
            wait_until((folder / "nginx.pid").exists, "nginx listens")
            yield f"https://127.0.0.1:{port}"
        finally:
            process.terminate()
            process.wait(WAIT)
