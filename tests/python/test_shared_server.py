"""SHUTFAST_URL and SHUTFAST_TOKEN."""

import gc
import http.server
import signal
import socket
import subprocess
import threading

import pytest

import shutfast
from shutfast import (
    DeniedError,
    InvalidRequestError,
    QuotaExceededError,
    Sandbox,
    ServerUnavailableError,
    UnauthorizedError,
)
from support.needs import need_program


def test_the_run_is_the_servers(shared):
    result = shutfast.run(command=["true"], source="coder")
    assert (result.id, "coder") in [(each["run"], each["source"]) for each in shared.details("run_started")]


def test_options_win_over_the_environment(shared, monkeypatch):
    token = shared.client().token
    monkeypatch.setenv("SHUTFAST_TOKEN", "wrong")
    with pytest.raises(UnauthorizedError):
        shutfast.run("1")
    served, private = shutfast.run("1", url=f"{shared.url}/v1/", token=token), shutfast.run("1", url="")
    started = [each["run"] for each in shared.details("run_started")]
    assert (served.id in started, private.id in started) == (True, False)


@pytest.mark.parametrize(
    "grant",
    [
        {"workspace": "."},
        {"read": ["/opt"]},
        {"write": ["/opt"]},
        {"waive": ["network"]},
        {"allow_hosts": ["localhost"]},
        {"backend": "host"},
        {"python": "/usr/bin/python3"},
        {"config_file": "policy.toml"},
    ],
    ids=lambda grant: next(iter(grant)),
)
def test_a_grant_is_refused_and_not_dropped(shared, grant):
    with pytest.raises(
        InvalidRequestError, match=f"`{next(iter(grant))}` cannot be used with a shared server"
    ):
        shutfast.run("1", **grant)


def test_a_profile_is_chosen_and_only_narrowed(shared):
    assert shutfast.run("1", profile="small", memory="128M").ok
    with pytest.raises(InvalidRequestError, match="above the 256M"):
        Sandbox(profile="small", memory="512M").start()
    with pytest.raises(DeniedError, match="other"):
        shutfast.run("1", profile="other")


def test_a_sandbox_is_removed_when_closed_dropped_or_left_at_exit(serving, program):
    serving("[tenants.acme]\nsandboxes = 1")
    with Sandbox() as first, pytest.raises(QuotaExceededError):
        Sandbox().start()
    with pytest.raises(InvalidRequestError, match="closed"):
        first.run("1")
    Sandbox().start()
    gc.collect()
    program("import shutfast; kept = shutfast.Sandbox(); kept.start()")
    assert Sandbox().run("1").ok


@pytest.mark.parametrize("streaming", [{}, {"on_stdout": print}], ids=["plain", "streaming"])
def test_a_server_that_dies_under_a_run_is_an_error(serving, meanwhile, sleeper, streaming):
    server = serving()
    waiting = meanwhile(shutfast.run, command=sleeper.argv, **streaming)
    sleeper.wait_for(1)
    server.stop(signal.SIGKILL)
    with pytest.raises(ServerUnavailableError, match="went away"):
        waiting.result()


def test_a_server_that_is_down_is_not_replaced_by_a_private_one():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(ServerUnavailableError, match=f"{url} could not be reached"):
            shutfast.run("1", url=url, token="any")


def test_some_other_server_is_told_apart():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as other:
        threading.Thread(target=other.handle_request).start()
        with pytest.raises(ServerUnavailableError, match="answered 501"):
            shutfast.run("1", url=f"http://127.0.0.1:{other.server_port}", token="any")


def test_https_is_used_only_with_a_trusted_certificate(serving, scratch, monkeypatch):
    chain, key = scratch.folder("tls") / "chain.pem", scratch.folder("tls") / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    making = [need_program("openssl"), *request.split(), "-out", chain, "-keyout", key]
    subprocess.run(making, check=True, capture_output=True)
    assert serving(f"[server]\ntls_certificate = '{chain}'\ntls_key = '{key}'").url.startswith("https:")
    with pytest.raises(ServerUnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
        shutfast.run("1")
    monkeypatch.setenv("SSL_CERT_FILE", str(chain))
    assert shutfast.run("1").ok


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_on_another_system_the_client_needs_a_server(shared, program, platform):
    printed = program(f"""
        import shutil, subprocess, sys, sysconfig, tempfile, urllib.request
        sys.platform = "{platform}"
        import shutfast
        print(shutfast.run("print(42)").stdout, end="")
        try:
            shutfast.run("1", url="")
        except shutfast.ServerUnavailableError as error:
            print(error.remedy)
    """)
    assert printed.startswith("42\nset SHUTFAST_URL")
