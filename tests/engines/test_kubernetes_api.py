"""What the back end asks of a stand-in for the API server, in which no pod ever starts. It needs no rig."""

import json
import ssl
import threading
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

import pytest

from support import web
from support.certificates import certify
from support.proxies import AUTHORIZATION, CREDENTIALS, knowing_the_server, proxy_to
from support.server import one_user

pytestmark = one_user
CONFIG = """
backend = "kubernetes"
image = "localhost/sandbox:test"
limits.memory = "8G"
kubernetes = { guest_image = "localhost/shutfast:test", canary_address = "127.0.0.1" }
"""
# Only a pod that was created and then watched gives this.
POD_FAILED = "no pod starts here"


class Api(web.Handler):
    def reply(self, code, body):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def status(self, code, reason):
        self.reply(code, {"kind": "Status", "status": "Failure", "code": code, "reason": reason})

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url, cluster = urlsplit(self.path), self.server
        if not cluster.admit(self):
            return self.status(401, "Unauthorized")
        if self.command == "GET":
            name = parse_qs(url.query).get("fieldSelector", [""])[0].removeprefix("metadata.name=")
            return self.reply(200, {"metadata": {}, "items": [cluster.pods[name]] if name else []})
        if self.command == "DELETE":
            pod = cluster.pods.pop(url.path.rpartition("/")[2], None)
            return self.reply(200, pod) if pod else self.status(404, "NotFound")
        if not url.path.endswith("/pods"):
            return self.reply(201, body)
        pod = json.loads(body) | {"status": {"phase": "Failed", "message": POD_FAILED}}
        if pod["metadata"]["name"] in cluster.pods:
            return self.status(409, "AlreadyExists")
        cluster.pods[pod["metadata"]["name"]] = pod
        cluster.created.append(pod)
        return cluster.answer_creation(self, pod)

    do_GET = do_POST = do_DELETE = answer


@contextmanager
def stand_in_cluster(certificate, client_roots=()):
    with web.Site(Api) as cluster:
        cluster.pods, cluster.created = {}, []
        cluster.admit = lambda request: True
        cluster.answer_creation = lambda request, pod: request.reply(201, pod)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*certificate)
        for root in client_roots:
            context.load_verify_locations(root)
            context.verify_mode = ssl.CERT_REQUIRED
        cluster.socket = context.wrap_socket(cluster.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=cluster.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture
def certificate(scratch):
    return certify(scratch, "api")


@pytest.fixture
def cluster(certificate):
    with stand_in_cluster(certificate) as cluster:
        yield cluster


@pytest.fixture
def attempt(shutfast, scratch, certificate):
    """Tries a run, and returns its refusal."""
    shutfast = knowing_the_server(shutfast, scratch)

    def run(host, cluster_keys=None, user=None, **env):
        server = {"server": f"https://{host}", "tls-server-name": "127.0.0.1"}
        server |= {"certificate-authority": str(certificate[0]), **(cluster_keys or {})}
        kubeconfig = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": server}],
            "users": [{"name": "a", "user": user or {}}],
        }
        box = shutfast.with_env(KUBECONFIG=scratch.file("kubeconfig", json.dumps(kubeconfig)), **env)
        config = scratch.file("c.toml", CONFIG)
        return box.refusal("--config", config, "--", "true", code="isolation_unavailable")

    return run


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (lambda request, pod: request.status(504, "Timeout"), POD_FAILED),
        (lambda request, pod: request.status(500, "InternalError"), "could not create a pod"),
        (lambda request, pod: request.reply(201, b"<html>"), "could not create a pod"),
        (lambda request, pod: setattr(request, "close_connection", True), "could not create a pod"),
    ],
    ids=["retried", "failed", "unreadable", "lost"],
)
def test_no_pod_is_left_whatever_its_creation_answers(attempt, cluster, answer, said):
    cluster.answer_creation = answer
    assert said in attempt(cluster.host)
    assert (len(cluster.created), cluster.pods) == (2, {})


def test_the_control_pod_is_small(attempt, cluster):
    assert POD_FAILED in attempt(cluster.host)
    limits = {
        pod["metadata"]["labels"]["shutfast/network"]: pod["spec"]["containers"][0]["resources"]["limits"]
        for pod in cluster.created
    }
    assert limits == {"shut": {"memory": str(8 << 30)}, "control": {"memory": "96Mi"}}


def test_the_api_server_is_reached_through_a_proxy_as_kubectl_would(attempt, cluster):
    host = f"server.invalid:{cluster.port}"
    with proxy_to(cluster.port) as proxy:
        url = f"http://{CREDENTIALS}@{proxy.host}"
        assert POD_FAILED in attempt(cluster.host, HTTPS_PROXY=url, NO_PROXY="127.0.0.0/8")
        assert POD_FAILED in attempt(host, HTTPS_PROXY=url, NO_PROXY="other.test,.invalid")
        assert proxy.seen == []
        assert POD_FAILED in attempt(host, HTTPS_PROXY=url, NO_PROXY="other.test,127.0.0.1")
        assert POD_FAILED in attempt(cluster.host, {"proxy-url": url}, NO_PROXY="*")
    asked = {(seen.path, seen.headers["Proxy-Authorization"]) for seen in proxy.seen}
    assert asked == {(host, AUTHORIZATION), (cluster.host, AUTHORIZATION)}


@pytest.mark.parametrize("says_when", [True, False], ids=["expired", "rejected"])
def test_a_plugins_certificate_is_renewed(attempt, certificate, scratch, says_when):
    identities, names = {name: certify(scratch, name) for name in ("old", "new")}, []

    def issue(name, **more):
        chain, key = identities[name]
        status = {"clientCertificateData": chain.read_text(), "clientKeyData": key.read_text(), **more}
        return scratch.file("credential", json.dumps({"kind": "ExecCredential", "status": status}))

    def admit(request):
        names.append(request.connection.getpeercert()["subject"][0][0][1])
        if len(names) == 1:
            issue("new")
        return says_when or len(names) == 1 or names[-1] == "new"

    file = issue("old", expirationTimestamp="2020-01-01T00:00:00Z") if says_when else issue("old")
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "cat", "args": [str(file)]}
    with stand_in_cluster(certificate, [chain for chain, _ in identities.values()]) as cluster:
        cluster.admit = admit
        assert POD_FAILED in attempt(cluster.host, user={"exec": plugin | {"interactiveMode": "Never"}})
    assert (names.count("old"), names[-1]) == (1 if says_when else 2, "new")
