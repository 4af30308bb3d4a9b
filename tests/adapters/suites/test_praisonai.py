"""PraisonAI's own manager, agent and tools, on shutfast."""

import asyncio
import errno
from dataclasses import replace
from importlib.metadata import entry_points

import pytest
from praisonai_sandbox.subprocess import SubprocessSandbox
from praisonaiagents import Agent
from praisonaiagents.agent.tools_placement import close_tools_sandbox, ensure_tools_placed
from praisonaiagents.managed.protocols import ComputeConfig, ComputeProviderProtocol, InstanceStatus
from praisonaiagents.sandbox import (
    ResourceLimits,
    SandboxConfig,
    SandboxManager,
    SandboxProtocol,
    SandboxStatus,
    SecurityPolicy,
)

from shutfast import InvalidRequestError, NotFoundError, TooLargeError
from shutfast.praisonai import ShutfastCompute, ShutfastSandbox
from support import REPOSITORY
from support.listeners import listen
from support.syscalls import Call, answering, without_any_back_end

wait = asyncio.run


@pytest.fixture(autouse=True)
def _keep_to_this_host(monkeypatch, scratch):
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.setenv("HOME", str(scratch.folder("home")))
    monkeypatch.chdir(scratch.path)


def configured(limits=None, policy=None, **fields):
    limits, policy = ResourceLimits(**limits or {}), SecurityPolicy(**policy or {})
    return SandboxConfig(sandbox_type="shutfast", resource_limits=limits, security_policy=policy, **fields)


def native(*paths, **switches):
    return replace(SandboxConfig.native([str(path) for path in paths], **switches), sandbox_type="shutfast")


def run(config, code, language="python", **how):
    return wait(SandboxManager(config).run_code(code, language, **how))


def test_the_manager_finds_it_by_name(either):
    result = run(configured(env={"A": "6"}), "import os; print(int(os.environ['A']) * 7)")
    assert (result.success, result.stdout, result.metadata["enforcement"]["isolation"]) == (
        True,
        "42\n",
        "full",
    )
    assert isinstance(ShutfastSandbox(), SandboxProtocol)
    assert ShutfastSandbox().get_status()["available"]


def test_privileges_is_the_one_waiver_and_reaches_a_sandbox_that_is_made_by_name(program):
    source = """
        import asyncio, shutfast.praisonai
        from praisonaiagents.sandbox import SandboxConfig, SandboxManager
        shutfast.praisonai.install(waive=["privileges"])
        result = asyncio.run(SandboxManager(SandboxConfig(sandbox_type="shutfast")).run_code("pass"))
        print(*result.metadata["enforcement"]["waived"])
    """
    assert program(source).split() == ["privileges"]
    with pytest.raises(InvalidRequestError, match="except for `privileges`"):
        ShutfastSandbox(waive=["privileges", "network"])


@pytest.mark.parametrize("without_landlock", [False, True])
def test_code_allowed_one_tenants_folder_reaches_no_sibling_and_no_listener(
    program, scratch, without_landlock
):
    own, sibling = scratch.canary("tenant-a/canary"), scratch.canary("tenant-b/canary")
    broken = answering({Call("landlock_create_ruleset"): errno.ENOSYS}) if without_landlock else None
    with listen("tcp", scratch.path) as listener:
        attempts = [f"print(open('{path}').read())" for path in (own.path, sibling.path, "tenant-b/canary")]
        attempts.append(f"import socket\n{listener.dial}")
        source = f"""
            import asyncio, shutfast.praisonai
            from praisonaiagents.sandbox import SandboxConfig, SandboxManager
            shutfast.praisonai.install()
            for code in {attempts!r}:
                result = asyncio.run(SandboxManager(SandboxConfig.native(["tenant-a"])).run_code(code))
                print(result.stdout.strip() or result.success)
            print("landlock" in result.metadata["enforcement"]["guarantees"]["filesystem"]["by"])
        """
        *outcomes, has_landlock = program(source, under=broken).split()
        assert not listener.was_reached()
    assert outcomes == [own.secret, "False", "False", "False"]
    assert not (without_landlock and has_landlock == "True")


