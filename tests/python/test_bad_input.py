"""Each mistake gets an error that names it."""

import importlib
import sys

import pytest

import shutfast
from shutfast import InvalidRequestError, UnauthorizedError

URL = "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"code": None}, "exactly one of"),
        ({"command": ["true"]}, "exactly one of"),
        ({"code": ["ls", "-l"]}, "`code` was given list.*`command`"),
        ({"code": b"print(1)"}, "`code` was given bytes"),
        ({"code": "'\udcff'"}, "not valid Unicode"),
        ({"code": None, "command": "ls -l"}, 'language="bash"'),
        ({"code": None, "command": ["sleep", 1]}, "`command` was given int"),
        ({"code": None, "message": "```sh\ntrue\n```"}, "needs a `source`"),
        ({"memroy": "1G"}, "did you mean `memory`"),
        ({"memory": "lots"}, "`lots` is not a size"),
        ({"memory": 512}, "a bare number is bytes"),
        ({"memory": True}, "`memory` was given bool"),
        ({"download_limit": -1}, "`download_limit` is not a size"),
        ({"timeout": 0}, "zero"),
        ({"timeout": -1}, "not a length of time"),
        ({"timeout": float("nan")}, "not a length of time"),
        ({"read": "/opt"}, "`read` was given str; give a list"),
        ({"read": [""]}, "empty path"),
        ({"read": ["/absent/folder"]}, "/absent/folder"),
        ({"workspace": "/absent/folder"}, "/absent/folder"),
        ({"waive": ["everything"]}, "everything"),
        ({"env": ["A=1"]}, "`env` was given list"),
        ({"env": {"A": 1}}, "`env` was given int"),
        ({"stdin": 1}, "`stdin` was given int"),
        ({"files": {"a": None}}, "`files` was given NoneType"),
        ({"gate": {"denny": ["rm"]}}, "denny"),
        ({"gate": {"deny": "rm"}}, "deny"),
        ({"approve": True}, "give a function"),
        ({"language": object()}, "cannot be sent"),
        ({"backend": "docker"}, "name one with `image`"),
        ({"backend": "kubernetes"}, "config_file"),
        ({"config_file": "/absent/policy.toml"}, "/absent/policy.toml"),
        ({"config_file": __file__, "read": ["/opt"]}, "put it in the file"),
        ({"token": "abc"}, "give `url` too"),
        ({"url": "localhost:7878", "token": "abc"}, "must start with http"),
        ({"url": "http://127.0.0.1:port", "token": "abc"}, "malformed"),
        ({"url": "http://me:secret@127.0.0.1:1", "token": "abc"}, "give the token as `token`"),
        ({"url": "http://me:secret/x@127.0.0.1:1", "token": "abc"}, "give the token as `token`"),
        ({"url": "http://me:secret/@127.0.0.1:1", "token": "abc"}, "malformed"),
        ({"env": {"A=secret": ""}}, "`env` has a name with `=` after `A`"),
        ({"hide": "*.pem"}, "`hide` was given str; give a list"),
        ({"url": URL, "token": "secret\nmore"}, "copy it again"),
    ],
)
def test_a_bad_argument_is_named(arguments, said):
    with pytest.raises(InvalidRequestError, match=said) as caught:
        shutfast.run(**{"code": "1", **arguments})
    assert caught.value.remedy
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("name", ["id", "background"])
def test_an_unrelated_option_is_not_taken_for_a_typo(name):
    with pytest.raises(InvalidRequestError, match=f"no option `{name}` here; use one of"):
        shutfast.run("1", **{name: "x"})


def test_a_url_needs_a_token():
    with pytest.raises(UnauthorizedError, match="SHUTFAST_TOKEN"):
        shutfast.run("1", url=URL)


def test_a_run_cannot_change_its_sandboxs_policy(box):
    for widening in {"memory": "8G"}, {"gate": {}}, {"read": ["/opt"]}:
        with pytest.raises(InvalidRequestError, match="no option"):
            box.run("1", **widening)


@pytest.mark.parametrize(
    ("adapter", "framework"),
    [
        ("inspect", "inspect_ai"),
        ("autogen", "autogen_agentchat"),
        ("deepagents", "deepagents"),
        ("praisonai", "praisonaiagents"),
    ],
)
def test_an_adapter_without_its_framework_names_the_extra(monkeypatch, adapter, framework):
    monkeypatch.setitem(sys.modules, framework, None)
    with pytest.raises(ImportError, match=rf"install shutfast\[{adapter}\]"):
        importlib.import_module(f"shutfast.{adapter}")


def test_importing_the_client_needs_only_the_light_parts_of_the_standard_library(program):
    printed = program("""
        import sys
        before = set(sys.modules)
        import shutfast
        added = {name.partition(".")[0] for name in set(sys.modules) - before}
        unwanted = added - (sys.stdlib_module_names - {"asyncio", "http", "subprocess"})
        print(*sorted(name for name in unwanted if name[0] != "_"))
    """)
    assert printed == "shutfast\n"
