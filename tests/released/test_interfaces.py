"""The OpenAPI spec and the command's help, against their snapshots. Recording cannot take anything away."""

import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from support.command import Shutfast
from support.server import one_user

pytestmark = one_user


def compare(name: str, text: str, promises: Callable[[str], set]) -> None:
    snapshot = Path(__file__).with_name(name)
    promised = promises(snapshot.read_text())
    assert promised
    assert promised - promises(text) == set(), "released programs may rely on these"
    if os.environ.get("SHUTFAST_TEST_RECORD"):
        snapshot.write_text(text)
    assert text == snapshot.read_text(), "record it: see conftest.py"


def facts(value: object, place: str = "") -> Iterator[str]:
    """Every leaf but the prose, with the way to it."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if not (key in ("description", "summary", "version") and isinstance(inner, str)):
                yield from facts(inner, f"{place} {key}")
    elif isinstance(value, list):
        for inner in value:
            yield from facts(inner, f"{place} {inner.get('name', '')}" if isinstance(inner, dict) else place)
    else:
        yield f"{place} = {value}"


def demands(spec: dict, released: dict) -> set[str]:
    """What `spec` requires of a caller, in the operations and request bodies that `released` has."""
    calls = [(path, method) for path, methods in released["paths"].items() for method in methods]
    asked = {
        f"{method} {path}": {
            key: spec["paths"][path][method].get(key) for key in ("parameters", "requestBody")
        }
        for path, method in calls
    }
    while names := set(re.findall(r'/schemas/(\w+)"', json.dumps(asked))) - set(asked):
        known = released["components"]["schemas"]
        asked |= {name: spec["components"]["schemas"][name] if name in known else {} for name in names}
    return {fact for fact in facts(asked) if re.search(r" required = (?!False)", fact)}


def test_the_api_keeps_what_was_released(server):
    spec = json.dumps(server.anonymous.get("/openapi.json").ok(), indent=1, sort_keys=True) + "\n"
    old, new = json.loads(Path(__file__).with_name("openapi.json").read_text()), json.loads(spec)
    assert demands(new, old) <= demands(old, old), "released programs do not send these"
    compare("openapi.json", spec, lambda text: set(facts(json.loads(text))))


def every_help(shutfast: Shutfast, *words: str) -> Iterator[str]:
    text = shutfast.call(*words, "--help").output
    yield f"$ {' '.join(['shutfast', *words])} --help\n{text}"
    commands = text.partition("\nCommands:\n")[2].partition("\n\n")[0]
    for command in re.findall(r"^  (?!help)(\w+)", commands, re.MULTILINE):
        yield from every_help(shutfast, *words, command)


def flags(text: str) -> set[tuple[str, str]]:
    pages = [page.split("\n", 1) for page in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]]
    flag = re.compile(r"^ {2,6}(?:-\w, )?(--[\w-]+(?: <)?)", re.MULTILINE)
    return {(command, found) for command, page in pages for found in flag.findall(page)}


def test_the_command_keeps_what_was_released(shutfast):
    compare("help.txt", "\n".join(every_help(shutfast)), flags)
