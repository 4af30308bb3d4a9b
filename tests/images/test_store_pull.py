"""Pulling from Debian's registry server, directly and through servers that misbehave."""

import json
import os
import random
import tempfile
import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from support import oci, proxies
from support.certificates import certify
from support.command import PATIENCE, REFUSED, finish
from support.host import wait_until
from support.oci import Layout, entry, listed, merged, store_contents, store_of, tar
from support.registry import BASIC, ENCODED, PASSWORD, USER, Answer, answering, logins_for, running
from support.terminal import Terminal

FILLER = random.Random(1).randbytes(200_000).hex()
LAYERS = [
    tar(entry("etc/release", "one"), entry("etc/old"), entry("cache/stale"), entry("filler", FILLER)),
    tar(entry("etc/.wh.old"), entry("cache/.wh..wh..opq"), oci.hard_link("again", "etc/release")),
    tar(entry("bin/tool", "tool"), oci.hard_link("bin/alias", "bin/tool"), entry(".wh.filler")),
]
TREE = dict.fromkeys(["etc", "cache", "bin"], "drwxr-xr-x")
TREE |= {"etc/release": "one", "again": "one", "bin/tool": "tool", "bin/alias": "tool"}
NAME = "team/tool:1"


@pytest.fixture(scope="module")
def layout():
    return Layout()


@pytest.fixture(scope="module")
def index(layout):
    others = [layout.image(tar(entry(name)), architecture=name) for name in ("s390x", "ppc64le")]
    return layout.index(others[0], layout.image(*LAYERS), others[1])


@pytest.fixture(scope="module")
def blobs(layout, index):
    """The digest of each thing that a pull of NAME fetches."""
    chosen = layout.read(index)["manifests"][1]
    manifest = layout.read(chosen)
    found = {"index": index, "manifest": chosen, "config": manifest["config"], "layer": manifest["layers"][0]}
    return {kind: descriptor["digest"] for kind, descriptor in found.items()}


@pytest.fixture(scope="module")
def registry(layout, index):
    with tempfile.TemporaryDirectory() as folder, running(Path(folder)) as registry:
        registry.push(layout, index, NAME)
        yield registry


@pytest.fixture
def logged_in(shutfast, scratch, registry):
    scratch.file("home/.docker/config.json", logins_for(registry.host))
    return shutfast


def pull(shutfast, server, *options, name=NAME):
    return shutfast.call("image", "pull", f"{server.host}/{name}", *options)


def refused(done) -> str:
    assert done.status == REFUSED, done
    return done.stderr


def asked_for(site, digest: str) -> list:
    return [request for request in site.seen if request.path.endswith(digest)]


def test_a_pull_with_a_login_stores_this_platforms_layers(logged_in, scratch, registry, blobs):
    done = pull(logged_in, registry)
    assert done.output == f"{registry.host}/{NAME} is {blobs['config']}\n"
    assert [line.split(": ")[-1] for line in done.stderr.splitlines()] == ["done"] * 3
    assert merged(logged_in, scratch, done.output) == TREE
    image = listed(logged_in)[f"{registry.host}/{NAME}"]
    assert (image["digest"], image["layers"]) == (blobs["index"], 3)
    assert pull(logged_in, registry).stderr.count("already stored") == 3
    assert pull(logged_in, registry, "--quiet", name=f"team/tool@{blobs['index']}").stderr == ""


def test_dockers_own_format_is_pulled(logged_in, scratch, registry):
    layout = Layout()
    name = registry.push(layout, layout.image(tar(entry("f", "docker"))), None, "--format=v2s2")
    assert merged(logged_in, scratch, pull(logged_in, registry, name=name).output) == {"f": "docker"}


def test_an_image_that_is_missing_or_for_another_platform_is_refused_by_name(
    logged_in, registry, layout, index
):
    assert "404" in refused(pull(logged_in, registry, name="team/tool:2"))
    other = layout.read(index)["manifests"][0]
    assert "linux/s390x" in refused(pull(logged_in, registry, name=f"team/tool@{other['digest']}"))
    assert "linux/s390x" in refused(
        pull(logged_in, registry, name=registry.push(layout, layout.index(other)))
    )


