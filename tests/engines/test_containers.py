"""Docker, Podman and gVisor: what the conformance suite does not cover."""

import http.server
import json
import os
import signal
import threading
from pathlib import Path

import pytest

from support.command import ending, finish, printed
from support.engines import BARE_IMAGE, IMAGE, beside_engines, boxes, config_for, engine, on_engine, rig
from support.host import is_alive, wait_until
from support.server import one_user
from support.users import USERS

as_root = pytest.mark.parametrize("user", USERS[:1], ids=str)
each_engine = pytest.mark.parametrize("name", ["docker", "podman", "gvisor"])


def stand_in(shutfast, scratch, name, script):
    """Puts a script first on the PATH, under an engine's name."""
    file = scratch.file(f"fake/{name}", f"#!/bin/bash\n{script}\n", mode=0o755)
    return shutfast.with_env(PATH=f"{file.parent}:{shutfast.env['PATH']}")


def refusal_to_mark(box, workspace, *options):
    said = box.refusal(*options, "--workspace", workspace, "--", "touch", "ran", code="isolation_unavailable")
    assert list(workspace.iterdir()) == []
    return said


@as_root
@each_engine
def test_a_run_is_confined_reported_and_removed(shutfast, scratch, workspace, name):
    canary, shown = scratch.canary(), scratch.canary('odd, "name"/file')
    script = f"cat {canary.path} '{shown.path}'; echo new > made; id -u; uname -v"
    result = on_engine(shutfast, scratch, name).sh(
        script, "--workspace", workspace, "--read", shown.path.parent
    )
    assert canary.secret not in result["stdout"]
    assert shown.secret in result["stdout"]
    assert (os.uname().version in result["stdout"]) == (name != "gvisor")
    assert ((workspace / "made").stat().st_uid, result["enforcement"]["isolation"]) == (0, "full")
    assert boxes(name) == []
    assert "shutfast-mounts" not in Path("/proc/self/mountinfo").read_text()


@as_root
@pytest.mark.parametrize("name", ["docker", "podman"])
def test_a_review_is_made_in_a_copy(shutfast, scratch, workspace, name):
    (workspace / "old").write_text("old")
    box = on_engine(shutfast, scratch, name)
    changes = box.sh("mv old new", "--review", "--workspace", workspace)["changes"]
    assert (changes["added"], changes["deleted"], bool(changes["copied"])) == (["new"], ["old"], True)
    assert os.listdir(workspace) == ["old"]
    assert box.call("changes", "apply", changes["id"]).status == 0
    assert os.listdir(workspace) == ["new"]


def test_auto_with_an_image_takes_an_engine(shutfast):
    assert beside_engines(shutfast).enforcement("--image", IMAGE)["backend"] == "docker"


@one_user
def test_an_image_with_no_libc_or_shell_works(shutfast):
    assert "shutfast" in printed(
        beside_engines(shutfast).result("--image", BARE_IMAGE, "--", "shutfast", "--version")
    )


@one_user
@pytest.mark.parametrize("pull", ["true", "false"])
def test_a_missing_image_is_pulled_or_refused(shutfast, scratch, workspace, pull):
    asked = []

    class EmptyRegistry(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), EmptyRegistry) as registry:
        threading.Thread(target=registry.serve_forever, args=[0.02], daemon=True).start()
        options = "--config", scratch.file("c.toml", f"pull = {pull}"), "--backend", "docker"
        image = f"127.0.0.1:{registry.server_port}/absent"
        assert "does not have the image" in refusal_to_mark(
            beside_engines(shutfast), workspace, *options, "--image", image
        )
        registry.shutdown()
    assert bool(asked) == (pull == "true")


@one_user
def test_an_image_that_declares_a_volume_is_refused(shutfast, workspace):
    engine("docker", "import", "--change", "VOLUME /data", rig() / "guest.tar", "localhost/volume:test")
    options = "--backend", "docker", "--image", "localhost/volume:test"
    assert "`/data`" in refusal_to_mark(beside_engines(shutfast), workspace, *options)


