"""The keyword arguments of every entry point, checked and normalised. The server checks their values."""

from __future__ import annotations

import difflib
import glob
import os
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, Literal, TypedDict

from shutfast._errors import InvalidRequestError
from shutfast._results import Approval

StrPath = str | os.PathLike[str]
OutputCallback = Callable[[str], object]


class Gate(TypedDict, total=False):
    """Whether code may be tried: the keys of the config file's `gate`."""

    sources: Sequence[str]
    default: Literal["allow", "ask", "deny"]
    deny: Sequence[str]
    ask: Sequence[str]
    allow: Sequence[str]
    presets: Sequence[str]
    shell: bool
    languages: Sequence[str]


class ConnectOptions(TypedDict, total=False):
    """The options that are no part of a sandbox's policy. `None` means not given."""

    url: str | None
    token: str | None

    timeout: float | str | None
    cpu_time: float | str | None
    download_limit: int | str | None
    env: Mapping[str, str] | None

    gate: Gate | None
    approve: Callable[[Approval], bool | Awaitable[bool]] | None
    approver_token: str | None


class Options(ConnectOptions, total=False):
    """Where code runs, and under what policy. `None` means not given."""

    profile: str | None
    config_file: StrPath | None
    image: str | None
    snapshot: str | None

    workspace: StrPath | None
    read: Sequence[StrPath] | None
    write: Sequence[StrPath] | None
    hide: Sequence[StrPath] | None
    review: bool | None
    allow_hosts: Sequence[str] | None
    secrets: Mapping[str, Mapping[str, StrPath]] | None
    pip_index: str | None
    npm_registry: str | None
    waive: Sequence[str] | None
    backend: str | None
    python: StrPath | None
    preload: Sequence[str] | None
    warm: bool | None

    memory: int | str | None
    pids: int | None
    disk: int | str | None
    output_limit: int | str | None
    cpus: float | None


class RunOptions(TypedDict, total=False):
    """What to run, and how. `None` means not given."""

    command: Sequence[StrPath] | None
    message: str | None
    source: str | None
    language: str | None
    args: Sequence[StrPath] | None
    filename: StrPath | None
    stateful: bool | None
    cwd: StrPath | None
    stdin: str | bytes | None
    files: Mapping[str, str | bytes] | None
    env: Mapping[str, str] | None
    timeout: float | str | None
    cpu_time: float | str | None
    merge_stderr: bool | None
    on_stdout: OutputCallback | None
    on_stderr: OutputCallback | None


class SandboxRunOptions(RunOptions, total=False):
    """`RunOptions`, and those that need a persistent sandbox."""

    shell: str | None


class SpawnOptions(SandboxRunOptions, total=False):
    """`SandboxRunOptions`, and those of a process in the background."""

    name: str | None
    terminal: bool | None
    rows: int | None
    columns: int | None


# Only a server's operator may give these.
GRANTS = (
    "workspace",
    "read",
    "write",
    "hide",
    "review",
    "waive",
    "backend",
    "python",
    "preload",
    "warm",
    "allow_hosts",
    "secrets",
    "pip_index",
    "npm_registry",
)
PYTHON_NAMES = ("python", "python3", "py")

_HOST_PATHS = {"config_file", "workspace", "read", "write", "python", "file"}
_LISTS = {"read", "write", "waive", "preload", "command", "args"}
_TEXTS = _HOST_PATHS | {
    "token",
    "approver_token",
    "profile",
    "image",
    "snapshot",
    "backend",
    "filename",
    "cwd",
    "name",
}
_URLS = {"url", "pip_index", "npm_registry"}
_SECRET_KEYS = ("host", "header", "file", "variable")
_CONFIG_FILE_BACKENDS = {"kubernetes", "remote"}
_MAPPINGS = {"env", "gate", "files", "secrets"}
_CALLBACKS = {"approve", "on_stdout", "on_stderr"}
_AMOUNTS = {"timeout", "cpu_time", "ttl", "memory", "pids", "disk", "output_limit", "cpus"}
# difflib's default of 0.6 takes `id` for `pids`, and `background` for `backend`.
_MIN_TYPO_SIMILARITY = 0.75


