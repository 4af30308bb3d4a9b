"""A run that meets a wall says what to do, and doing it works. Each server is the test's own."""

import json
import re
import shlex
import subprocess
from dataclasses import replace

import pytest

from support import web
from support.command import PATIENCE, notes, printed
from support.host import read_until
from support.needs import need_program
from support.server import one_user
from support.terminal import on_terminal
from support.users import USERS

# This name needs no DNS. The test's own site answers for it, as shutfast's upstream proxy.
NAME = "api.shop.invalid"
FLAG = re.compile(r"(--(?:read|write|workspace|allow-host|waive|env|backend)) ('[^']*'|[^\s,;]+)")
on_both = pytest.mark.parametrize("backend", ["native", "landlock"])


def only_note(result: dict) -> str:
    assert result["exit_code"] != 0, result
    assert len(result["notes"]) == 1, (result["notes"], result["stderr"][-1500:])
    return result["notes"][0]


def flags_in(note: str) -> list[str]:
    return [word for flag, value in FLAG.findall(note) for word in (flag, *shlex.split(value))]


def fixed(box, script: str) -> tuple[str, str]:
    """The script's note, and what it prints once the note's flags are added."""
    note = only_note(box.sh(script))
    assert flags_in(note), note
    result = box.sh(script, *flags_in(note))
    assert result["notes"] == [], note
    return note, printed(result)


@pytest.fixture
def scratch(scratch):
    return scratch.given_to(USERS[-1])


@pytest.fixture
def box(shutfast, backend):
    return shutfast.with_options("--backend", backend)


@pytest.fixture
def site():
    with web.site() as site:
        yield site


@pytest.fixture
def online(shutfast, site):
    return shutfast.with_env(HTTP_PROXY=site.url)


CLIENTS = {
    "curl": "curl -sS {url}",
    "silent curl": "curl -s {url}",
    "quiet wget": "wget -t1 -q -O- {url}",
    "wget": "wget -t1 -nv -O- {url}",
    "urllib": "python3 -c 'import urllib.request as web; print(web.urlopen(\"{url}\").read().decode())'",
    "requests": "python3 -c 'from pip._vendor import requests; print(requests.get(\"{url}\").text)'",
}


@one_user
@pytest.mark.parametrize("client", CLIENTS)
def test_with_no_network_the_host_is_named_and_allowing_it_works(online, client):
    need_program(CLIENTS[client].split()[0])
    note, output = fixed(online, CLIENTS[client].format(url=f"http://{NAME}:8080/"))
    assert "no network" in note
    assert (flags_in(note), output) == (["--allow-host", f"{NAME}:8080"], "hello")


@one_user
@on_both
@pytest.mark.parametrize("client", ["curl", "urllib"])
def test_a_service_on_the_hosts_localhost_is_explained(box, site, client):
    note, output = fixed(box, CLIENTS[client].format(url=site.url))
    assert (flags_in(note), output) == (["--allow-host", site.host], "hello")


@one_user
def test_a_port_that_nothing_on_the_host_listens_on_is_the_programs_own_failure(shutfast):
    with web.site() as gone:
        pass
    result = shutfast.sh(f"curl -sS {gone.url}")
    assert (result["exit_code"], result["notes"]) == (7, [])


@one_user
def test_a_plain_socket_is_told_of_its_host_and_of_the_proxy(shutfast):
    note = only_note(shutfast.python(f"import socket; socket.create_connection(('{NAME}', 5432))"))
    assert f"--allow-host {NAME}:5432, and connect through the HTTP proxy" in note


@one_user
def test_what_landlock_lacks_names_the_other_back_end(shutfast):
    script = "python3 -c 'import socket; socket.socket(type=socket.SOCK_DGRAM)'"
    assert flags_in(fixed(shutfast.with_options("--backend", "landlock"), script)[0]) == [
        "--backend",
        "native",
    ]


@one_user
def test_git_is_given_its_host(online, site):
    site.pages[f"http://{NAME}/r.git/info/refs"] = b"1" * 40 + b"\trefs/heads/main\n"
    assert "refs/heads/main" in fixed(online, f"git ls-remote http://{NAME}/r.git")[1]


@one_user
def test_pip_and_npm_install_after_the_fix(shutfast, site):
    need_program("npm")
    web.publish_wheel(site)
    web.publish_npm_package(site)
    pip = f"python3 -m pip install --retries 1 --index-url {site.url}/simple greeting"
    assert "Successfully installed" in fixed(shutfast, pip)[1]
    npm = f"npm install --registry {site.url}/npm greeting"
    assert "added 1 package" in fixed(shutfast, npm)[1]


