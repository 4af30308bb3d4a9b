"""Chooses the server for a set of options, and works out what each request must say to it."""

from __future__ import annotations

import copy
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from shutfast._errors import InvalidRequestError, UnauthorizedError
from shutfast._host_paths import is_within
from shutfast._import_guard import WritableImportError, folders_to_protect
from shutfast._modes import BLOCKING, Mode, run_blocking
from shutfast._options import GRANTS, sandbox_limits

if TYPE_CHECKING:
    from shutfast._http import Endpoint
    from shutfast._private import PrivateServer

_DEFAULT_RUN_TIMEOUT = 60
_NO_LIMIT = ("none", "unlimited", "never", "off", "inf", "infinity")

_SIZE_UNITS = {"B": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_TIME_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_UNITS: dict[str, float] = {"": 1, **_SIZE_UNITS, **_TIME_UNITS}


def url_of(options: Mapping[str, Any]) -> str:
    """The shared server's URL, or "" for a private server. The option wins over the environment."""
    return str(options.get("url", os.environ.get("SHUTFAST_URL", "")))


def is_operator(options: Mapping[str, Any]) -> bool:
    """Whether the options are the whole policy. If not, they can only narrow a given profile."""
    return not url_of(options) and "config_file" not in options


def parse_amount(limit: object) -> float:
    """Returns seconds or bytes. The server writes each limit as one number and one unit."""
    [(number, unit)] = re.findall(r"([\d.]+)(\w*)", str(limit))
    value = float(number) * _UNITS[unit]
    return int(value) if value.is_integer() else value


class Server:
    """The server that a set of options selects. Making one blocks while a private server starts.

    `is_direct` says that the results go to the caller's own code, and not through an adapter to a model.
    """

    endpoint: Endpoint

    def __init__(self, options: Mapping[str, Any], *, is_direct: bool = False) -> None:
        self.options = options
        self.is_direct = is_direct
        self.is_operator = is_operator(options)
        self.private: PrivateServer | None = None
        self.approver: Endpoint | None = None
        self._profile: dict[str, Any] | None = None
        if url := url_of(options):
            self._use_shared(url)
        else:
            self._use_private()
        # A program that has not loaded asyncio is spared the time of these imports.
        if "asyncio" in sys.modules:
            from shutfast._connections import import_async_dependencies

            import_async_dependencies()

    def _use_shared(self, url: str) -> None:
        # httpx is imported late, because it takes longer than all of `import shutfast`. No code has run yet.
        from shutfast._http import url_endpoint

        options = self.options
        _refuse(options, [*GRANTS, "config_file"], "a shared server", "ask its operator for a `profile`")
        token = options.get("token") or os.environ.get("SHUTFAST_TOKEN")
        if not token:
            remedy = "set SHUTFAST_TOKEN to one made by `shutfast token create`"
            raise UnauthorizedError("there is a server's URL but no token", remedy)
        self.endpoint = url_endpoint(url, token)
        approver_token = options.get("approver_token") or os.environ.get("SHUTFAST_APPROVER_TOKEN")
        if approver_token:
            self.approver = url_endpoint(url, approver_token)
        elif "approve" in options:
            remedy = "set SHUTFAST_APPROVER_TOKEN, or leave decisions to the server's approvers"
            raise InvalidRequestError("`approve` needs a token with the role `approve`", remedy)

    def _use_private(self) -> None:
        options = self.options
        _refuse(options, ["token", "approver_token"], "a private server", "give `url` too")
        if "config_file" in options:
            _refuse(options, GRANTS, "`config_file`", "put it in the file")
        self.private = _start_private(options, self.is_direct)
        self.endpoint = self.private.endpoint
        self.approver = self.private.approver
        if "config_file" in options and (grants := self._profile_grants()):
            _check_config_grants(grants)

    def with_options(self, options: Mapping[str, Any]) -> Server:
        """The same server, with other defaults for its requests."""
        other = copy.copy(self)
        other.options = {**self.options, **options}
        other._profile = None
        return other

    def _profile_grants(self) -> dict[str, list[str]] | None:
        # A profile that is unknown or was not proved is for the run to report.
        with suppress(InvalidRequestError, KeyError, TypeError):
            return dict(self.profile()["enforcement"]["grants"])
        return None

    def policy_fields(self) -> dict[str, Any]:
        """The request fields that choose a sandbox's policy, whether it lasts or serves one run."""
        fields: dict[str, Any] = {"limits": {} if self.is_operator else sandbox_limits(self.options)}
        if "profile" in self.options:
            fields["profile"] = self.options["profile"]
        # An operator's image is that of its server's one profile.
        if "image" in self.options and not self.is_operator:
            fields["image"] = self.options["image"]
        return fields

    def timeout_field(self, timeout: float | str | None) -> dict[str, str]:
        """The request field for a run's own timeout, or else for the default."""
        if timeout is None:
            timeout = self.options.get("timeout")
        if timeout is None and self.is_operator:
            timeout = _DEFAULT_RUN_TIMEOUT
        return {} if timeout is None else {"timeout": str(timeout)}

    async def clamp_timeout(self, mode: Mode, seconds: float) -> float | str:
        """Lowers a timeout that a model chose to the `timeout` option and to the profile's."""
        profile = self._profile or await self.fetch_profile(mode)
        seconds = _clamp(seconds, profile["limits"]["timeout"])
        option = self.options.get("timeout")
        if option is None or str(option).strip().lower() in _NO_LIMIT:
            return seconds
        parts = re.fullmatch(r"(\d+(?:\.\d+)?) *(ms|s|m|h|d|)", str(option).strip())
        if parts is None:
            # Any other spelling is for the server to read.
            return str(option)
        return _clamp(seconds, parts[1] + parts[2])

    def profile(self) -> dict[str, Any]:
        """What `/v1/runtime` says of the chosen profile. The first call blocks to fetch it."""
        return self._profile or run_blocking(self.fetch_profile(BLOCKING))

    async def fetch_profile(self, mode: Mode) -> dict[str, Any]:
        runtime = await self.endpoint.request(mode, "GET", "/v1/runtime")
        name = self.options.get("profile", runtime["default_profile"])
        if name not in runtime["profiles"]:
            remedy = f"use one of: {', '.join(runtime['profiles'])}"
            raise InvalidRequestError(f"this token has no profile `{name}`", remedy)
        self._profile = dict(runtime["profiles"][name])
        return self._profile


def profile_limits(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The limits of the profile that `options` can only narrow. There are none for an operator."""
    return {} if is_operator(options) else Server(options).profile()["limits"]


def clamp_limits(wanted: Mapping[str, float], allowed: Mapping[str, Any]) -> dict[str, float]:
    """Lowers each of a framework's own limits, named as options, to the profile's limit in `allowed`."""
    return {name: _clamp(value, allowed.get(name.removesuffix("_limit"))) for name, value in wanted.items()}


def _clamp(wanted: float, limit: object) -> float:
    return wanted if limit is None else min(wanted, parse_amount(limit))


def _start_private(options: Mapping[str, Any], is_direct: bool) -> PrivateServer:
    """Adds a read grant for each folder that this program imports from and that code could write."""
    from shutfast._private import private_server

    workspace = [options["workspace"]] if "workspace" in options else []
    write = options.get("write", [])
    read = options.get("read", [])
    consented = [path for path in write if _resolves_within(path, workspace)]
    protected = folders_to_protect([*workspace, *write], read_only=read, consented=consented)
    if protected:
        options = {**options, "read": [*read, *protected]}
    return private_server(options, is_direct)


def _check_config_grants(grants: Mapping[str, list[str]]) -> None:
    """A config file holds its own grants, so one that is missing cannot be added."""
    write = grants["write"]
    # The report lists the workspace among the write grants, so a consented folder is in two of them.
    consented = []
    for index, path in enumerate(write):
        others = write[:index] + write[index + 1 :]
        if _resolves_within(path, others):
            consented.append(path)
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


def _resolves_within(path: str, folders: Iterable[str]) -> bool:
    return is_within(os.path.realpath(path), *map(os.path.realpath, folders))


def _refuse(options: Mapping[str, Any], names: Iterable[str], conflict: str, remedy: str) -> None:
    for name in names:
        if options.get(name):
            raise InvalidRequestError(f"`{name}` cannot be used with {conflict}", remedy)