def test_a_terminal_is_shown_a_bar(logged_in, registry):
    terminal = Terminal()
    with logged_in.spawn("image", "pull", f"{registry.host}/{NAME}", stderr=terminal.device) as process:
        assert finish(process).status == 0
    terminal.expect("]")
    terminal.expect("\r\x1b[Kshutfast: layer 3 of 3")
    os.close(terminal.keyboard)
    os.close(terminal.device)


def test_a_missing_or_wrong_login_is_named_and_never_shown(shutfast, scratch, registry):
    scratch.file("home/.docker/config.json", logins_for("other.test", f"{registry.host}/team/too"))
    assert (
        f"no login is stored for it\n  fix: check the name, or run `docker login {registry.host}`"
        in refused(pull(shutfast, registry))
    )
    for login, cause in [
        ({"username": USER, "password": "hunter2"}, "to the stored login"),
        ({"auth": "hunter2"}, "not USER:PASSWORD in base64"),
    ]:
        scratch.file("home/.docker/config.json", json.dumps({"auths": {registry.host: login}}))
        message = refused(pull(shutfast, registry))
        assert (cause in message, "hunter2" in message) == (True, False), message
    assert store_contents(shutfast) == set()


@pytest.mark.parametrize(
    ("variable", "value", "file", "key"),
    [
        ("DOCKER_CONFIG", "docker", "docker/config.json", "https://{}/v1/"),
        ("REGISTRY_AUTH_FILE", "logins", "logins", "{}/team"),
        ("XDG_RUNTIME_DIR", "run", "run/containers/auth.json", "{}"),
        ("HOME", "home", "home/.config/containers/auth.json", "{}"),
    ],
)
def test_a_login_is_found_where_docker_or_podman_put_it(
    shutfast, scratch, registry, variable, value, file, key
):
    scratch.file(file, logins_for(key.format(registry.host)).replace("\n", "\r\n").encode("utf-8-sig"))
    assert pull(shutfast.with_env(**{variable: scratch.path / value}), registry).output


def with_helper(shutfast, scratch, host):
    answer = json.dumps({"Username": USER, "Secret": PASSWORD})
    script = f"""#!/bin/sh
        [ "$1 $(cat)" = "get {host}" ] || {{ echo credentials not found in native keychain; exit 1; }}
        printf %s '{answer}'"""
    scratch.file("bin/docker-credential-test", script, mode=0o755)
    return shutfast.with_env(PATH=f"{scratch.path}/bin:{shutfast.env['PATH']}")


def test_a_credential_helper_is_asked(shutfast, scratch, registry):
    for config in {"credsStore": "test"}, {"credsStore": "absent", "credHelpers": {registry.host: "test"}}:
        scratch.file("home/.docker/config.json", json.dumps(config))
        assert pull(with_helper(shutfast, scratch, registry.host), registry).output
    assert "no login is stored" in refused(pull(with_helper(shutfast, scratch, "other.test"), registry))
    assert "`docker-credential-test` could not be run" in refused(pull(shutfast, registry))


def behind_tokens(registry, service):
    """Each token is good for two requests."""
    uses = {}

    def answer(request):
        token = request.headers.get("Authorization", "")
        uses[token] = uses.get(token, 0) + 1
        if token.startswith("Bearer token-") and uses[token] <= 2:
            return registry.answer(request)
        challenge = f'Bearer realm="{service.url}/token",service="a b",scope="repository:all:push"'
        return Answer(401, {"WWW-Authenticate": challenge})

    return answering(answer)


def giving_tokens():
    return answering(
        lambda _: Answer(200, body=json.dumps({"access_token": f"token-{random.random()}"}).encode())
    )