@one_user
@pytest.mark.parametrize(
    ("complaint", "hosts"),
    [
        ("error: externally-managed-environment", ["index.invalid", "files.invalid"]),
        (
            "Retrying after connection broken by: Temporary failure in name resolution: /simple/x/",
            ["index.invalid", "files.invalid"],
        ),
        (
            "warning: spurious network error: (Could not resolve host: index.a.invalid)",
            ["index.a.invalid", "static.a.invalid"],
        ),
        (
            'Get "https://proxy.a.invalid/m/@v/list": dial tcp: lookup proxy.a.invalid on [::1]:53',
            ["proxy.a.invalid", "sum.a.invalid"],
        ),
    ],
    ids=["managed pip", "pip", "cargo", "go"],
)
def test_a_package_manager_is_given_the_host_that_it_downloads_from_too(shutfast, scratch, complaint, hosts):
    defaults = '\nPyPI = PackageIndex("https://index.invalid/", file_storage_domain="files.invalid")\n'
    scratch.file("venv/lib/python3.99/site-packages/pip/_internal/models/index.py", defaults)
    words = ["--read", scratch.path / "venv", "--env", f"SAY={complaint}"]
    assert flags_in(only_note(shutfast.sh('echo "$SAY"; exit 1', *words)))[1::2] == hosts


@one_user
def test_nodes_fetch_is_given_a_fix_that_suits_its_version(shutfast, site):
    need_program("node")
    script = f"node -e 'fetch(\"{site.url}\").then(reply => reply.text()).then(console.log)'"
    assert fixed(shutfast, script)[1] == "hello"


@one_user
@pytest.mark.parametrize(
    "complaint",
    [
        "Failed to open TCP connection to {host} (Connection refused - connect(2)) (Errno::ECONNREFUSED)",
        "PHP Warning:  file_get_contents(http://{host}): Failed to open stream: Connection refused",
        "dial tcp {host}: connect: connection refused",
    ],
    ids=["ruby", "php", "go"],
)
def test_a_client_that_takes_no_proxy_is_not_told_to_allow_a_host(shutfast, site, complaint):
    note, output = fixed(shutfast, f"curl -s {site.url} || ! echo '{complaint.format(host=site.host)}'")
    assert (flags_in(note), output) == (["--waive", "network"], "hello")


@one_user
def test_java_is_told_of_the_proxy(online, scratch):
    need_program("java")
    source = f"""class Get {{ public static void main(String[] words) throws Exception {{
        new java.net.URL("http://{NAME}/").openStream().transferTo(System.out); }} }}"""
    code = ["--code", scratch.file("Get.java", source)]
    assert printed(online.result(*flags_in(only_note(online.result(*code))), *code)) == "hello"


@one_user
def test_a_client_that_ignores_the_proxy_is_told_where_it_is(online):
    box = online.with_options("--allow-host", NAME)
    curl = f"unset http_proxy HTTP_PROXY; curl -sS http://{NAME}/"
    note = only_note(box.sh(curl))
    assert "did not use the proxy" in note
    assert printed(box.sh(f"{curl} --proxy {note.split()[-1]}")) == "hello"


@on_both
@pytest.mark.parametrize(
    "script",
    [
        "cat '{path}'",
        "python3 -c 'print(open(\"{path}\").read())' 2>&1",
        "cat ~/data/'my sales.csv'",
    ],
    ids=["absolute", "on stdout", "in the home"],
)
def test_a_file_that_only_the_host_has_names_its_grant(box, scratch, script):
    canary = scratch.canary("home/data/my sales.csv")
    note, output = fixed(box, script.format(path=canary.path))
    assert (flags_in(note)[:2], output) == (["--read", str(canary.path)], canary.secret)


@one_user
@on_both
@pytest.mark.parametrize(
    "script",
    ["cat data/in.py", "python3 data/in.py", "cd data && cat in.py", "python3 -B -c 'import helper'"],
)
def test_a_file_in_the_callers_folder_names_the_workspace(box, scratch, script):
    for name in "data/in.py", "helper.py":
        scratch.file(f"project/{name}", "print('found')")
    box = replace(box, cwd=scratch.path / "project")
    note, output = fixed(box, script)
    assert flags_in(note) == ["--workspace", "."]
    assert "found" in output


@one_user
@on_both
def test_a_new_file_in_a_host_folder_names_a_write_grant(box, scratch):
    folder = scratch.folder("results")
    assert flags_in(fixed(box, f"echo x > {folder}/new")[0]) == ["--write", str(folder)]
    assert (folder / "new").read_text() == "x\n"


