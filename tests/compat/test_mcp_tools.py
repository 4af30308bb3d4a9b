"""What MCP's tools say of themselves, the size of their answers, editing, and installing."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from compat.protocols import Mcp
from support import web
from support.server import one_user

pytestmark = one_user
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()
# What every client and model API that was tried accepts.
KEYWORDS = {"type", "properties", "required", "description", "enum", "items"}
DISTRIBUTIONS = """
import importlib.metadata, re
print(*{re.sub("[_.]", "-", each.name).lower() for each in importlib.metadata.distributions()})
"""


def tools_of(session):
    listed = session.call("POST", "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}).ok()
    return {tool["name"]: tool for tool in listed["result"]["tools"]}


def result_of(session, tool, **arguments):
    result = session.tool(tool, **arguments).ok()["result"]
    assert not result["isError"], result
    return result


def text_of(result):
    return "\n".join(block["text"] for block in result["content"] if block["type"] == "text")


def showing(method, content):
    return f"class Shown:\n  def _repr_{method}_(self): return {content!r}\nShown()"


@pytest.fixture
def session(api):
    return Mcp(api)


def test_the_schemas_use_only_what_strict_clients_accept(session):
    def check(schema):
        assert set(schema) <= KEYWORDS
        assert schema["type"] in ("object", "array", "string", "number", "boolean")
        assert set(schema.get("required", [])) <= set(schema.get("properties", []))
        if schema["type"] == "array":
            check(schema["items"])
        if schema["type"] == "object":
            assert schema["properties"]
            for each in schema["properties"].values():
                check(each)

    for tool in tools_of(session).values():
        check(tool["inputSchema"])


@pytest.mark.parametrize("absent", [None, ""])
def test_a_model_that_must_give_every_argument_can(api, absent):
    session = Mcp(api, "default")
    result_of(session, "write_file", path="a", content="a", content_base64=absent, sandbox=absent)
    result_of(session, "write_file", path="b", content=absent, content_base64="Yg==")
    result_of(session, "write_file", path="c", content="", content_base64=absent)
    ran = result_of(session, "run_code", code="[open(n).read() for n in 'abc']", language=absent, timeout=0)
    assert ran["structuredContent"]["value"] == "['a', 'b', '']"
    both = session.tool("write_file", path="a", content="a", content_base64="Yg==")
    assert Mcp.refusal(both)[0] == "invalid_request"


def test_the_descriptions_are_true_of_each_profile(own_server, venv_python):
    hosts = [f"host-{number}.invalid" for number in range(50)]
    own_server.start(f"""
        profiles.listed = {{ network.allow = {hosts}, python.interpreter = "{venv_python}" }}
        profiles.open = {{ waive = ["network"], limits.timeout = "7s" }}
        tenants = {{ listed.profiles = ["listed"], open.profiles = ["open"] }}
    """)
    for tenant, network in [
        ("plain", "no network"),
        ("listed", "only these hosts: host-0.invalid"),
        ("open", "network is open"),
    ]:
        session = Mcp(own_server.client(tenant))
        tools = tools_of(session)
        said, fields = tools["run_code"]["description"], tools["run_code"]["inputSchema"]["properties"]
        assert network in said
        assert network in tools["install_packages"]["description"]
        assert len(said) <= 1024
        languages = session.client.get("/v1/runtime").ok()["profiles"].popitem()[1]["languages"]
        assert fields["language"]["enum"] == languages
        assert ("is 7." in fields["timeout"]["description"]) == (tenant == "open")

        ran = result_of(session, "run_code", code=DISTRIBUTIONS)
        installed = set(ran["structuredContent"]["stdout"].split())
        names, more = re.search(r"Python packages: (.*?)(?: and (\d+) more)?\.$", said).groups("0")
        assert set(names.split(", ")) <= installed
        assert len(names.split(", ")) + int(more) == len(installed)
        assert tenant != "listed" or "matplotlib" in names
        assert ("isolation partial, waived: network" in text_of(ran)) == (tenant == "open")


def test_an_answer_is_small_and_says_what_held_the_run(session):
    reply = session.tool("run_code", code="1+1")
    assert len(reply.body) < 400
    fields = reply.json["result"]["structuredContent"]
    whole = session.client.wait(fields["id"])["enforcement"]
    assert fields["value"] == "2"
    assert fields["enforcement"] == {"backend": whole["backend"], "isolation": "full", "waived": []}


@pytest.mark.parametrize("length", [300_000, 20_000_000])
def test_long_output_keeps_both_ends(session, length):
    result = result_of(session, "run_code", code=f"print('first', 'x' * {length}, 'last')")
    fields = result["structuredContent"]
    assert re.fullmatch(r"first x+\n\[\d+ bytes are left out\]\nx+ last\n", fields["stdout"])
    assert fields["truncated"]
    assert len(json.dumps(result)) < 140_000


def test_no_structured_content_hides_an_image(session):
    result = result_of(session, "run_code", code="print('said')\n" + showing("png", base64.b64decode(PNG)))
    assert "structuredContent" not in result
    assert result["content"][-1] == {"type": "image", "mimeType": "image/png", "data": PNG}
    assert re.fullmatch(r"said\n\nshutfast: back end \w+, isolation full", text_of(result))
    assert result["_meta"]["shutfast/result"]["stdout"] == "said\n"


def test_what_is_not_an_image_is_shown_as_text_or_noted(session):
    def shown(method, content):
        return result_of(session, "run_code", code=showing(method, content))["structuredContent"]

    assert shown("html", "<b>bold</b>")["value"] == "<b>bold</b>"
    assert "only PNG, JPEG and GIF" in str(shown("svg", "<svg/>")["notes"])


def put(session, content):
    result_of(session, "write_file", path="file", content_base64=base64.b64encode(content).decode())


def bytes_of(session):
    return base64.b64decode(session.sh("base64 file"))


def test_an_edit_changes_nothing_else(session):
    for before, old, new, after in [
        (b"a = 1\nb = 2", "b = 2", "b = '$1\\\\1'", b"a = 1\nb = '$1\\\\1'"),
        (b"a\nb\n", "a\n", "", b"b\n"),
        (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\r\n"),
        (b"a\r\nb\r\n", "\nb", "\nx", b"a\r\nx\r\n"),
        (b"a\r\nb", "b", "x\ny", b"a\r\nx\r\ny"),
        (b"a\r\nb\r\n", "a\r\nb", "x\r\ny", b"x\r\ny\r\n"),
        (b"a\r\nb\nc\n", "b", "x\ny", b"a\r\nx\ny\nc\n"),
        (b"caf\xe9 = 1\n\0\xff", "= 1", "= 2", b"caf\xe9 = 2\n\0\xff"),
        ("\ufeff六\n".encode(), "六", "七", "\ufeff七\n".encode()),
    ]:
        put(session, before)
        result_of(session, "edit_file", path="file", old_string=old, new_string=new)
        assert bytes_of(session) == after

    session.sh("echo a a > file; chmod 750 file; ln -s file link")
    edited = result_of(session, "edit_file", path="link", old_string="a", new_string="aa", replace_all=True)
    assert "2 replacements" in text_of(edited)
    assert session.sh("cat file; stat -c %a file; readlink link") == "aa aa\n750\nfile"


def test_an_edit_that_is_not_certain_changes_nothing(session):
    for content, old, new, cause in [
        (b"a\n", "b", "x", "not found"),
        (b"", "b", "x", "the file is empty"),
        (b"a \r\tb", "a\nb", "x", "other spaces, tabs or line ends"),
        (b"a\nb\na\n", "a", "x", "2 times, on lines 1, 3"),
        (b"aaa", "aa", "x", "overlapping"),
        (b"a", "", "x", "empty"),
        (b"a", "a", "a", "the same"),
        (b"caf\xe9 a\n", " a", " é", "not UTF-8"),
        ("a\n".encode("utf-16"), "a", "xy", "UTF-16"),
    ]:
        put(session, content)
        assert cause in Mcp.refusal(session.tool("edit_file", path="file", old_string=old, new_string=new))[1]
        assert bytes_of(session) == content
    growth = {"old_string": "a", "new_string": "x" * 10_000, "replace_all": True}
    put(session, b"a" * 10_000)
    assert Mcp.refusal(session.tool("edit_file", path="file", **growth))[0] == "too_large"
    assert Mcp.refusal(session.tool("edit_file", path="absent", **growth))[0] == "not_found"


def test_edits_that_are_sent_together_are_all_made(session):
    def edit(letter):
        result_of(session, "edit_file", path="file", old_string=letter, new_string=letter.upper())

    put(session, b"abcdefgh")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(edit, "abcdefgh"))
    assert bytes_of(session) == b"ABCDEFGH"


def test_a_package_is_installed_once_the_remedy_is_followed(stdio):
    with web.site() as index:
        web.publish_wheel(index)
        flags = "--env", f"PIP_INDEX_URL={index.url}/simple"
        with stdio(*flags) as client:
            assert "--allow-host" in text_of(client.call("install_packages", packages=["greeting"]))
        assert index.seen == []
        with stdio(*flags, "--allow-host", index.host) as client:
            assert client.call("run_code", code="import greeting")["isError"]
            installed = client.call("install_packages", packages=["greeting==1.0"])
            assert "Successfully installed" in text_of(installed)
            assert text_of(client.call("run_code", code="import greeting; greeting.WORD")) == "'from pip'"


def test_an_install_meets_the_gate_and_takes_only_names(own_server):
    with web.site() as index:
        own_server.start(f"""
            profiles.gated = {{ network.allow = ["{index.host}"], gate.deny = ["pip install"] }}
            profiles.open = {{ network.allow = ["{index.host}"], packages.pip_index = "{index.url}" }}
            tenants = {{ gated.profiles = ["gated"], open.profiles = ["open"] }}
        """)
        for tenant, name, cause in [
            ("plain", "greeting", "`network.allow`"),
            ("gated", "greeting", "`pip install`"),
            ("open", " --target=.", "not a package"),
        ]:
            session = Mcp(own_server.client(tenant))
            assert cause in Mcp.refusal(session.tool("install_packages", packages=[name]))[1]
        failed = session.tool("install_packages", packages=["$(touch marker)"]).ok()["result"]
        assert (failed["isError"], "Invalid requirement" in text_of(failed)) == (True, True)
        assert (session.sh("ls"), index.seen) == ("", [])


def test_mistakes_are_answered_with_what_the_caller_can_do(session):
    def refusal(tool, **arguments):
        result = session.tool(tool, **arguments).ok()["result"]
        assert result["isError"], result
        return text_of(result)

    assert "not expanded" in refusal("write_file", path="~/q", content="x")
    assert "not expanded" in refusal("edit_file", path="~/q", old_string="a", new_string="b")
    assert "not expanded" in refusal("read_file", path="~/q")
    assert "not expanded" in refusal("list_files", path="~")
    assert session.sh("ls") == ""
    assert text_of(result_of(session, "write_file", path="~q", content="x")) == "wrote 1 byte to `~q`"
    assert "expected a number" in refusal("run_code", code="1", timeout="1")
    assert "expected an array" in refusal("install_packages", packages="a")
    assert "give a larger `timeout`" in refusal("run_code", code="sleep 9", language="sh", timeout=0.2)