@pytest.mark.parametrize("login", [None, "auth", "identitytoken"])
def test_a_bearer_token_is_fetched_and_renewed(shutfast, scratch, registry, login):
    with giving_tokens() as service, behind_tokens(registry, service) as front:
        scratch.file("home/.docker/config.json", json.dumps({"auths": {front.host: {login: ENCODED}}}))
        assert pull(shutfast, front).output
    assert len(service.seen) == 3
    request = service.seen[0]
    fields = parse_qs(request.body.decode() or urlsplit(request.path).query)
    assert (fields["scope"], fields["service"]) == (["repository:team/tool:pull"], ["a b"])
    assert request.headers["Authorization"] == (BASIC if login == "auth" else None)
    assert fields.get("refresh_token") == ([ENCODED] if login == "identitytoken" else None)


def redirecting_blobs(registry, storage):
    def answer(request):
        if request.headers["Authorization"] != BASIC:
            return Answer(401, {"WWW-Authenticate": 'Basic realm="tests"'})
        if "/blobs/" not in request.path:
            return registry.answer(request)
        is_moved = request.path.endswith("?moved")
        return Answer(307, {"Location": storage.url + request.path if is_moved else f"{request.path}?moved"})

    return answering(answer)


def test_a_redirect_to_another_server_is_sent_no_login(shutfast, scratch, registry):
    with answering(registry.answer) as storage, redirecting_blobs(registry, storage) as front:
        scratch.file("home/.docker/config.json", logins_for(front.host, storage.host))
        assert pull(shutfast, front).output
    assert [request.headers["Authorization"] for request in storage.seen] == [None] * 4


def test_a_challenge_from_a_redirects_target_is_not_answered(shutfast, scratch, registry):
    with ExitStack() as servers:
        service = servers.enter_context(giving_tokens())
        storage = servers.enter_context(behind_tokens(registry, service))
        front = servers.enter_context(redirecting_blobs(registry, storage))
        scratch.file("home/.docker/config.json", logins_for(front.host))
        assert "401" in refused(pull(shutfast, front))
    assert (len(storage.seen), service.seen) == (1, [])


def test_a_registrys_certificate_is_checked_and_the_operators_proxy_is_used(shutfast, scratch, registry):
    certificate = certify(scratch, "registry")
    with answering(registry.answer, certificate) as front, proxies.proxy_to(front.port) as proxy:
        assert "certificate" in refused(
            pull(shutfast.with_env(SSL_CERT_FILE=certify(scratch, "other")[0]), front)
        )
        shutfast = shutfast.with_env(SSL_CERT_FILE=certificate[0], https_proxy=proxy.url)
        assert pull(shutfast, front).output
        assert proxy.seen == []
        assert shutfast.call("image", "pull", f"server.invalid/{NAME}").output
    assert {(request.method, request.path) for request in proxy.seen} == {("CONNECT", "server.invalid:443")}


def test_a_registry_with_tls_cannot_redirect_to_plain_http(shutfast, scratch, registry):
    certificate = certify(scratch, "registry")
    with ExitStack() as servers:
        plain = servers.enter_context(answering(registry.answer))
        front = servers.enter_context(
            answering(lambda seen: Answer(302, {"Location": plain.url + seen.path}), certificate)
        )
        proxy = servers.enter_context(proxies.proxy_to(front.port))
        shutfast = shutfast.with_env(SSL_CERT_FILE=certificate[0], https_proxy=proxy.url)
        assert "has no TLS" in refused(shutfast.call("image", "pull", f"server.invalid/{NAME}"))
        assert plain.seen == []
        assert pull(shutfast, front).output


@pytest.mark.parametrize("changed", ["tag", "index", "manifest", "config", "layer"])
def test_content_that_does_not_match_its_digest_is_refused(shutfast, registry, blobs, changed):
    def answer(request):
        reply = registry.answer(request)
        if not request.path.endswith(blobs.get(changed, "/manifests/1")):
            return reply
        # Each still parses: the JSON has a tab for a space, and the gzip header another time.
        body = (
            reply.body[:4] + b"x" + reply.body[5:]
            if changed == "layer"
            else reply.body.replace(b" ", b"\t", 1)
        )
        return Answer(200, reply.headers if changed == "tag" else {}, body)

    with answering(answer) as front:
        name = NAME if changed == "tag" else f"team/tool@{blobs['index']}"
        assert f"but should have {blobs.get(changed, blobs['index'])}" in refused(
            pull(shutfast, front, name=name)
        )
    assert store_contents(shutfast) == set()