@one_user
@on_both
@pytest.mark.parametrize("script", ["touch {0}/new", 'python3 -c \'open("{0}/new", "w")\''])
def test_a_write_to_a_read_grant_names_the_write_grant(box, scratch, script):
    folder = scratch.folder("data")
    note, _ = fixed(box.with_options("--read", folder), script.format(folder))
    assert "read-only" in note
    assert (folder / "new").exists()


@one_user
@on_both
@pytest.mark.parametrize("script", ["touch /usr/new", "apt-get install --no-download none", "sudo -n true"])
def test_the_system_is_said_to_be_read_only(box, script):
    if script.startswith("apt"):
        need_program("apt-get")
    note = only_note(box.sh(script))
    assert "read-only" in note
    assert flags_in(note) == []


@one_user
@on_both
def test_a_program_that_a_shell_did_not_find_runs_after_the_fix(box, scratch):
    tool = scratch.file("home/.local/bin/host-tool", "#!/bin/sh\necho ran\n", mode=0o755)
    box = box.with_env(PATH=f"{tool.parent}:{box.env['PATH']}")
    assert fixed(box, "true && host-tool")[1] == "ran"


@one_user
@pytest.mark.parametrize("found_by", ["rpath", "variable"])
def test_a_shared_library_names_its_folder(shutfast, scratch, found_by):
    library, tools = scratch.folder("libs"), scratch.folder("tools")
    compiler = need_program("cc")
    answer = scratch.file("answer.c", "int answer(void) { return 0; }")
    subprocess.run([compiler, "-shared", "-o", library / "libanswer.so", answer], check=True)
    main = scratch.file("main.c", "int answer(void); int main(void) { return answer(); }")
    link = [f"-L{library}", "-lanswer", *(["-Wl,-rpath,$ORIGIN/../libs"] if found_by == "rpath" else [])]
    subprocess.run([compiler, "-o", tools / "ask", main, *link], check=True)
    box = shutfast.with_env(LD_LIBRARY_PATH=library) if found_by == "variable" else shutfast
    assert "libanswer.so" in fixed(box.with_options("--read", tools), f"{tools}/ask")[0]


@one_user
@on_both
def test_a_debugger_runs_after_the_fix(box):
    need_program("strace")
    assert "syscalls" in flags_in(fixed(box, "strace -o /dev/null true")[0])


@one_user
@pytest.mark.parametrize("script", ["unshare --user true", "mount -t tmpfs none /tmp"])
def test_namespaces_and_mounts_have_no_flag(shutfast, script):
    note = only_note(shutfast.sh(script))
    assert "denied in every sandbox" in note
    assert flags_in(note) == []


@one_user
def test_chromium_is_given_its_own_flag(shutfast):
    need_program("chromium")
    script = "chromium --headless --dump-dom about:blank"
    assert "`--no-sandbox`" in only_note(shutfast.sh(script))
    assert "<html>" in printed(shutfast.sh(f"{script} --no-sandbox"))


@on_both
def test_the_process_limit_is_named_with_or_without_a_cgroup(box):
    script = "for each in $(seq 30); do sleep 30 & done"
    assert "--pids" in only_note(box.sh(script, "--pids", 10))
    assert box.sh(script, "--pids", 64)["exit_code"] == 0


@one_user
def test_a_full_tmp_is_named_even_if_the_file_was_removed(shutfast):
    script = "head -c 3M /dev/zero > /tmp/a && head -c 3M /dev/zero > /tmp/b || { rm /tmp/?; exit 1; }"
    assert "--disk" in only_note(shutfast.sh(script, "--disk", "4M"))
    assert shutfast.sh(script, "--disk", "16M")["exit_code"] == 0


@one_user
def test_the_note_follows_a_long_stream_and_comes_on_a_terminal(shutfast, scratch):
    path = scratch.canary().path
    done = shutfast.run("--", "sh", "-c", f"yes | head -c 3M; cat {path} 2>&1")
    assert f"--read {path}" in done.stderr
    coloured = rf"printf '\033[31m%s\033[0m: No such file or directory\n' {path}; exit 1"
    with on_terminal(shutfast, "--", "sh", "-c", coloured) as terminal:
        terminal.expect(f"--read {path}")


@one_user
@on_both
@pytest.mark.parametrize(
    "script",
    [
        "cat {folder}/tpyo",
        "cat /no/such/place",
        "cat tpyo.csv",
        "no-such-program",
        "python3 -c 'import outside'",
        "python3 -c 'assert 1 == 2'",
        "echo x > /dev/full",
        "touch own; ./own",
        "echo '404 Not Found: /'; exit 1",
        "cat {folder}/canary; curl -sS http://a.invalid; true",
    ],
)
def test_a_failure_of_its_own_and_a_success_have_no_note(box, scratch, script):
    assert box.sh(script.format(folder=scratch.canary().path.parent))["notes"] == []