@one_user
@pytest.mark.parametrize(
    "script",
    ["echo '[{}]'", "yes | head -c 20M", 'case $1 in run) exec {binary} __guest;; *) echo "[{{}}]";; esac'],
    ids=["agrees", "babbles", "runs-on-the-host"],
)
def test_an_engine_that_answers_yes_to_everything_is_refused(shutfast, scratch, workspace, script):
    script = script.format(binary=shutfast.binary) if "binary" in script else script
    refusal_to_mark(
        stand_in(shutfast, scratch, "docker", script), workspace, "--backend", "docker", "--image", IMAGE
    )


@one_user
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("/--memory*/--env=A", "memory"),
        ("/--network=none/--network=host", "network"),
        ("/--read-only/--env=A", "read-only"),
        ("/--cap-drop=ALL/--env=A", "capabilities"),
        ("/--ipc=private/--ipc=host", "IPC"),
        ("/--workdir=*/--pid=host", "PID"),
        ("/--workdir=*/--volume=/usr/share:/extra:ro", "/extra"),
        ("/--user=*/--user=0", "user"),
        ("/--shm-size=*/--shm-size=1g", "disk"),
    ],
)
def test_an_engine_that_drops_what_was_asked_is_refused(shutfast, scratch, workspace, change, named):
    _, old, new = change.split("/", 2)
    script = f'from={old!r} to={new!r}; exec {rig()}/bin/docker "${{@/#$from/$to}}"'
    box = stand_in(shutfast, scratch, "docker", script)
    assert named in refusal_to_mark(box, workspace, "--backend", "docker", "--image", IMAGE)
    assert boxes("docker") == []


@one_user
def test_a_runtime_that_is_not_gvisor_is_refused(shutfast, workspace):
    options = "--backend", "docker", "--image", IMAGE, "--runtime", "not-runsc"
    assert "host's own kernel" in refusal_to_mark(beside_engines(shutfast), workspace, *options)


@one_user
def test_rootless_podman_dropping_its_limits_is_refused(shutfast, scratch, workspace):
    box = on_engine(shutfast, scratch, "podman")
    assert "`memory`" in refusal_to_mark(box, workspace)
    result = box.sh("touch ran", "--workspace", workspace, "--waive", "memory")
    assert (ending(result), result["enforcement"]["isolation"]) == (("exited", 0), "partial")
    assert (workspace / "ran").stat().st_uid == shutfast.user.uid


@one_user
def test_nerdctl_is_asked_in_its_own_terms(shutfast, scratch):
    """The stand-in has Docker do the work, and answers for containerd."""
    namespaces = ", ".join(f'{{"type": "{kind}"}}' for kind in ["pid", "ipc", "mount", "network"])
    linux = f'{{"namespaces": [{namespaces}], "resources": {{"memory": {{"limit": LIMIT}}}}}}'
    record = scratch.file("record", f'[{{"Spec": {{"root": {{"readonly": true}}, "linux": {linux}}}}}]')
    script = f"""echo "$*" >> {scratch.path}/calls
        [ "$3" != --mode=native ] || exec sed s/LIMIT/$LIMIT/ {record}
        exec {rig()}/bin/docker "$@" """
    box = stand_in(shutfast, scratch, "nerdctl", script).with_options(
        "--backend", "nerdctl", "--image", IMAGE
    )
    assert box.with_env(LIMIT=1 << 30).enforcement()["backend"] == "nerdctl"
    assert "`memory`" in box.with_env(LIMIT=0).refusal("--", "true", code="isolation_unavailable")
    assert "io.containerd" in box.refusal("--runtime", "runsc", "--", "true", code="isolation_unavailable")
    assert "comma" in box.refusal("--read", scratch.folder("a,b"), "--", "true")
    run, inspect, *_ = (scratch.path / "calls").read_text().splitlines()
    assert {"--rm", "--read-only", "--network=none", "--cap-drop=ALL", f"--memory={1 << 30}"} <= set(
        run.split()
    )
    assert "--no-healthcheck" in run.split()
    assert inspect.startswith("container inspect --mode=native shutfast-")