def test_a_layer_that_is_not_what_the_config_lists_is_refused(logged_in, registry):
    layout = Layout()
    name = registry.push(layout, layout.image(tar(entry("other")), diff_ids=[oci.digest(LAYERS[0])]))
    assert "the content of layer 1 has the digest" in refused(pull(logged_in, registry, name=name))
    assert store_contents(logged_in) == set()


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_layer_that_is_cut_off_is_resumed(shutfast, scratch, registry, blobs, has_ranges):
    def answer(request):
        if "Range" not in request.headers and request.path.endswith(blobs["layer"]):
            return replace(registry.answer(request), cut_at=100_000)
        return registry.answer(
            request if has_ranges else replace(request, headers={"Accept": request.headers["Accept"] or ""})
        )

    with answering(answer) as front:
        assert merged(shutfast, scratch, pull(shutfast, front).output) == TREE
    assert len(asked_for(front, blobs["layer"])) == 2


def test_a_pull_that_stays_cut_off_changes_nothing(shutfast, registry, blobs):
    def answer(request):
        return replace(
            registry.answer(request), cut_at=999 if request.path.endswith(blobs["layer"]) else None
        )

    with answering(answer) as front:
        assert "layer 1 was cut off" in refused(pull(shutfast, front))
    assert store_contents(shutfast) == set()


def stalling(registry, blobs, release: threading.Event):
    """Stops in the middle of the first layer, until `release` is set."""

    def answer(request):
        reply = registry.answer(request)
        if request.path.endswith(blobs["layer"]) and not release.is_set():
            return replace(reply, cut_at=100_000, before_cut=lambda: release.wait(PATIENCE))
        return reply

    return answering(answer)


def test_a_killed_pull_names_nothing_and_what_it_left_is_collected(shutfast, scratch, registry, blobs):
    release = threading.Event()
    with stalling(registry, blobs, release) as front:
        with shutfast.spawn("image", "pull", f"{front.host}/{NAME}"):
            wait_until(
                lambda: list(store_of(shutfast).glob("staging/*/archive")), "the layer is being fetched"
            )
        release.set()
        assert listed(shutfast) == {}
        assert shutfast.call("image", "collect").status == 0
        assert store_contents(shutfast) == set()
        assert merged(shutfast, scratch, pull(shutfast, front).output) == TREE


def test_two_pulls_at_once_fetch_each_layer_once(shutfast, scratch, registry, blobs):
    release = threading.Event()
    with stalling(registry, blobs, release) as front, ExitStack() as running_pulls:
        words = ["image", "pull", f"{front.host}/{NAME}"]
        pulls = [running_pulls.enter_context(shutfast.spawn(*words)) for _ in range(2)]
        wait_until(lambda: len(asked_for(front, blobs["config"])) == 2, "both have the config")
        wait_until(lambda: list(store_of(shutfast).glob("staging/*/archive")), "one is fetching")
        assert shutfast.call("image", "collect").status == 0
        release.set()
        first, second = (finish(process).output for process in pulls)
    assert first == second
    assert ["Range" in request.headers for request in asked_for(front, blobs["layer"])] == [False, True]
    assert merged(shutfast, scratch, first) == TREE
    assert list(store_of(shutfast).glob("staging/*")) == []


def as_tenant(scratch, tenant: str, *servers, **keys) -> list:
    keys = {"private_hosts": [server.host for server in servers]} | keys
    lines = [
        f"[tenants.{tenant}.registries]",
        *(f"{key} = {json.dumps(value)}" for key, value in keys.items()),
    ]
    return ["--tenant", tenant, "--config", scratch.file(f"{tenant}.toml", "\n".join(lines))]


def test_a_tenant_pulls_with_its_own_login_into_its_own_list(logged_in, scratch, registry):
    assert "no login is stored" in refused(pull(logged_in, registry, *as_tenant(scratch, "acme", registry)))
    scratch.file("acme.json", logins_for(registry.host))
    assert pull(logged_in, registry, *as_tenant(scratch, "acme", registry, logins="acme.json")).output
    assert list(listed(logged_in, "--tenant", "acme")) == [f"{registry.host}/{NAME}"]
    assert listed(logged_in) == listed(logged_in, "--tenant", "other") == {}
    assert "has no image" in refused(
        logged_in.call("image", "remove", f"{registry.host}/{NAME}", "--tenant", "other")
    )


