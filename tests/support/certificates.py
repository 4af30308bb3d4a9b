"""Throwaway TLS certificates for 127.0.0.1, and for server.invalid behind a proxy."""

import subprocess
from pathlib import Path

from support.files import Scratch
from support.needs import need_program


def certify(scratch: Scratch, name: str) -> tuple[Path, Path]:
    """A new self-signed certificate and its key."""
    chain, key = scratch.file(f"etc/{name}.pem"), scratch.file(f"etc/{name}.key", mode=0o600)
    command = [need_program("openssl"), "req", "-x509", "-nodes", "-days", "1", "-subj", f"/CN={name}"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", key, "-out", chain]
    command += ["-addext", "subjectAltName=IP:127.0.0.1,DNS:server.invalid"]
    command += ["-addext", "basicConstraints=critical,CA:FALSE"]
    subprocess.run(command, check=True, capture_output=True)
    return chain, key
