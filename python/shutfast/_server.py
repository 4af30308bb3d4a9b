"""Chooses the server for a set of options, and works out what each request must say to it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from shutfast._errors import InvalidRequestError, IsolationUnavailableError, UnauthorizedError
from shutfast._host_paths import is_within
from shutfast._import_guard import WritableImportError, folders_to_protect
from shutfast._options import GRANTS, sandbox_limits

if TYPE_CHECKING:
    from shutfast._http import Endpoint
    from shutfast._private import PrivateServer

DEFAULT_SECONDS = 60

_UNITS: dict[str, float] = {"": 1, "B": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_UNITS |= {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def url_of(options: Mapping[str, Any]) -> str:
    """Empty for a private server. `url=""` asks for one whatever the environment says."""
    return str(options.get("url", os.environ.get("SHUTFAST_URL", "")))


def is_operator(options: Mapping[str, Any]) -> bool:
    """Otherwise someone else wrote the profile, and the options can only narrow it."""
    return not url_of(options) and "config_file" not in options


def amount(limit: object) -> float:
    """In seconds or bytes. The server writes each limit as one number and one unit."""
    [(number, unit)] = re.findall(r"([\d.]+)(\w*)", str(limit))
    value = float(number) * _UNITS[unit]
    return int(value) if value.is_integer() else value


class Server:
    def __init__(self, options: Mapping[str, Any]) -> None:
        # Imported late: what these need is half the time of `import shutfast`. No code has run yet.
        from shutfast._http import at_url

        self.options = options
        self.private: PrivateServer | None = None
        self.approver: Endpoint | None = None
        url = url_of(options)
        self.is_operator = is_operator(options)
        if url:
            _refuse(options, [*GRANTS, "config_file"], "a shared server", "ask its operator for a `profile`")
            token = options.get("token") or os.environ.get("SHUTFAST_TOKEN")
            if not token:
                remedy = "set SHUTFAST_TOKEN to one made by `shutfast token create`"
                raise UnauthorizedError("there is a server's URL but no token", remedy)
            self.endpoint = at_url(url, token)
            if approver := options.get("approver_token") or os.environ.get("SHUTFAST_APPROVER_TOKEN"):
                self.approver = at_url(url, approver)
            elif "approve" in options:
                remedy = "set SHUTFAST_APPROVER_TOKEN, or leave decisions to the server's approvers"
                raise InvalidRequestError("`approve` needs a token with the role `approve`", remedy)
        else:
            _refuse(options, ["token", "approver_token"], "a private server", "give `url` too")
            if "config_file" in options:
                _refuse(options, GRANTS, "`config_file`", "put it in the file")
            self.private = _start_private(options)
            self.endpoint, self.approver = self.private.endpoint, self.private.approver
            if "config_file" in options and (grants := self._profile_grants()):
                _check_config_grants(grants)

    def _profile_grants(self) -> dict[str, list[str]] | None:
        # A profile that is unknown or was not proved is for the run to report.
        with suppress(InvalidRequestError, KeyError, TypeError):
            return dict(self.profile["enforcement"]["grants"])
        return None

    def new_sandbox(self) -> dict[str, Any]:
        """The fields that choose a sandbox's policy, whether it lasts or serves one run."""
        profile = {"profile": self.options["profile"]} if "profile" in self.options else {}
        return {**profile, "limits": {} if self.is_operator else sandbox_limits(self.options)}

    def timeout(self, asked: float | str | None) -> dict[str, str]:
        default = self.options.get("timeout", DEFAULT_SECONDS if self.is_operator else None)
        chosen = default if asked is None else asked
        return {} if chosen is None else {"timeout": str(chosen)}

    def timeout_within(self, wanted: float) -> float | str:
        """For a model's figure, lowered to the `timeout` option and to the server's."""
        wanted, own = self.at_most("timeout", wanted), self.options.get("timeout")
        if own is None:
            return wanted
        parts = re.fullmatch(r"(\d+(?:\.\d+)?) *(ms|s|m|h|d|)", str(own).strip())
        # Any other spelling is for the server to read.
        return min(wanted, amount(parts[1] + parts[2])) if parts else str(own)

    def at_most(self, limit: str, wanted: float) -> float:
        """For a framework's own figure, in seconds or bytes, which a lower one on the server overrules."""
        allowed = self.profile["limits"][limit]
        return wanted if allowed is None else min(wanted, amount(allowed))

    @cached_property
    def profile(self) -> dict[str, Any]:
        """What `/v1/runtime` says of the chosen profile."""
        runtime = self.endpoint.call("GET", "/v1/runtime")
        name = self.options.get("profile", runtime["default_profile"])
        if name not in runtime["profiles"]:
            remedy = f"use one of: {', '.join(runtime['profiles'])}"
            raise InvalidRequestError(f"this token has no profile `{name}`", remedy)
        return dict(runtime["profiles"][name])


def fitted(options: Mapping[str, Any], **wanted: float) -> dict[str, Any]:
    """`options` with a framework's own limits, each lowered to what a given profile allows."""
    if not is_operator(options):
        server = Server(options)
        wanted = {name: server.at_most(name.removesuffix("_limit"), each) for name, each in wanted.items()}
    return {**options, **wanted}


def _start_private(options: Mapping[str, Any]) -> PrivateServer:
    """Adds a read grant for each folder that this program imports from and that code could write."""
    from shutfast._private import private_server

    workspace = [options["workspace"]] if "workspace" in options else []
    write, read = options.get("write", []), options.get("read", [])
    consented = [path for path in write if _lies_in(path, workspace)]
    protected = folders_to_protect([*workspace, *write], read_only=read, consented=consented)
    if not protected:
        return private_server(options)
    try:
        return private_server({**options, "read": [*read, *protected]})
    except IsolationUnavailableError as error:
        # The server's remedy is to drop a read grant, which the caller did not give.
        if not any(path in error.message for path in protected):
            raise
        remedy = (
            f"this program imports from {', '.join(protected)}: grant a folder that holds only data; "
            "or, to accept the risk, name the workspace in `write=[...]` as well as `workspace`"
        )
        raise IsolationUnavailableError(error.message, remedy) from None


def _check_config_grants(grants: Mapping[str, list[str]]) -> None:
    """A config file holds its own grants, so one that is missing cannot be added."""
    write = grants["write"]
    # The report lists the workspace among the write grants, so a consented folder is in two of them.
    consented = [path for at, path in enumerate(write) if _lies_in(path, write[:at] + write[at + 1 :])]
    read_only = [*grants["read"], *grants.get("protected", [])]
    accept = "or, to accept the risk, name it in both `filesystem.workspace` and `filesystem.write`"
    try:
        protected = folders_to_protect(write, read_only=read_only, consented=consented)
    except WritableImportError as error:
        raise InvalidRequestError(
            error.message, f"grant a subfolder that holds only data; {accept}"
        ) from None
    if protected:
        message = f"nothing ran: code could write {protected[0]}, and this program imports from it"
        raise InvalidRequestError(message, f"add it to `filesystem.read` in the config file; {accept}")


def _lies_in(path: str, folders: Iterable[str]) -> bool:
    return is_within(os.path.realpath(path), *map(os.path.realpath, folders))


def _refuse(options: Mapping[str, Any], names: Iterable[str], beside: str, remedy: str) -> None:
    for name in names:
        if options.get(name):
            raise InvalidRequestError(f"`{name}` cannot be used with {beside}", remedy)