def test_without_isolation_nothing_runs_even_as_the_subprocess_sandbox(program, scratch):
    marker = scratch.path / "marker"
    source = f"""
        import asyncio, shutfast.praisonai
        from praisonaiagents.sandbox import SandboxConfig, SandboxManager
        INSTALL
        try:
            asyncio.run(SandboxManager(SandboxConfig.subprocess()).run_code("open('{marker}', 'w')"))
        except (RuntimeError, shutfast.IsolationUnavailableError):
            print("refused")
    """
    broken = without_any_back_end()
    assert program(source.replace("INSTALL", "shutfast.praisonai.install()"), under=broken) == "refused\n"
    assert not marker.exists()
    program(source.replace("INSTALL", ""), under=broken)
    assert marker.exists()


def test_native_writes_only_its_writable_paths(scratch):
    source = scratch.folder("src")
    assert run(native(source), "touch src/made beside", "bash").success
    assert ((source / "made").exists(), (scratch.path / "beside").exists()) == (True, False)


@pytest.mark.parametrize(
    ("make", "reached"),
    [
        (lambda: native(network=True), True),
        (lambda: configured({"network_enabled": True}, {"allow_network": True}), True),
        (lambda: configured({"network_enabled": True}), False),
        (lambda: configured(policy={"allow_network": True}), False),
    ],
)
def test_the_network_needs_both_switches(scratch, make, reached):
    with listen("tcp", scratch.path) as listener:
        assert run(make(), f"import socket\n{listener.dial}").success == listener.was_reached() == reached


# A limit that is supervised ends only code that is still running when it is checked.
LINGER = "; import time; time.sleep(20)"
HUNGRY = {
    "memory_mb": (64, 512, "held = b'x' * (200 << 20)"),
    "timeout_seconds": (1, 60, "import time; time.sleep(1.5)"),
    "max_processes": (3, 20, "import os; [os.posix_spawnp('sleep', ['sleep', '1'], {}) for _ in range(8)]"),
    "max_open_files": (20, 200, "held = [open('/dev/null') for _ in range(150)]"),
    "disk_write_mb": (2, 50, "open('/tmp/big', 'wb').write(bytes(20 << 20))"),
}


@pytest.mark.parametrize("field", HUNGRY)
def test_each_resource_limit_holds(field):
    low, high, code = HUNGRY[field]
    assert not run(configured({field: low}), code + LINGER).success
    assert run(configured({field: high}), code).success


def test_one_process_means_no_subprocess():
    code = "import os; print('started'); os.posix_spawnp('true', ['true'], {})"
    result = run(configured({"max_processes": 1}), code)
    assert (result.stdout, result.success) == ("started\n", False)
    assert run(configured(), code).success


def test_a_share_of_a_cpu_is_held_or_refused():
    assert run(configured(), "1").metadata["enforcement"]["guarantees"]["cpu"]["enforced"]
    minimal = SandboxConfig(sandbox_type="shutfast", resource_limits=ResourceLimits.minimal())
    [ending] = wait(gathered(SandboxManager(minimal).run_code("1")))
    if isinstance(ending, Exception):
        assert "cpu" in str(ending)
    else:
        assert "cgroup" in str(ending.metadata["enforcement"]["guarantees"]["cpu"]["by"])


async def gathered(call):
    return await asyncio.gather(call, return_exceptions=True)


@pytest.mark.parametrize(
    "start",
    ["", "#!/usr/bin/python\n", '"""é\ndoc"""\n', '"doc"\nfrom __future__ import annotations; ', "\ufeff"],
)
def test_the_open_files_limit_cannot_be_raised_however_the_code_starts(start):
    code = "import resource; print(resource.getrlimit(7)); resource.setrlimit(7, (99, 99))"
    result = run(configured({"max_open_files": 50}), start + code)
    assert (result.stdout, "ValueError" in result.stderr) == ("(50, 50)\n", True)


def test_nothing_of_the_code_runs_before_its_limits():
    sandbox = ShutfastSandbox(configured({"max_open_files": 50}, {"allow_file_write": False}))
    look = "import resource as r; print(r.getrlimit(r.RLIMIT_NOFILE), r.getrlimit(r.RLIMIT_FSIZE))"
    assert wait(sandbox.write_file("sitecustomize.py", look))
    result = wait(sandbox.execute(f'# coding: unicode_escape\n#\\n{look}\n"doc"\n'))
    assert result.stdout == "(50, 50) (0, 0)\n" * 2


