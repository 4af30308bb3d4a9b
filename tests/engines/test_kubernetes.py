"""A real one-node cluster. A stand-in enforces its NetworkPolicy: see scripts/engines.d/cluster."""

import json
from contextlib import contextmanager

import pytest

from support import REPOSITORY
from support.client import Client, Reply
from support.command import printed
from support.engines import BARE_IMAGE, IMAGE, beside_engines, config_for, engine, on_engine, rig
from support.host import wait_until
from support.proxies import proxy_to
from support.server import one_user

pytestmark = one_user


@pytest.fixture
def box(shutfast, scratch):
    return on_engine(shutfast, scratch, "kubernetes")


@contextmanager
def applied(thing):
    engine("kubectl", "create", "--filename=-", input=json.dumps(thing))
    try:
        yield
    finally:
        engine("kubectl", "delete", "--filename=-", "--ignore-not-found", input=json.dumps(thing))


def pods(*options):
    found = json.loads(engine("kubectl", "get", "pods", "--output=json", *options))["items"]
    return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]


def test_a_pod_has_no_token_no_root_and_is_deleted(box):
    result = box.sh("id -u; ls /var/run/secrets; env; touch /usr/x; echo made > /workspace/file; cat file")
    assert int(result["stdout"].split()[0]) > 65535
    assert result["stdout"].endswith("made\n")
    assert "KUBERNETES" not in result["stdout"]
    assert "No such file" in result["stderr"]
    assert "Read-only" in result["stderr"]
    assert "NetworkPolicy" in result["enforcement"]["guarantees"]["network"]["by"]
    assert pods() == []


def test_a_pod_is_used_through_a_proxy(box, scratch):
    kubeconfig = json.loads(engine("kubectl", "config", "view", "--raw", "--output=json"))
    with proxy_to(6443) as proxy:
        kubeconfig["clusters"][0]["cluster"]["proxy-url"] = proxy.url
        box = box.with_env(KUBECONFIG=scratch.file("kubeconfig", json.dumps(kubeconfig)))
        assert printed(box.sh("echo ran")) == "ran"
    assert {seen.method for seen in proxy.seen} == {"CONNECT"}


def test_a_cluster_that_ignores_the_policy_is_refused(box):
    (rig() / "cluster/enforce").unlink()
    try:
        assert "does not enforce" in box.refusal("--", "true", code="isolation_unavailable")
    finally:
        (rig() / "cluster/enforce").touch()
    assert pods() == []


def test_a_canary_that_no_pod_can_reach_proves_nothing(shutfast, scratch):
    config = scratch.file(
        "c.toml", config_for("kubernetes").replace("pool", 'canary_address = "127.0.0.1", pool')
    )
    assert "would prove nothing" in beside_engines(shutfast).refusal(
        "--config", config, "--", "true", code="isolation_unavailable"
    )


def test_a_policy_that_opens_the_network_is_refused(box):
    spec = {"podSelector": {}, "egress": [{"ports": [{"port": 53, "protocol": "UDP"}]}]}
    with applied(
        {
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {"name": "dns"},
            "spec": spec,
        }
    ):
        assert "`dns`" in box.refusal("--", "true", code="isolation_unavailable")


def test_a_pooled_pod_is_not_used_once_its_policy_has_changed(own_server):
    own_server.shutfast = beside_engines(own_server.shutfast)
    api, policy = (
        own_server.start(config_for("kubernetes", pool=1)).client(),
        "networkpolicy/shutfast-deny-all",
    )
    assert printed(api.fresh.sh("echo ran")) == "ran"
    engine("kubectl", "patch", policy, "--patch", '{"spec": {"policyTypes": ["Ingress"]}}')
    try:
        assert "has been changed" in api.fresh.submit(command=["true"]).refusal("isolation_unavailable")
    finally:
        engine("kubectl", "delete", policy)
        own_server.stop()
        engine("kubectl", "delete", "pods", "--all", "--wait=false")


def test_a_missing_image_and_a_host_folder_are_refused(box, workspace):
    assert "ErrImageNeverPull" in box.refusal(
        "--image", "localhost/absent:1", "--", "true", code="isolation_unavailable"
    )
    assert "another machine" in box.refusal("--workspace", workspace, "--", "true")


def test_a_lost_pod_is_reported_and_replaced_and_orphans_are_collected(own_server):
    own_server.shutfast = beside_engines(own_server.shutfast)
    api = own_server.start(config_for("kubernetes", pool=1)).client()
    box = api.sandbox()
    with box.send(command=["sh", "-c", "touch began; sleep 100"]) as waiting:
        wait_until(box.names, "the run has begun")
        engine("kubectl", "delete", "pods", "--all", "--wait=false")
        assert "pod was deleted" in Reply.read(waiting).refusal("sandbox_lost")
    result = box.sh("ls; echo back")
    assert (printed(result), result["state_lost"]) == ("back", True)
    wait_until(lambda: len(pods("--field-selector=status.phase=Running")) >= 2, "the pool has a pod again")

    left = {pod["metadata"]["name"] for pod in pods("--field-selector=status.phase=Running")}
    own_server.stop(9)
    wait_until(lambda: not pods("--field-selector=status.phase=Running"), "its pods have ended")
    own_server.start(config_for("kubernetes"))
    assert left.isdisjoint(pod["metadata"]["name"] for pod in pods())


def test_the_chart_installs_a_server_that_runs_code(user):
    values = {"image": BARE_IMAGE, "sandbox.image": IMAGE, "sandbox.pool": 0, "allowPlainHttp": "true"}
    # The rig has no storage, and no proxy for the API's service address.
    values |= {
        "persistence.enabled": "false",
        "env.KUBERNETES_SERVICE_HOST": "10.99.0.1",
        "env.KUBERNETES_SERVICE_PORT": 6443,
    }
    values |= {
        "server.sandbox_ttl": "2h",
        "extraVolumes[0].name": "more",
        "extraVolumes[0].secret.secretName": "trial-config",
        "extraVolumeMounts[0].name": "more",
        "extraVolumeMounts[0].mountPath": "/etc/more",
    }
    settings = [f"--set={key}={value}" for key, value in values.items()]
    engine(
        "helm",
        "install",
        "trial",
        REPOSITORY / "deploy/helm/shutfast",
        "--namespace=default",
        "--wait",
        "--timeout=80s",
        *settings,
    )
    try:
        token = engine(
            "kubectl",
            "exec",
            "--namespace=default",
            "deployment/trial",
            "--",
            "shutfast",
            "token",
            "create",
            "--tenant=a",
        )
        api = Client(f"http://{pods('--namespace=default')[0]['status']['podIP']}:7878", token)
        result = api.fresh.python("print(6 * 7)")
        assert (printed(result), result["enforcement"]["backend"]) == ("42", "kubernetes")
        assert "2h" in api.post("/v1/sandboxes", {"ttl": "3h"}).refusal("invalid_request", "denied")
        rights = engine(
            "kubectl",
            "auth",
            "can-i",
            "--list",
            "--as=system:serviceaccount:default:trial",
            "--namespace=default",
        )
        assert "pods" not in rights
    finally:
        engine("helm", "uninstall", "trial", "--namespace=default")
