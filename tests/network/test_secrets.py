"""A secret reaches its host, and nothing else."""

import base64

import pytest

from support import web
from support.certificates import certify
from support.command import printed
from support.files import unique
from support.host import descendants, memory_of
from support.needs import need
from support.server import one_user
from support.users import CURRENT
from support.web import fetching

BEARER = "{'Authorization': 'Bearer ' + os.environ['KEY']}"


@pytest.fixture
def value():
    return unique("value")


@pytest.fixture(params=["native", "landlock"])
def box(request, shutfast, tls_site, certificate, value):
    trusting = shutfast.with_env(SSL_CERT_FILE=certificate[0], KEY=value)
    return trusting.with_options("--backend", request.param, "--secret", f"KEY@{tls_site.host}")


def test_the_secret_reaches_its_host_and_is_nowhere_in_the_sandbox(box, tls_site, value):
    search = "env; cat /proc/*/environ /proc/*/cmdline; find /run /tmp /home /etc -type f -exec cat {} +"
    result = box.python(fetching(tls_site.url, headers=BEARER) + f"os.system({search!r})")
    assert printed(result).startswith("hello")
    assert tls_site.seen[0].headers["Authorization"] == f"Bearer {value}"
    assert "KEY=shutfast-placeholder-" in result["stdout"]
    assert value not in str(result)
    assert not result["truncated"]
    # This ends the first line of any key in PEM. Some shipped files in /etc speak of private keys.
    assert "PRIVATE KEY-----" not in result["stdout"]


@pytest.mark.parametrize("backend", ["native", "landlock"])
@pytest.mark.parametrize("source", ["file", "variable"])
def test_the_secret_is_not_in_the_guests_memory(shutfast, scratch, value, source, backend):
    shutfast = shutfast.with_options("--backend", backend)
    need(CURRENT.is_root, "root, to read the guest's memory")
    place = scratch.file("keys/key", value) if source == "file" else "KEY"
    keys = f'allow = ["a.invalid"], secrets.KEY = {{ host = "a.invalid", {source} = "{place}" }}'
    config = scratch.file("c.toml", f"network = {{ {keys} }}")
    with shutfast.with_env(KEY=value).start(
        "--config", config, "--", "sh", "-c", "echo began; cat"
    ) as process:
        assert process.stdout.readline() == b"began\n"
        holds = [value.encode() in memory_of(pid) for pid in [process.pid, *descendants(process.pid)]]
    assert holds[0]
    assert holds[1:]
    assert not any(holds[1:])


def test_it_goes_to_no_other_host_even_across_a_redirect(box, tls_site, certificate, site, value):
    with web.site(certificate) as other:
        urls = f"{tls_site.url}/redirect?{other.url}", f"{tls_site.url}/redirect?{site.url}"
        result = box.python(fetching(*urls, headers=BEARER), "--allow-host", f"{other.host},{site.host}")
    assert printed(result) == "hello\nhello"
    assert [seen.headers["Authorization"] for seen in tls_site.seen] == [f"Bearer {value}"] * 2
    for seen in *other.seen, *site.seen:
        assert seen.headers["Authorization"].startswith("Bearer shutfast-placeholder-")


@one_user
def test_it_goes_only_in_its_header_and_to_no_other_site_on_that_host(box, tls_site, value):
    curl = f'curl -sS -o /dev/null -w "%{{http_code}} " {tls_site.url}/$KEY -H "Authorization: $KEY"'
    script = f'{curl} -H "X-Echo: $KEY" -d $KEY; {curl} -X TRACE; {curl} -H "Host: other.invalid"'
    assert printed(box.sh(script)) == "200 200 403"
    posted, traced = tls_site.seen
    assert posted.headers["Authorization"] == value
    assert value not in f"{posted.path} {posted.body} {posted.headers['X-Echo']} {traced.headers}"