def test_a_traceback_has_the_codes_own_lines():
    stderr = run(configured(), "import os\nos.absent").stderr
    assert (stderr.count("File "), "line 2, in <module>\n    os.absent" in stderr) == (1, True)


def test_the_model_is_told_of_the_wall_that_the_code_met():
    assert "shutfast: `/usr/new` is part of the system" in run(configured(), "touch /usr/new", "bash").stderr


def test_the_shell_has_the_open_files_limit_too():
    assert run(configured({"max_open_files": 50}), "ulimit -Hn", "sh").stdout == "50\n"


def test_endings_are_told_apart():
    assert run(configured(), "exit 3", "bash").status == SandboxStatus.FAILED
    assert run(configured(), "kill -KILL $$", "bash").status == SandboxStatus.KILLED
    late = run(configured({"timeout_seconds": 2}), "echo before; sleep 9", "bash")
    assert (late.status, late.stdout, bool(late.error)) == (SandboxStatus.TIMEOUT, "before\n", True)
    assert len(run(configured(policy={"max_output_size": 100}), "print('x' * 999)").stdout) == 100


def test_a_calls_own_limits_hold_and_it_sees_the_same_files():
    sandbox, low, code = ShutfastSandbox(), ResourceLimits(memory_mb=64), HUNGRY["memory_mb"][2]
    wait(sandbox.write_file("in", "42"))
    assert wait(sandbox.run_command("cp in out", limits=low)).success
    assert wait(sandbox.read_file("out")) == "42"
    assert wait(sandbox.execute(code + LINGER, limits=low)).status == SandboxStatus.KILLED
    assert wait(sandbox.execute(code)).success


def test_a_call_with_its_own_limits_loses_no_change_or_is_refused():
    low = ResourceLimits(memory_mb=64)
    sandbox = ShutfastSandbox(configured(working_dir="/workspace/job"))
    assert wait(sandbox.run_command("mkdir -p d/e kind; touch d/e/f gone kept kind/f; ln -s kept l")).success
    line = "rm gone d/e/f kind/f l; rmdir d/e d kind; touch kind; mkdir l; touch l/new"
    assert wait(sandbox.run_command(line, limits=low)).success
    assert wait(sandbox.run_command("find . | sort")).stdout == ".\n./kept\n./kind\n./l\n./l/new\n"
    elsewhere = ShutfastSandbox(configured(working_dir="/app"))
    for each, folder in (sandbox, "/tmp"), (elsewhere, None):
        with pytest.raises(InvalidRequestError, match="cannot hold `limits`"):
            wait(each.run_command("true", limits=low, working_dir=folder))
    assert wait(elsewhere.run_command("true", limits=ResourceLimits(timeout_seconds=5))).success


@pytest.mark.parametrize("may_write", [True, False])
def test_file_writes_can_be_forbidden(workspace, may_write):
    config = configured(policy={"allow_file_write": may_write, "allowed_paths": [str(workspace)]})
    assert run(config, f"ls {workspace}", "bash").success
    assert (
        run(config, f"touch {workspace}/made", "bash").success == (workspace / "made").exists() == may_write
    )
    assert run(config, "echo x > own", "bash").success == may_write
    assert run(config, "import pathlib; pathlib.Path('own').write_text('x')").success == may_write


def test_sparse_files_cannot_fill_the_caller():
    sandbox = ShutfastSandbox(download_limit="1M")
    assert wait(sandbox.run_command("echo 1 > small; truncate -s 2M sparse")).success
    assert wait(sandbox.read_file("small")) == "1\n"
    with pytest.raises(TooLargeError):
        wait(sandbox.read_file("sparse"))
    with pytest.raises(TooLargeError):
        wait(sandbox.run_command("true", limits=ResourceLimits(memory_mb=64)))


def test_mounts(scratch, workspace):
    data = scratch.canary("data/canary")
    config = configured(mount_paths=[f"{workspace}:/workspace", f"{data.path.parent}:{data.path.parent}:ro"])
    assert not run(config, f"cp {data.path} copy; rm -f {data.path}", "bash").success
    assert (workspace / "copy").read_text() == data.path.read_text()


