"""What the server answers with. Its fields may grow, so unknown ones are ignored."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

from shutfast._errors import IsolationUnavailableError


class Enforcement(TypedDict):
    """The isolation that was confirmed for a run, as the API reports it."""

    backend: str
    isolation: str
    waived: list[str]
    caveats: list[str]
    policy_digest: str
    guarantees: dict[str, dict[str, Any]]
    features: list[str]
    grants: dict[str, list[str]]
    workspace: str
    warm: bool


class SetAside(TypedDict):
    """A file that the host would have run unasked, such as a git hook, and that was undone."""

    path: str
    moved_to: str | None


class Changes(TypedDict):
    """What has changed in a workspace under review. Paths are relative, and a folder's ends in `/`."""

    id: str | None
    added: list[str]
    modified: list[str]
    deleted: list[str]
    unlisted: int
    withheld: list[str]
    conflicts: list[str]
    digest: str
    copied: str | None


@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished run, whether it succeeded or failed."""

    id: str
    outcome: str
    exit_code: int
    stdout: str
    stderr: str
    truncated: bool
    duration_ms: int
    notes: list[str]
    state_lost: bool
    signal: int | None = None
    timeout_cause: str | None = None
    set_aside: list[SetAside] = field(default_factory=list)
    changes: Changes | None = None
    pooled: bool = field(repr=False, default=False)
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)
    usage: dict[str, int] = field(repr=False)
    results: list[dict[str, str]] = field(repr=False)
    enforcement: Enforcement = field(repr=False)
    blocked_hosts: list[dict[str, Any]] = field(repr=False, default_factory=list)
    blocks: list[dict[str, Any]] = field(repr=False, default_factory=list)
    skipped: list[dict[str, Any]] = field(repr=False, default_factory=list)

    @property
    def ok(self) -> bool:
        return self.outcome == "exited" and self.exit_code == 0


@dataclass(frozen=True, kw_only=True)
class Approval:
    """A run that waits for a decision. `request` is what would run."""

    id: str
    reason: str
    # It holds the run's variables, which may be secrets.
    request: dict[str, Any] = field(repr=False)
    expires_at: str
    source: str | None = None


@dataclass(frozen=True, kw_only=True)
class FileEntry:
    """A name in a folder. `type` is `file`, `directory`, `symlink` or `other`."""

    name: str
    type: str
    size: int
    mode: str
    modified_at: str
    link_target: str | None = None


@dataclass(frozen=True, kw_only=True)
class FileChange:
    """`path` is relative to the watched folder.

    `type` is `created`, `modified`, `removed`, `renamed` or `attributes`, or `overflow` if some were lost.
    """

    path: str
    type: str


class SandboxInfo(TypedDict):
    """A sandbox as it is now. `status` is `running`, `paused`, or `stopped` until its next use."""

    id: str
    status: str
    profile: str
    limits: dict[str, Any] | None
    created_at: str
    expires_at: str
    enforcement: Enforcement | None


class Usage(TypedDict):
    """What a sandbox is using now. A figure is None where its back end does not show it."""

    measured_at: str
    cpu_ms: int | None
    cpu_percent: int | None
    memory_bytes: int | None
    disk_bytes: int | None
    process_count: int | None
    processes: list[dict[str, Any]]


def known_fields(kind: type[Result | Approval | FileEntry], body: Mapping[str, Any]) -> dict[str, Any]:
    return {each.name: body[each.name] for each in fields(kind) if each.name in body}


def result_from(body: Mapping[str, Any]) -> Result:
    def raw(stream: str) -> bytes:
        encoded = body.get(f"{stream}_base64")
        return base64.b64decode(encoded) if encoded else str(body[stream]).encode()

    return Result(**known_fields(Result, body), stdout_bytes=raw("stdout"), stderr_bytes=raw("stderr"))


def require_features(enforcement: Enforcement, framework: str, *features: str) -> None:
    if missing := [feature for feature in features if feature not in enforcement["features"]]:
        message = (
            f"{framework} needs {' and '.join(missing)}, which the {enforcement['backend']} back end lacks"
        )
        raise IsolationUnavailableError(message, "run `shutfast doctor` to see how to get another back end")


def is_offline(enforcement: Enforcement) -> bool:
    return bool(enforcement["guarantees"]["network"]["enforced"]) and not enforcement["grants"].get("hosts")


def with_notes(output: str, result: Result) -> str:
    """Appends the result's notes to `output`, for a framework that shows a model only text."""
    notes = result.notes
    if not notes and result.outcome != "exited":
        notes = [f"the run ended: {result.outcome}"]
    if notes and output and not output.endswith("\n"):
        output += "\n"
    return output + "".join(f"shutfast: {note}\n" for note in notes)