def check_options(
    given: Mapping[str, Any], known: Collection[str] = Options.__optional_keys__
) -> dict[str, Any]:
    """Returns a copy that JSON can hold, apart from callbacks and bytes. Host paths become absolute."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1, cutoff=_MIN_TYPO_SIMILARITY)
            remedy = f"did you mean `{close[0]}`?" if close else f"use one of {', '.join(sorted(known))}"
            raise InvalidRequestError(f"there is no option `{name}` here", remedy)
    return {name: _normalize(name, value) for name, value in given.items() if value is not None}


def _normalize(name: str, value: Any) -> Any:
    if name == "hide":
        return _hide_patterns([_check_text(name, item) for item in check_list(name, value)])
    if name == "allow_hosts":
        return [refuse_credentials(name, _check_text(name, item)) for item in check_list(name, value)]
    if name in _URLS:
        return refuse_credentials(name, _check_text(name, value))
    if name in _LISTS:
        return [_check_text(name, item) for item in check_list(name, value)]
    if name == "backend" and str(value).lower() in _CONFIG_FILE_BACKENDS:
        raise InvalidRequestError(f"the `{value}` back end needs more settings", "put it in a `config_file`")
    if name in _TEXTS:
        return _check_text(name, value)
    if name in _MAPPINGS:
        if not isinstance(value, Mapping):
            raise wrong_type(name, value, "a dict")
        if name == "secrets":
            return {_check_text(name, key): _check_secret(each) for key, each in value.items()}
        if name == "gate":
            return {
                key: each if isinstance(each, str | bool) else check_list(f"gate.{key}", each)
                for key, each in value.items()
            }
        if name == "env":
            return {_variable_name(key): _check_text(name, each) for key, each in value.items()}
        return {_check_text(name, key): each for key, each in value.items()}
    if name in ("review", "terminal") and not isinstance(value, bool):
        raise wrong_type(name, value, "True or False")
    if name in ("rows", "columns"):
        return check_whole_number(name, value)
    if name == "shell" and not isinstance(value, str):
        raise wrong_type(name, value, 'a name, as in shell="main"; for one shell line use language="bash"')
    if name in _CALLBACKS and not callable(value):
        raise wrong_type(name, value, "a function")
    if name == "download_limit":
        return _parse_size(name, value)
    if name in _AMOUNTS and (isinstance(value, bool) or not isinstance(value, int | float | str)):
        raise wrong_type(name, value, "a number, or text with a unit")
    return value


def _check_secret(keys: object) -> dict[str, str]:
    if not isinstance(keys, Mapping):
        raise wrong_type("secrets", keys, 'a dict of dicts, each with "host", and "variable" or "file"')
    for key in keys:
        if key not in _SECRET_KEYS:
            remedy = f"use {', '.join(_SECRET_KEYS)}: a secret says where its value is, and never holds it"
            raise InvalidRequestError(f"a secret has no key `{key}`", remedy)
    plain = {key: _check_text(key, value) for key, value in keys.items()}
    refuse_credentials("secrets", plain.get("host", ""))
    return plain


def _variable_name(key: object) -> str:
    name, separator, _ = _check_text("env", key).partition("=")
    if separator:
        # What follows the sign is a value, which may be a secret.
        raise InvalidRequestError(
            f"`env` has a name with `=` after `{name}`", 'write it as {"NAME": "value"}'
        )
    return name


def refuse_credentials(name: str, address: str) -> str:
    """Refuses a URL or host that could carry a password, before an error or a saved config can repeat it."""
    # `/@` starts an npm scope. A password with `/` in it would get past a URL parser.
    if re.search(r"(?<!/)@|\?", address):
        remedy = "give the token as `token`" if name == "url" else "give the password through `secrets`"
        raise InvalidRequestError(f"`{name}` has a user, a password or a query in it", remedy)
    return address


def _hide_patterns(given: list[str]) -> list[str]:
    """The server matches a relative path from the top of each grant. A caller may mean its working folder."""
    patterns = []
    for pattern in given:
        patterns.append(pattern)
        negation = "!" if pattern.startswith("!") else ""
        absolute = _from_working_folder(pattern.removeprefix("!"))
        if absolute and negation + absolute not in given:
            patterns.append(negation + absolute)
    return patterns


def _from_working_folder(pattern: str) -> str | None:
    if pattern.startswith(("/", "~")) or "/" not in pattern.rstrip("/"):
        return None
    if os.path.lexists(pattern):
        return glob.escape(os.path.abspath(pattern))
    # `data/*.pem` keeps its wildcards, beneath the folder that it names.
    parts = re.fullmatch(r"([^*?\[]+)/([^/]*[*?\[].*)", pattern)
    if parts and os.path.isdir(parts[1]):
        return os.path.join(glob.escape(os.path.abspath(parts[1])), parts[2])
    return None


def _parse_size(name: str, value: Any) -> int:
    """Parses a size that only the client uses. The server parses the others."""
    size = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])I?)?B?", str(value).strip().upper())
    if size is None:
        raise InvalidRequestError(f"`{name}` is not a size", 'give bytes, or text such as "1G"')
    exponent = {None: 0, "K": 1, "M": 2, "G": 3, "T": 4}[size[2]]
    return int(float(size[1]) * 1024**exponent)


def check_whole_number(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise wrong_type(name, value, "a whole number")
    return value


def is_id(text: str) -> bool:
    """An id becomes part of a route, so it may hold nothing that leads to another."""
    return re.fullmatch(r"[\w-]+", text, re.ASCII) is not None


def check_id(kind: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type("id", value, f"the `id` of a {kind}")
    if not is_id(value):
        raise InvalidRequestError(f"{value!r} is not the id of a {kind}", f"give the `id` of a {kind}")
    return value


def check_list(name: str, value: Any) -> list[Any]:
    # A string would be taken letter by letter, and "/" is one of the letters.
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Collection):
        hint = '; for a shell line use code="...", language="bash"' if name == "command" else ""
        raise wrong_type(name, value, f"a list{hint}")
    return list(value)


def _check_text(name: str, value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise wrong_type(name, value, "text")
    if name not in _HOST_PATHS:
        return text
    if not text:
        raise InvalidRequestError(f"`{name}` has an empty path", "name it or remove it")
    if name == "python" and isinstance(value, str) and "/" not in text:
        return _find_on_path(text)
    # Links are kept: a venv's interpreter is one.
    return os.path.abspath(os.path.expanduser(text))


def _find_on_path(program: str) -> str:
    # A relative folder could be a workspace.
    for folder in filter(os.path.isabs, os.get_exec_path()):
        path = os.path.join(folder, program)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    raise InvalidRequestError(f"`{program}` is not on the PATH", "give `python` an interpreter's path")


def wrong_type(name: str, value: object, wanted: str) -> InvalidRequestError:
    return InvalidRequestError(f"`{name}` was given {type(value).__name__}", f"give {wanted}")


def gate_sources(options: Mapping[str, Any]) -> list[str]:
    """The senders that the `gate` option admits. `*` means any."""
    gate = options.get("gate", {})
    return check_list("gate.sources", gate.get("sources", ["*"]))


def refuse_sources(
    options: Mapping[str, Any], remedy: str = "remove it: this adapter sends no messages"
) -> None:
    """Refuses a `gate.sources` list for work that is not a message, which the list would not filter."""
    if "*" not in gate_sources(options):
        raise InvalidRequestError("nothing ran: `gate.sources` filters only messages", remedy)


def sandbox_limits(options: Mapping[str, Any]) -> dict[str, str]:
    """The limits that belong to a sandbox, in the API's words. The time limits belong to each run."""
    names = {"memory": "memory", "pids": "pids", "disk": "disk", "output_limit": "output", "cpus": "cpus"}
    return {field: str(options[option]) for option, field in names.items() if option in options}