def test_command_lists_become_gate_rules():
    assert "denied" in run(configured(), "true; /bin/rm -f -r x", "bash").error
    assert run(configured(), 'say=echo; $say "rm -rf x"', "bash").success
    assert "denied" in run(configured(policy={"blocked_commands": ["git push"]}), "git push", "sh").error
    only_ls = configured(policy={"allowed_commands": ["ls"]})
    assert [run(only_ls, line, "bash").success for line in ("ls", "ls; id")] == [True, False]
    assert "denied" in run(only_ls, "import os; os.popen('id')").error


def outcomes_in_both(config, call):
    """Whether the call succeeded in PraisonAI's own sandbox, and then in ours."""

    async def main(sandbox):
        try:
            return (await call(sandbox)).success
        finally:
            await sandbox.stop()

    # PraisonAI's sandbox applies this to all of the user's processes.
    config.resource_limits.max_processes = 4096
    return [wait(main(kind(config))) for kind in (SubprocessSandbox, ShutfastSandbox)]


@pytest.mark.parametrize(
    ("code", "blocked", "runs"),
    [
        ("import subprocess", None, False),
        ("from subprocess import run as go", None, False),
        ("import os as x; x.system('true')", None, False),
        ("from os import system as go", None, False),
        ("import os.path; os.system('true')", None, False),
        ("def later(): return eval('1')", None, False),
        ("import re, os; subprocess = re.compile('exec(1)')  # import subprocess", None, True),
        ("import subprocess", [], True),
        ("import xml.dom", ["xml"], False),
        ("import json", ["xml"], True),
    ],
)
def test_blocked_imports_hold_as_in_praisonais_own_sandbox(code, blocked, runs):
    config = configured(policy={} if blocked is None else {"blocked_imports": blocked})
    theirs, ours = outcomes_in_both(config, lambda sandbox: sandbox.execute(code))
    assert ours == runs
    assert theirs or not ours


def test_blocked_imports_hold_for_files_and_each_name_of_python(scratch):
    sandbox = ShutfastSandbox(configured())
    assert (
        "`subprocess`" in wait(sandbox.execute_file(str(scratch.file("job.py", "import subprocess")))).error
    )
    assert "blocked_imports" in wait(sandbox.execute("import subprocess", "Python3")).error
    assert "SyntaxError" in wait(sandbox.execute("import (")).stderr
    assert run(native(), "import subprocess").success


@pytest.mark.parametrize(
    ("command", "how", "policy", "runs"),
    [
        ("echo 1", {}, {}, True),
        ("echo 1", {"shell": True}, {}, False),
        ("sh -c true", {}, {}, False),
        (["/bin/bash", "-c", "true"], {}, {}, False),
        ("sh -c true", {}, {"allow_subprocess": True}, True),
        ("echo 1", {"shell": True}, {"allow_subprocess": True}, True),
        ("echo reboot", {}, {}, False),
        ("echo DROP TABLE t", {}, {"blocked_commands": ["DROP TAB"]}, False),
        ("cat <<'END'\nreboot /etc/passwd\nEND", {"shell": True}, {"allow_subprocess": True}, True),
        ("echo /etc/passwd", {}, {}, False),
        ("sh -c 'echo ~/.ssh/key'", {}, {"allow_subprocess": True}, False),
        ("echo /opt", {}, {}, True),
        ("echo /opt", {}, {"allowed_paths": ["ws"]}, False),
        ("echo 1", {}, {"max_output_size": 0}, True),
    ],
)
def test_commands_are_refused_as_in_praisonais_own_sandbox(workspace, command, how, policy, runs):
    outcomes = outcomes_in_both(
        configured(policy=policy), lambda sandbox: sandbox.run_command(command, **how)
    )
    assert outcomes == [runs, runs]


def test_a_default_blocked_command_matches_whole_words():
    sandbox = ShutfastSandbox(configured())
    assert [wait(sandbox.run_command(f"echo {word}")).success for word in ("add", "dd")] == [True, False]


