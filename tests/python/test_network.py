"""The client's options for hosts, secrets and packages."""

import shutfast
from support import web
from support.certificates import certify


def test_a_sandbox_installs_a_package_and_reports_a_blocked_host():
    with web.site() as index:
        web.publish_wheel(index)
        with shutfast.Sandbox(allow_hosts=[index.host], pip_index=f"{index.url}/simple") as sandbox:
            assert sandbox.install("greeting").ok
            assert sandbox.run("import greeting; print(greeting.WORD)").stdout == "from pip\n"
            [blocked] = sandbox.run(web.fetching("http://api.invalid")).blocked_hosts
    assert blocked["grant"] == "api.invalid"


def test_a_secret_is_sent_from_the_callers_variable(scratch, monkeypatch):
    certificate = certify(scratch, "site")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    monkeypatch.setenv("MY_KEY", "the value")
    with web.site(certificate) as site:
        code = web.fetching(site.url, headers="{'Authorization': os.environ['A.KEY']}")
        secrets = {"A.KEY": {"host": site.host, "variable": "MY_KEY"}}
        assert shutfast.run(code, allow_hosts=[site.host], secrets=secrets).stdout == "hello\n"
    assert site.seen[0].headers["Authorization"] == "the value"