@one_user
def test_a_nerdctl_from_before_health_checks_works_and_one_that_runs_them_is_refused(shutfast, scratch):
    namespaces = [{"type": kind} for kind in ["pid", "ipc", "mount", "network"]]
    spec = {"root": {"readonly": True}, "linux": {"namespaces": namespaces}}
    script = f"""case " $* " in *" --no-healthcheck "*) echo "unknown flag" >&2; exit 1;; esac
        [ "$3" != --mode=native ] || exec echo "$RECORD"
        exec {rig()}/bin/docker "$@" """
    box = stand_in(shutfast, scratch, "nerdctl", script)
    box = box.with_options("--backend", "nerdctl", "--image", IMAGE, "--waive", "memory")
    assert printed(box.with_env(RECORD=json.dumps([{"Spec": spec}])).sh("echo ran")) == "ran"
    labels = {"nerdctl/healthcheck": json.dumps({"Test": ["CMD", "true"]})}
    checked = box.with_env(RECORD=json.dumps([{"Spec": spec, "Labels": labels}]))
    assert "health check" in checked.refusal("--", "true", code="isolation_unavailable")


@as_root
@pytest.mark.parametrize("name", ["docker", "podman"])
def test_an_engine_that_would_run_a_health_check_is_refused(shutfast, scratch, workspace, name):
    script = f'exec {rig()}/bin/{name} "${{@/--no-healthcheck/--health-cmd=true}}"'
    box = stand_in(shutfast, scratch, name, script)
    assert "health check" in refusal_to_mark(box, workspace, "--backend", name, "--image", IMAGE)


@as_root
def test_podman_has_no_detach_keys_and_none_of_the_hosts_subscriptions(shutfast, scratch, workspace):
    keys = scratch.file("rhel/entitlement.pem", "the host's").parent
    mounts = scratch.file("containers/mounts.conf", f"{keys}:/run/secrets\n")

    def podman(words):
        script = f"""echo "$*" >> {scratch.path}/calls
            exec unshare --mount sh -c 'mount --bind {mounts.parent} /usr/share/containers; exec "$@"' - \\
                {rig()}/bin/podman {words}"""
        box = stand_in(shutfast, scratch, "podman", script)
        return box.with_options("--backend", "podman", "--image", IMAGE)

    assert "No such file" in podman('"$@"').sh("ls /run/secrets")["stderr"]
    assert "--detach-keys=" in (scratch.path / "calls").read_text().split()
    assert "`/run/secrets`" in refusal_to_mark(podman('"${@/--default-mounts-file=*/--env=A=}"'), workspace)


@as_root
def test_a_podman_that_takes_no_mounts_file_works(shutfast, scratch):
    script = f"""case "$*" in *--default-mounts-file*) echo "unknown flag" >&2; exit 125;; esac
        exec {rig()}/bin/podman "$@" """
    box = stand_in(shutfast, scratch, "podman", script)
    assert printed(box.sh("echo ran", "--backend", "podman", "--image", IMAGE)) == "ran"


@as_root
def test_what_podman_adds_in_fips_mode_is_accepted(shutfast, scratch, workspace):
    marker, policy = scratch.file("secrets/system-fips"), scratch.file("policy/config", "FIPS\n")
    # Podman makes those mounts as it makes the ones in a mounts.conf.
    mounts = scratch.file(
        "mounts.conf", f"{marker.parent}:/run/secrets\n{policy.parent}:/etc/crypto-policies/back-ends"
    )
    script = f'file={mounts}; exec {rig()}/bin/podman "${{@/file=\\/dev\\/null/file=$file}}"'
    box = stand_in(shutfast, scratch, "podman", script).with_options("--backend", "podman", "--image", IMAGE)
    assert printed(box.sh("ls /run/secrets")) == "system-fips"
    marker.write_text("a secret")
    assert "`/run/secrets`" in refusal_to_mark(box, workspace)


@as_root
@each_engine
def test_a_killed_shutfast_leaves_no_container(shutfast, scratch, name):
    with on_engine(shutfast, scratch, name).start("--", "sh", "-c", "echo began; sleep 100") as process:
        assert process.stdout.readline() == b"began\n"
        assert len(boxes(name)) == 1
        process.kill()
    wait_until(lambda: not boxes(name), "the container has gone")