def test_a_folder_that_the_caller_imports_from_is_refused_with_both_fixes(scratch, workspace, monkeypatch):
    monkeypatch.syspath_prepend(workspace)
    with pytest.raises(InvalidRequestError, match=f"add {workspace}:/workspace to `mount_paths`"):
        run(native(workspace), "1")
    assert run(native(scratch.folder(workspace / "output")), "1").success
    assert run(replace(native(workspace), mount_paths=[f"{workspace}:/workspace"]), "1").success


def test_a_failed_set_up_command_shows_no_secret():
    config = ComputeConfig(
        env={"KEY": "hunter2"}, setup=["echo $KEY https://me:swordfish@localhost >&2; false"]
    )
    with pytest.raises(InvalidRequestError, match=r"gave 1: \$KEY https://\*\*\*@localhost") as caught:
        wait(ShutfastCompute().provision(config))
    assert "swordfish" not in str(caught.value)


def test_allowed_commands_do_not_replace_the_callers_gate():
    config = configured(policy={"allowed_commands": ["echo"]})
    for gate in {"default": "deny", "allow": ["ls"]}, {"default": "ask"}, {"ask": ["id"]}:
        with pytest.raises(InvalidRequestError, match="cannot hold `allowed_commands`"):
            wait(ShutfastSandbox(config, gate=gate).start())
    sandbox = ShutfastSandbox(config, gate={"deny": ["echo no"]})
    assert [wait(sandbox.run_command(line)).success for line in ("echo a", "echo no", "id")] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("field", "config"),
    [
        ("allowed_imports", configured(policy={"allowed_imports": ["math"]})),
        ("blocked_paths", configured(policy={"blocked_paths": ["/usr/bin/id"]})),
        ("blocked_paths", configured(policy={"allowed_paths": ["home"]})),
        ("image", configured(image="ubuntu:24.04")),
        ("mount_paths", configured(mount_paths=["home:/data"])),
    ],
)
def test_a_restriction_that_cannot_be_held_is_refused_by_name(field, config):
    with pytest.raises(InvalidRequestError, match=f"cannot hold `{field}"):
        run(config, "1")


def test_a_blocked_path_outside_every_grant_is_held(scratch):
    canary = scratch.canary()
    result = run(configured(policy={"blocked_paths": [str(canary.path)]}), f"cat {canary.path}", "sh")
    assert (result.exit_code, result.stdout) == (1, "")


def test_limits_that_need_a_preamble_are_refused_for_other_languages():
    with pytest.raises(InvalidRequestError, match="cannot hold `max_open_files`"):
        run(configured({"max_open_files": 50}), "1", "javascript")


def test_a_shared_profile_may_be_stricter_than_the_config_but_not_wider(shared):
    assert wait(ShutfastSandbox(profile="small").run_command("sleep 9")).status == SandboxStatus.TIMEOUT
    with pytest.raises(InvalidRequestError, match="cannot hold `allow_network=False`"):
        wait(ShutfastSandbox(profile="open").start())


def test_files_and_the_life_cycle(scratch):
    sandbox = ShutfastSandbox()
    assert [wait(sandbox.write_file(path, b"\xff")) for path in ("d/raw", "/usr/raw")] == [True, False]
    wait(sandbox.write_file("job.sh", "echo inside $1"))
    assert [wait(sandbox.read_file(path)) for path in ("d/raw", "absent")] == [b"\xff", None]
    assert wait(sandbox.list_files()) == ["/workspace/d/raw", "/workspace/job.sh"]
    assert wait(sandbox.execute_file("job.sh", ["a"])).stdout == "inside a\n"
    assert wait(sandbox.execute_file(str(scratch.file("job.py", "print('host')")))).stdout == "host\n"
    assert wait(sandbox.run_command(["printf", "%s", "$a; b"], working_dir="d")).stdout == "$a; b"
    wait(sandbox.reset())
    assert wait(sandbox.list_files()) == []
    wait(sandbox.stop())
    wait(sandbox.cleanup())
    assert not sandbox.get_status()["running"]


