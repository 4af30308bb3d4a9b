"""shutfast inside a container: `native` under deploy/compose.yaml, and `landlock` under Docker's defaults."""

import json
import os
import subprocess
import textwrap

import pytest

from support import REPOSITORY
from support.command import PATIENCE, REFUSED, Done, printed
from support.engines import IMAGE, rig
from support.users import USERS

as_root = pytest.mark.parametrize("user", USERS[:1], ids=str)
COMPOSE_FILE = REPOSITORY / "deploy/compose.yaml"


def call(*words: object, **options: object) -> Done:
    rig()
    argv = list(map(str, words))
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE, **options)
    return Done(argv, done.returncode, done.stdout, done.stderr)


@pytest.fixture
def composed(binary, user, scratch):
    """Runs a command under the Compose file itself, as process 1, with the test's folder and no network."""
    volumes = [f"{scratch.path}:{scratch.path}"]
    more = scratch.file(
        "more.json", json.dumps({"services": {"shutfast": {"network_mode": "none", "volumes": volumes}}})
    )
    env = os.environ | {
        "SHUTFAST_IMAGE": IMAGE,
        "SHUTFAST_BIN": str(binary),
        "SHUTFAST_USER": f"{user.uid}:{user.gid}",
    }
    start = ["docker-compose", "--file", COMPOSE_FILE, "--file", more, "run", "--rm", "shutfast"]
    return lambda *words: call(*start, *words, env=env)


@pytest.fixture
def plain(binary, user, scratch):
    """The same, with Docker's defaults or with `options`."""
    start = ["docker", "run", "--rm", "--network=none", f"--user={user.uid}:{user.gid}"]
    start += [f"--volume={binary}:/usr/local/bin/shutfast:ro", f"--volume={scratch.path}:{scratch.path}"]
    return lambda *words, options=(): call(*start, *options, IMAGE, *words)


def test_the_compose_file_gives_native_and_the_defaults_give_landlock(composed, plain, scratch, workspace):
    canary = scratch.canary()
    os.chown(workspace, USERS[-1].uid, USERS[-1].gid)
    for start, backend in (composed, "native"), (plain, "landlock"):
        script = f"cat {canary.path}; touch {backend}"
        result = start("shutfast", "run", "--json", "--workspace", workspace, "--", "sh", "-c", script).result
        assert (result["enforcement"]["backend"], result["enforcement"]["isolation"]) == (backend, "full")
        assert canary.secret not in printed(result)
        assert (workspace / backend).stat().st_uid == USERS[-1].uid
    assert canary.secret in composed("cat", canary.path).output


def test_doctor_points_to_the_compose_file_which_satisfies_it(composed, plain):
    assert "deploy/compose.yaml" in plain("shutfast", "doctor").output
    done = plain("shutfast", "doctor", "--fix", "--yes")
    assert (done.status, "from inside" in done.stdout, "deploy/compose.yaml" in done.stdout) == (
        1,
        True,
        True,
    )
    assert composed().output.endswith("will use the native back end.\n")


def test_the_container_has_no_more_capabilities_and_cannot_mount(composed, plain):
    script = "grep ^Cap /proc/self/status; unshare --mount true || echo denied"
    assert composed("sh", "-c", script).output == plain("sh", "-c", script).output


def test_a_server_and_a_template_work(composed, scratch, user):
    """The sandbox's stored workspace must be writable, though root cannot idmap it."""
    code = "import os; open('kept', 'w').write('x'); print(os.listdir())"
    call = {"name": "run_code", "arguments": {"code": code}}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    client = f"""
        import json, subprocess
        server = subprocess.Popen(["shutfast", "mcp", "--backend", "native"], stdin=-1, stdout=-1, text=True)
        for id, (method, params) in enumerate({[("initialize", hello), ("tools/call", call)]!r}):
            request = dict(jsonrpc="2.0", id=id, method=method, params=params)
            print(json.dumps(request), file=server.stdin, flush=True)
            print(server.stdout.readline())
    """
    assert "['kept']" in composed("python3", "-c", textwrap.dedent(client)).output
    workspace = scratch.folder("owned")
    os.chown(workspace, USERS[-1].uid, USERS[-1].gid)
    words = ["--preload", "json", "--workspace", workspace, "--code", scratch.file("job.py", code)]
    result = composed("shutfast", "run", "--json", *words).result
    assert (printed(result), result["enforcement"]["warm"]) == ("['kept']", True)


@as_root
def test_roots_code_has_a_uid_of_its_own_and_reads_past_a_closed_folder(composed, scratch):
    inner = scratch.file("closed/open/file", "text")
    (scratch.path / "closed").chmod(0o700)
    result = composed("shutfast", "run", "--json", "--read", inner.parent, "--", "cat", inner).result
    assert (printed(result), result["enforcement"]["backend"]) == ("text", "native")
    assert "own host uid" in result["enforcement"]["guarantees"]["privileges"]["by"]


@as_root
def test_roots_own_workspace_needs_the_waiver_and_then_gets_landlock(composed, plain, workspace):
    for start in composed, plain:
        words = ["--workspace", workspace, "--", "touch", "made"]
        done = start("shutfast", "run", *words)
        assert (done.status, "this needs --waive privileges" in done.stderr) == (REFUSED, True)
        result = start("shutfast", "run", "--json", "--waive", "privileges", *words).result
        assert result["enforcement"]["backend"] == "landlock"
        (workspace / "made").unlink()


@pytest.mark.parametrize("user", USERS[-1:], ids=str)
def test_each_call_that_the_profile_adds_is_needed(plain, scratch):
    text = (REPOSITORY / "deploy/seccomp.json").read_text()
    job = scratch.file("job.py", "pass")

    def starts_native(profile, *options):
        file = scratch.file("seccomp.json", json.dumps(profile))
        options = [
            f"--security-opt={option}" for option in (f"seccomp={file}", "apparmor=unconfined", *options)
        ]
        words = ["--backend", "native", "--read", file, "--preload", "json", "--code", job]
        done = plain("shutfast", "run", *words, options=options)
        assert done.status == 0 or "nothing ran" in done.stderr, done
        return done.status == 0

    rules = list(enumerate(json.loads(text)["syscalls"]))
    added = [
        (index, name)
        for index, rule in rules
        if rule["comment"].startswith(("native:", "warm starts:"))
        for name in rule["names"]
    ]
    assert added
    assert starts_native(json.loads(text), "systempaths=unconfined")
    assert not starts_native(json.loads(text))
    for index, name in added:
        profile = json.loads(text)
        profile["syscalls"][index]["names"].remove(name)
        profile["syscalls"] = [rule for rule in profile["syscalls"] if rule["names"]]
        assert not starts_native(profile, "systempaths=unconfined"), name