@one_user
def test_it_never_goes_in_the_clear(shutfast, site, value):
    box = shutfast.with_env(KEY=value).with_options("--secret", f"KEY@{site.host}")
    assert printed(box.python(fetching(site.url, headers=BEARER))) == "hello"
    assert value not in str(site.seen[0].headers)


def test_a_server_that_cannot_prove_who_it_is_gets_nothing(box, scratch, tls_site):
    untrusting = box.with_env(SSL_CERT_FILE=certify(scratch, "another")[0])
    said = printed(untrusting.python(fetching(tls_site.url, headers=BEARER)))
    assert ("502" in said, "certificate" in said, tls_site.seen) == (True, True, [])


@one_user
def test_a_password_is_put_into_basic_authentication_on_a_kept_connection(box, tls_site, value):
    assert printed(box.sh(f'curl -sS -u "ada:$KEY" {tls_site.url}/1 {tls_site.url}/2')) == "hellohello"
    wanted = "Basic " + base64.b64encode(f"ada:{value}".encode()).decode()
    assert [seen.headers["Authorization"] for seen in tls_site.seen] == [wanted] * 2


def test_a_server_keeps_it_out_of_its_records(own_server, scratch, tls_site, certificate, value):
    key = scratch.file("keys/key", f"\ufeff{value}\r\n")
    own_server.shutfast = own_server.shutfast.with_env(SSL_CERT_FILE=certificate[0])
    api = own_server.start(f"""
        network.allow = ["{tls_site.host}"]
        network.secrets.Key = {{ host = "{tls_site.host}", header = "X-Api-Key", file = "{key}" }}
        [profiles.offline]
        network.allow = []
        [tenants.acme]
        profiles = ["default", "offline"]
    """).client("acme")
    result = api.sandbox().python(fetching(tls_site.url, headers="{'x-api-key': os.environ['Key']}"))
    assert (printed(result), tls_site.seen[0].headers["X-Api-Key"]) == ("hello", value)
    assert printed(api.fresh.sh("echo $Key$https_proxy", profile="offline")) == ""
    assert own_server.details("network_allowed")[0]["secrets"] == ["Key"]
    own_server.stop()
    records = [own_server.log_file, *(path for path in own_server.state.iterdir() if path.is_file())]
    assert not any(value.encode() in path.read_bytes() for path in records)


@one_user
@pytest.mark.parametrize(
    ("keys", "options", "named"),
    [
        ('host = "b.invalid", variable = "KEY"', [], "not on the allow-list"),
        ('host = "*.a.invalid", variable = "KEY"', [], "name one host"),
        ('host = "a.invalid", variable = "KEY", header = "Host"', [], "header"),
        ('host = "a.invalid"', [], "`file` and `variable`"),
        ('host = "a.invalid", variable = "UNSET"', [], "not set"),
        ('host = "a.invalid", file = "keys/two-lines"', [], "one line"),
        ('host = "a.invalid", file = "keys/key"', ["--read", "keys"], "overlaps"),
        ('host = "a.invalid", file = "/etc/os-release"', [], "every sandbox sees"),
        ('host = "a.invalid", variable = "KEY"', ["--env", "KEY"], "plain variable"),
        ('host = "a.invalid", variable = "OTHER"', ["--env", "OTHER=1"], "plain variable"),
        ('host = "a.invalid", variable = "VALUE"', [], "not set"),
        ('host = "a.invalid", value = "VALUE"', [], "unknown key"),
    ],
)
def test_a_secret_that_could_leak_or_is_missing_is_refused(shutfast, scratch, value, keys, options, named):
    scratch.file("keys/key", value), scratch.file("keys/two-lines", f"{value}\nmore")
    text = f'network.allow = ["a.invalid"]\nnetwork.secrets.KEY = {{ {keys.replace("VALUE", value)} }}'
    said = shutfast.with_env(KEY=value).refusal(
        "--config", scratch.file("c.toml", text), *options, "--", "true"
    )
    assert named in said
    assert value not in said