@one_user
def test_credentials_and_whole_homes_are_never_advised(shutfast, scratch):
    home = scratch.folder("home")
    names = [".ssh/id_ed25519", ".aws/credentials", ".bash_history", "app/.env", "app/server.key"]
    paths = [scratch.file(home / name, "x") for name in names]
    (home / "app/innocent").symlink_to(paths[0])
    for path in [
        *paths,
        home / "app/innocent",
        home,
        home.parent,
        home / ".ssh",
        "~/.ssh/id_ed25519",
        "/home",
    ]:
        note = only_note(shutfast.sh(f"echo cat: {path}: No such file or directory; exit 1"))
        assert flags_in(note) == [], path
    at_home = replace(shutfast, cwd=home)
    data = scratch.file(home / "data.csv")
    assert flags_in(only_note(at_home.sh("cat data.csv"))) == ["--read", str(data)]


@one_user
def test_a_path_stays_text_in_a_note(shutfast, scratch):
    odd = scratch.file("outside/$(touch x); --waive y", "odd")
    note = only_note(shutfast.python(f"open({str(odd)!r})"))
    assert note.endswith(f"--read {shlex.quote(str(odd))}")
    driving = scratch.file("outside/a\u202eb")
    said = notes(shutfast.sh(f"echo 'cat: {driving}: No such file or directory'; exit 1"))
    assert (r"a\u{202e}b" in said, flags_in(said)) == (True, [])


@one_user
def test_an_mcp_model_is_told_the_operators_flag_and_nothing_of_the_host(shutfast, scratch):
    canary = scratch.canary()
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    }

    def cat(path: object, *flags: object) -> str:
        call = {"name": "run_code", "arguments": {"code": f"cat {path}", "language": "bash"}}
        with shutfast.spawn("mcp", *flags) as process:
            for number, (method, params) in enumerate([("initialize", hello), ("tools/call", call)]):
                message = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
                process.stdin.write(json.dumps(message).encode() + b"\n")
                process.stdin.flush()
                answer = json.loads(read_until(process.stdout, b"\n"))
            process.stdin.close()
            process.wait(PATIENCE)
        return "".join(block["text"] for block in answer["result"]["content"])

    said = cat(canary.path)
    assert f"the operator can show it with --read {canary.path}" in said
    assert canary.secret in cat(canary.path, "--read", canary.path)
    canary.path.unlink()
    assert cat(canary.path) == said


@one_user
def test_a_shell_line_that_meets_a_wall_has_the_note_and_still_succeeds(shutfast, scratch):
    path = scratch.canary().path
    result = shutfast.result("--code", scratch.file("a.py", f"!cat {path}"))
    assert (result["exit_code"], flags_in(notes(result))) == (0, ["--read", str(path)])
    with on_terminal(shutfast, "--code", scratch.path / "a.py") as terminal:
        terminal.expect(f"--read {path}")
    quoting = scratch.file("b.py", f"!echo cat: {path}: No such file or directory")
    result = shutfast.result("--code", quoting)
    assert (result["exit_code"], result["notes"]) == (0, [])


@one_user
def test_rustups_ways_are_given_the_sandboxes(shutfast, scratch):
    folder = scratch.folder("home/.cargo/bin")
    for name in "rustup", "cargo-foo":
        scratch.file(folder / name, "#!/bin/sh\necho ran\n", mode=0o755)
    box = shutfast.with_env(PATH=f"{folder}:{shutfast.env['PATH']}")
    for script in "~/.cargo/bin/cargo -V", ". ~/.cargo/env":
        assert "call `cargo` by name" in only_note(box.sh(script))
    lacks = "{{ echo 'error: no such command: `{}`'; exit 101; }}"
    assert "RUSTUP_TOOLCHAIN=stable" in only_note(box.sh(lacks.format("+stable")))
    assert fixed(box, "cargo-foo 2>/dev/null || " + lacks.format("foo"))[1] == "ran"


@one_user
def test_uv_is_given_pips_index_unless_it_has_its_own(shutfast):
    script, pips = 'echo "[$UV_DEFAULT_INDEX]"', ["--env", "PIP_INDEX_URL=http://a.invalid"]
    assert printed(shutfast.sh(script, *pips)) == "[http://a.invalid]"
    assert printed(shutfast.sh(script, *pips, "--env", "UV_INDEX_URL=http://b.invalid")) == "[]"
