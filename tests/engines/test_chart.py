"""What the Helm chart renders. test_kubernetes.py installs it."""

import json
import re
import subprocess
import textwrap
import tomllib

import pytest

from support import REPOSITORY
from support.engines import rig

REQUIRED = {"image": "localhost/a", "sandbox": {"image": "localhost/b"}, "tlsSecret": "tls"}


def render(**values):
    rig()
    words = ["helm", "template", "trial", REPOSITORY / "deploy/helm/shutfast", "--values=-"]
    return subprocess.run(words, input=json.dumps(REQUIRED | values), capture_output=True, text=True)


def config_in(rendered):
    assert rendered.returncode == 0, rendered.stderr
    return tomllib.loads(textwrap.dedent(re.search(r"(?s)shutfast.toml: \|\n(.*?)\n---", rendered.stdout)[1]))


@pytest.mark.parametrize("form", ["[server]\n{}", "server.{}", "server = {{ {} }}"])
def test_any_server_key_can_be_set(form):
    config = 'kubernetes.start_timeout = "5m"\nlimits.cpus = 1.5\n' + form.format('listen = "[::]:9000"')
    rendered = render(config=config, server={"pool": 8, "flush_audit": True, "sandbox_ttl": "2h"})
    found = config_in(rendered)
    assert found["server"] == {
        "listen": "[::]:9000",
        "pool": 8,
        "flush_audit": True,
        "sandbox_ttl": "2h",
        "tls_certificate": "/etc/shutfast-tls/tls.crt",
        "tls_key": "/etc/shutfast-tls/tls.key",
    }
    assert type(found["server"]["pool"]) is int
    assert (found["kubernetes"]["start_timeout"], found["limits"]) == ("5m", {"cpus": 1.5})
    assert "containerPort: 9000" in rendered.stdout


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"config": "[server"}, "not valid TOML"),
        ({"config": 'kubernetes.namespace = "other"'}, "sandbox.namespace"),
        ({"config": 'backend = "host"'}, "config sets backend"),
        ({"tlsSecret": ""}, "allowPlainHttp"),
    ],
)
def test_bad_values_are_refused_with_the_fix(values, named):
    rendered = render(**values)
    assert rendered.returncode != 0
    assert named in rendered.stderr