@as_root
def test_a_server_collects_containers_whose_owner_has_died(own_server):
    own_server.shutfast = beside_engines(own_server.shutfast)
    boot, namespace = (
        Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        os.stat("/proc/self/ns/pid").st_ino,
    )
    ours, anothers = (
        engine(
            "docker",
            "create",
            "--label",
            f"shutfast.owner={machine}_{namespace}_{os.getpid()}_1",
            IMAGE,
            "true",
        )[:12]
        for machine in (boot, "elsewhere")
    )
    own_server.start(config_for("docker"))
    assert boxes("docker") == [anothers] != [ours]
    engine("docker", "rm", anothers)


@one_user
@pytest.mark.parametrize("name", ["docker", "gvisor"])
def test_a_terminal_can_be_resized_and_its_program_signalled(own_server, name):
    own_server.shutfast = beside_engines(own_server.shutfast)
    api = own_server.start(config_for(name)).client()
    script = "trap 'stty size; exit 3' TERM; echo ready; while :; do sleep 0.1; done"
    run = api.sandbox().start(script, terminal={}, open_stdin=True)
    wait_until(lambda: "ready" in api.get(f"/v1/runs/{run}").ok()["stdout"], "the program is ready")
    api.post(f"/v1/runs/{run}/resize", {"rows": 11, "columns": 22}).ok(204)
    api.post(f"/v1/runs/{run}/signal", {"signal": "TERM"}).ok(204)
    result = api.wait(run)
    assert ending(result) == ("exited", 3)
    assert "11 22" in result["stdout"]


@pytest.mark.parametrize("name", ["docker", "gvisor"])
def test_a_persistent_sandbox_keeps_its_state_and_its_workspace(own_server, name):
    own_server.shutfast = beside_engines(own_server.shutfast)
    api = own_server.start(config_for(name)).client()
    box = api.sandbox(limits={"disk": "16M"})
    box.put("data/in", b"41").ok()
    box.python("x = int(open('data/in').read())")
    assert box.python("x + 1")["results"] == [{"text/plain": "42"}]
    own_server.restart()
    box = own_server.again(api).attach(box.id)
    assert (box.get("data/in").content, box.sh("true")["state_lost"]) == (b"41", True)
    assert (
        box.sh("for n in 1 2 3 4 5; do head -c 4M /dev/zero > $n; done; sleep 15")["outcome"] == "out_of_disk"
    )
    own_server.stop()
    assert boxes(name) == []


@one_user
def test_the_engine_dying_is_an_error_and_its_return_is_enough(shutfast, scratch, workspace):
    box, daemon = on_engine(shutfast, scratch, "docker"), int((rig() / "docker.pid").read_text())
    with box.start("--json", "--", "sh", "-c", "sleep 100") as process:
        wait_until(
            lambda: (
                "sleep"
                in "".join(engine("docker", "top", each) for each in engine("docker", "ps", "-q").split())
            ),
            "it runs",
        )
        os.kill(daemon, signal.SIGKILL)
        try:
            assert "docker" in finish(process).refusal("sandbox_lost")
            assert "could not be reached" in refusal_to_mark(box, workspace)
        finally:
            wait_until(lambda: not is_alive(daemon), "the daemon has gone")
            (rig() / "docker.pid").unlink()
            engine("start-docker")
    assert printed(box.sh("echo back")) == "back"
    wait_until(lambda: not boxes("docker"), "the lost container has gone")


@one_user
def test_doctor_reports_each_engine(shutfast):
    engines = beside_engines(shutfast).call("doctor", "--json").json["engines"]
    assert [(each["name"], each["reachable"]) for each in engines] == [
        ("docker", True),
        ("podman", None),
        ("nerdctl", False),
    ]
    tried = beside_engines(shutfast).call("doctor", "--json", "--image", IMAGE).json
    assert [each["reachable"] for each in tried["engines"]] == [True, True, False]
    assert (tried["auto"], [each["usable"] for each in tried["backends"]]) == ("docker", [True, False, False])