def test_a_tenants_login_file_cannot_name_the_operators_helper(shutfast, scratch, registry):
    scratch.file("acme.json", json.dumps({"credsStore": "test"}))
    options = as_tenant(scratch, "acme", registry, logins="acme.json")
    assert "credential helper" in refused(
        pull(with_helper(shutfast, scratch, registry.host), registry, *options)
    )


def test_knowing_a_digest_gives_a_tenant_no_stored_content(logged_in, scratch, registry, blobs):
    def without_the_layer(request):
        return Answer(404) if request.path.endswith(blobs["layer"]) else registry.answer(request)

    assert pull(logged_in, registry).output
    layers = set(store_of(logged_in).glob("layers/*"))
    with answering(without_the_layer) as claimed, answering(registry.answer) as whole:
        options = as_tenant(scratch, "acme", claimed, whole)
        assert "404" in refused(pull(logged_in, claimed, *options))
        assert listed(logged_in, "--tenant", "acme") == {}
        assert "already stored" not in (done := pull(logged_in, whole, *options)).stderr
    assert set(store_of(logged_in).glob("layers/*")) == layers
    assert logged_in.call("image", "remove", f"{registry.host}/{NAME}").status == 0
    assert merged(logged_in, scratch, done.output) == TREE


@pytest.mark.parametrize("way", ["name", "redirect", "token service"])
def test_a_tenants_pull_reaches_no_private_address_that_is_not_listed(shutfast, scratch, registry, way):
    with ExitStack() as servers:
        private = servers.enter_context(
            giving_tokens() if way == "token service" else answering(registry.answer)
        )
        leading = behind_tokens if way == "token service" else redirecting_blobs
        front = servers.enter_context(leading(registry, private))
        named = private if way == "name" else front
        scratch.file("acme.json", logins_for(front.host))
        done = pull(shutfast, named, *as_tenant(scratch, "acme", front, logins="acme.json"))
        assert f"{private.host} is not a public address" in refused(done)
        assert private.seen == []
        assert pull(shutfast, named, *as_tenant(scratch, "acme", front, private, logins="acme.json")).output


def test_a_tenants_images_have_a_quota(shutfast, scratch, registry):
    assert oci.import_layers(
        shutfast, "first", tar(entry("f", bytes(1 << 20))), options=("--tenant", "acme")
    ).output
    with answering(registry.answer) as front:
        assert "limit of 1M" in refused(
            pull(shutfast, front, *as_tenant(scratch, "acme", front, storage="1M"))
        )
        assert pull(shutfast, front, *as_tenant(scratch, "acme", front, storage="2M")).output


@pytest.mark.parametrize(
    "layer",
    [tar(entry("f", bytes(3 << 20))), tar(*(entry(f"f{number}") for number in range(600)))],
    ids=["bytes", "files"],
)
def test_no_single_image_passes_a_tenants_quota(shutfast, scratch, registry, layer):
    layout = Layout()
    image = f"{registry.host}/{registry.push(layout, layout.image(layer))}"
    scratch.file("acme.json", logins_for(registry.host))

    def pull_within(storage):
        options = as_tenant(scratch, "acme", registry, logins="acme.json", storage=storage)
        return shutfast.call("image", "pull", image, *options)

    assert "limit of 2M" in refused(pull_within("2M"))
    assert store_contents(shutfast) == set()
    assert pull_within("4M").output
    assert pull_within("2M").output


def test_a_tenants_names_have_a_limit(shutfast):
    def store(name):
        return oci.import_layers(shutfast, name, tar(entry("f")), options=("--tenant", "acme"))

    assert store("first").output
    [name] = store_of(shutfast).glob("catalogs/*/names/*")
    for number in range(9_999):
        name.with_name(str(number)).hardlink_to(name)
    assert "10000 names" in refused(store("second"))
    assert store("first").output