def test_execute_file_does_not_follow_a_link_that_code_left(scratch, workspace):
    secret = scratch.file("outside/job.py", "print('secret')")
    sandbox = ShutfastSandbox(native(workspace))
    assert wait(sandbox.run_command(f"ln -s {secret} ws/job.py; ln -s {secret.parent} ws/d")).success
    assert wait(sandbox.run_command(f"mkdir ws/sub; ln -s {secret} ws/sub/job.py")).success
    (scratch.path / "alias").symlink_to("ws/sub")
    (scratch.path / "alias.py").symlink_to(workspace / "job.py")
    for path in "ws/job.py", "ws/d/job.py", "alias/job.py", "alias.py":
        assert "not found" in wait(sandbox.execute_file(path)).error
    assert wait(sandbox.execute_file(str(secret))).stdout == "secret\n"


def test_execute_file_reads_no_blocked_path(scratch):
    for name in "blocked", "open", "home/.ssh":
        scratch.file(f"{name}/job.py", "print('ran')")
        (scratch.path / f"to-{name[0]}").symlink_to(name)
    sandbox = ShutfastSandbox(configured(policy={"blocked_paths": ["blocked", "~/.ssh"]}))
    for path in "blocked/job.py", "to-b/job.py", "to-h/job.py", f"/{scratch.path}/blocked/job.py":
        assert "blocked_paths" in wait(sandbox.execute_file(path)).error
    assert wait(sandbox.execute_file("to-o/job.py")).stdout == "ran\n"


def test_an_agents_execute_code_moves(scratch):
    agent = Agent(instructions="Compute.", sandbox=SandboxConfig(sandbox_type="shutfast"))
    result = agent.execute_code_sync(f"import os; print(os.path.exists('{scratch.canary().path}'))")
    assert (result.stdout, result.metadata["sandbox_type"]) == ("False\n", "shutfast")


@pytest.mark.parametrize("place", [lambda: "shutfast", ShutfastSandbox, ShutfastCompute])
def test_the_models_tools_move(either, scratch, place):
    agent, canary = Agent(instructions="Compute.", tools_run_on=place()), scratch.canary()
    ensure_tools_placed(agent)
    tools = {tool.__name__: tool for tool in agent.tools}
    assert tools["write_file"]("d/job.py", "print(6 * 7)") == "Wrote d/job.py"
    assert tools["execute_command"]("python d/job.py | cat") == "42"
    assert "job.py" in tools["list_files"]("d")
    assert "No such file" in tools["read_file"](str(canary.path))
    close_tools_sandbox(agent)


def test_the_compute_provider(either, scratch):
    [point] = entry_points(group="praisonai.compute", name="shutfast")
    compute = point.load()()
    assert isinstance(compute, ComputeProviderProtocol)
    info = wait(compute.provision(ComputeConfig(env={"A": "1"}, working_dir="/app", setup=["echo $A > a"])))
    name = info.instance_id
    assert [each.status for each in wait(compute.list_instances())] == [InstanceStatus.RUNNING]
    assert wait(compute.upload_file(name, str(scratch.file("b", b"\xff")), "b"))
    assert wait(compute.execute(name, "cat a b > /app/c", 300)) == {
        "stdout": "",
        "stderr": "",
        "exit_code": 0,
    }
    assert [wait(compute.download_file(name, path, "copy")) for path in ("c", "absent")] == [True, False]
    assert (scratch.path / "copy").read_bytes() == b"1\n\xff"
    assert wait(compute.execute(name, "sleep 9", 1))["exit_code"] == 124
    wait(compute.shutdown(name))
    assert wait(compute.get_status(name)).status == InstanceStatus.STOPPED
    with pytest.raises(NotFoundError):
        wait(compute.execute(name, "true"))


@pytest.mark.parametrize(
    ("said", "fields"),
    [
        ("gpu", {"gpu": "any"}),
        ("packages", {"packages": {"pip": ["numpy"]}}),
        ("networking", {"networking": {"type": "limited"}}),
        ("exit 3", {"setup": ["exit 3"]}),
    ],
)
def test_the_compute_provider_refuses_what_it_cannot_give(said, fields):
    with pytest.raises(InvalidRequestError, match=said):
        wait(ShutfastCompute(waive=["network"]).provision(ComputeConfig(**fields)))


def test_the_example_runs(program):
    printed = program(REPOSITORY / "examples/praisonai/tenants.py")
    assert "tenant-a: notes of tenant-a" in printed
    assert "tenant-b: FileNotFoundError" in printed
