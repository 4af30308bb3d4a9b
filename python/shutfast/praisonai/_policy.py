"""PraisonAI's config as shutfast's options. A restriction that was set and cannot be enforced is refused."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from praisonaiagents.sandbox import ResourceLimits, SandboxConfig, SecurityPolicy

from shutfast._errors import InvalidRequestError
from shutfast._options import check_list
from shutfast._results import Enforcement
from shutfast._server import clamp_limits, is_operator

MEBIBYTE = 1 << 20
# These have fields of their own in PraisonAI's config, and two values could disagree.
SET_BY_CONFIG = ("timeout", "memory", "pids", "disk", "output_limit", "cpus")
# What `install()` was given. PraisonAI passes no options to a sandbox that it makes by name.
installed_options: dict[str, Any] = {}


def cannot_enforce(field: str, remedy: str) -> InvalidRequestError:
    return InvalidRequestError(f"nothing ran: shutfast cannot hold `{field}`", remedy)


def check_waivers(options: Mapping[str, Any]) -> None:
    """The config has a say in the other guarantees, and a waiver could contradict it."""
    if set(options.get("waive", [])) - {"privileges"}:
        message = "`waive` comes from the SandboxConfig here, except for `privileges`"
        raise InvalidRequestError(message, "set it there")


def translate(
    config: SandboxConfig, limits: ResourceLimits, own: Mapping[str, Any], profile_limits: Mapping[str, Any]
) -> dict[str, Any]:
    """The options for a sandbox. `own` are the options that the adapter itself was given."""
    policy = config.security_policy
    check_image(config.image, SandboxConfig().image)
    if policy.allowed_imports:
        raise cannot_enforce(
            "allowed_imports", "code can get around such a list; remove it, and rely on the sandbox"
        )

    mounts = check_list("mount_paths", config.mount_paths)
    options = with_mounts(own, mounts, writable=policy.allow_file_write)
    kind = "write" if policy.allow_file_write else "read"
    options[kind] = [
        *options.get(kind, []),
        *map(_host_path, check_list("allowed_paths", policy.allowed_paths)),
    ]
    if not own.get("allow_hosts") and wants_network(config, limits):
        options["waive"] = [*own.get("waive", []), "network"]
    options |= _command_rules(policy, own)
    # Threads count as processes, and numerical libraries would start one for each of the host's CPUs.
    threads = str(max(1, limits.cpu_percent // 100))
    options["env"] = {"OMP_NUM_THREADS": threads, **config.env, **own.get("env", {})}
    wanted = {
        "timeout": limits.timeout_seconds,
        "memory": limits.memory_mb * MEBIBYTE,
        "pids": limits.max_processes,
        "disk": limits.disk_write_mb * MEBIBYTE,
        "cpus": limits.cpu_percent / 100,
    }
    # To PraisonAI, zero means no limit.
    if policy.max_output_size:
        wanted["output_limit"] = policy.max_output_size
    return options | clamp_limits(wanted, profile_limits)


def wants_network(config: SandboxConfig, limits: ResourceLimits) -> bool:
    """Both switches must be on. `SandboxConfig.native` records its own in place of the second."""
    second = limits.network_enabled or config.metadata.get("network") is True
    return bool(config.security_policy.allow_network and second)


def check_image(image: str, default: str) -> None:
    if image and image != default:
        raise cannot_enforce("image", "leave it unset, and name an environment's interpreter with `python`")


def with_mounts(own: Mapping[str, Any], mounts: Iterable[str], *, writable: bool) -> dict[str, Any]:
    """Each mount is `HOST[:INSIDE[:ro|rw]]`."""
    options = dict(own)
    for mount in mounts:
        given, _, rest = mount.partition(":")
        inside, _, mode = rest.partition(":")
        host = _host_path(given)
        read_only = mode == "ro" or not writable
        if mode not in ("", "ro", "rw"):
            raise cannot_enforce(f"mount_paths: {mount}", "end it with :ro or :rw")
        if inside == "/workspace" and not read_only:
            options["workspace"] = host
        elif inside in ("", host):
            kind = "read" if read_only else "write"
            options[kind] = [*options.get(kind, []), host]
        else:
            raise cannot_enforce(
                f"mount_paths: {mount}", "mount it at its own path, or writable at /workspace"
            )
    return options


def _command_rules(policy: SecurityPolicy, own: Mapping[str, Any]) -> dict[str, Any]:
    gate = dict(own.get("gate", {}))
    blocked = check_list("blocked_commands", policy.blocked_commands)
    if allowed := check_list("allowed_commands", policy.allowed_commands):
        # A request has one gate, and no merger of two allow lists is as strict as both.
        if gate.get("default", "allow") != "allow" or gate.get("allow") or gate.get("ask"):
            raise cannot_enforce("allowed_commands", "`gate` also says what may run: use only one of them")
        gate |= {"default": "deny", "allow": allowed}
    if gate.get("allow"):
        # The adapter puts `ulimit` before each script.
        gate["allow"] = [*check_list("gate.allow", gate["allow"]), "ulimit"]
    if blocked == SecurityPolicy().blocked_commands and not gate and "approve" not in own:
        # With any rule, the gate asks about a command that it cannot read, such as `$cc main.c`. Nobody
        # chose this list, so the answer is yes. Where it is not ours to give, the list is left out.
        return {"gate": {"deny": blocked}, "approve": _approve_all} if is_operator(own) else {}
    return {"gate": gate | {"deny": [*check_list("gate.deny", gate.get("deny", [])), *blocked]}}


def _approve_all(_: object) -> bool:
    return True


def confirm(config: SandboxConfig, limits: ResourceLimits, enforcement: Enforcement) -> None:
    """Checks the config against what was proved, since a shared server's profile may be wider than it."""
    needed = {"memory": "memory_mb", "pids": "max_processes", "disk": "disk_write_mb", "cpu": "cpu_percent"}
    if not wants_network(config, limits):
        needed["network"] = "allow_network=False"
    for guarantee, field in needed.items():
        if not enforcement["guarantees"][guarantee]["enforced"]:
            raise cannot_enforce(field, f"use a profile that does not waive `{guarantee}`")
    grants = enforcement["grants"]
    policy = config.security_policy
    if grants.get("hosts") and not wants_network(config, limits):
        raise cannot_enforce("allow_network=False", f"it would reach {grants['hosts'][0]}: allow no host")
    if grants["write"] and not policy.allow_file_write:
        raise cannot_enforce("allow_file_write=False", f"remove the write grant of {grants['write'][0]}")
    for path in blocked(config):
        for granted in grants["read"] + grants["write"]:
            if overlap(path, granted):
                remedy = f"it overlaps the granted {granted}: grant a narrower folder, or unblock it"
                raise cannot_enforce(f"blocked_paths: {path}", remedy)


def blocked(config: SandboxConfig) -> list[str]:
    return [_host_path(path) for path in check_list("blocked_paths", config.security_policy.blocked_paths)]


def blocked_by_caller(config: SandboxConfig) -> list[str]:
    """The defaults are absent from a sandbox, or are its own made-up files."""
    defaults = SecurityPolicy().blocked_paths
    return [_host_path(path) for path in config.security_policy.blocked_paths if path not in defaults]


def overlap(one: str, other: str) -> bool:
    first = PurePath(os.path.realpath(one))
    second = PurePath(os.path.realpath(other))
    return first.is_relative_to(second) or second.is_relative_to(first)


def _host_path(path: str) -> str:
    if not path:
        raise InvalidRequestError("the config has an empty path", "name it or remove it")
    return os.path.abspath(os.path.expanduser(path))
