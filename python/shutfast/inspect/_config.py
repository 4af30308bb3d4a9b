"""Turns each form of a sandbox's configuration in Inspect into the package's options."""

from __future__ import annotations

import shlex
from typing import Any

from inspect_ai.util import ComposeConfig, is_compose_yaml, is_dockerfile, parse_compose_yaml
from pydantic import BaseModel, ConfigDict

from shutfast._errors import InvalidRequestError
from shutfast._options import Options, check_options, refuse_credentials, refuse_sources

# Inspect writes the configuration to its logs.
_NOT_FOR_LOGS = ("token", "approver_token", "approve")
_KNOWN = {*Options.__optional_keys__, "cwd"}

_OPTION_OF_COMPOSE_KEY = {
    "image": "image",
    "working_dir": "cwd",
    "mem_limit": "memory",
    "pids_limit": "pids",
    "cpus": "cpus",
}
# A sandbox already does what these ask for, or is stricter.
_HARMLESS_COMPOSE_KEYS = {
    "cap_drop",
    "init",
    "network_mode",
    "pull_policy",
    "restart",
    "stdin_open",
    "stop_grace_period",
    "tty",
}
_IDLE_COMMANDS = (["tail", "-f", "/dev/null"], ["sleep", "infinity"])


class ShutfastConfig(BaseModel):
    """Takes the package's options as keywords, and `cwd` for the folder that commands start in."""

    model_config = ConfigDict(extra="allow", frozen=True)

    def __init__(self, **options: Any) -> None:
        for name in _NOT_FOR_LOGS:
            if name in options:
                message = f"`{name}` cannot be in a configuration, which Inspect writes to its logs"
                raise InvalidRequestError(message, "set SHUTFAST_TOKEN, and use the server's approvers")
        refuse_credentials("url", str(options.get("url", "")))
        super().__init__(**{name: value for name, value in options.items() if value is not None})

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


def options_of(config: BaseModel | str | None) -> dict[str, Any]:
    options = check_options(_unchecked_options(config), _KNOWN)
    refuse_sources(options)
    return options


def _unchecked_options(config: BaseModel | str | None) -> dict[str, Any]:
    if config is None:
        return {}
    if isinstance(config, ShutfastConfig):
        return dict(config.model_extra or {})
    if isinstance(config, ComposeConfig):
        return _from_compose(config)
    if not isinstance(config, str):
        remedy = "give an image's name, a file or a ShutfastConfig"
        raise InvalidRequestError(f"a {type(config).__name__} cannot configure shutfast", remedy)
    if is_dockerfile(config):
        raise _cannot_build(config)
    if is_compose_yaml(config) or config.endswith((".yaml", ".yml")):
        return _from_compose(parse_compose_yaml(config))
    return {"config_file" if config.endswith(".toml") else "image": config}


def _from_compose(config: ComposeConfig) -> dict[str, Any]:
    """Refuses what would be left out, since the evaluation would then measure something else."""
    if len(config.services) != 1:
        message = f"the Compose file has {len(config.services)} services, and sandboxes share no network"
        raise InvalidRequestError(message, "keep one service, or use Inspect's `docker` sandbox")
    [service] = config.services.values()
    options: dict[str, Any] = {}
    for key, value in service.model_dump(exclude_none=True, by_alias=True).items():
        if key in _HARMLESS_COMPOSE_KEYS or key.startswith("x-"):
            continue
        if key == "build":
            raise _cannot_build("the Compose file's `build`")
        if "$" in str(value):
            remedy = "give each sample its own ShutfastConfig"
            raise InvalidRequestError(f"the Compose file's `{key}` has a variable in it", remedy)
        if key in _OPTION_OF_COMPOSE_KEY:
            options[_OPTION_OF_COMPOSE_KEY[key]] = value
        elif key == "environment":
            options["env"] = _variables(value)
        elif not (key == "command" and _is_idle(value)):
            remedy = "remove it, or start what it starts in the sample's `setup`"
            raise InvalidRequestError(f"shutfast cannot apply the Compose file's `{key}`", remedy)
    if "image" not in options:
        raise InvalidRequestError("the Compose file's service has no `image`", "name one")
    return options


def _is_idle(command: str | list[str]) -> bool:
    return (shlex.split(command) if isinstance(command, str) else command) in _IDLE_COMMANDS


def _variables(environment: list[str] | dict[str, str | None]) -> dict[str, str]:
    if isinstance(environment, list):
        parts = (entry.partition("=") for entry in environment)
        environment = {name: value if sign else None for name, sign, value in parts}
    variables = {}
    for name, value in environment.items():
        if value is None:
            raise InvalidRequestError(f"the Compose file takes `{name}` from the host", "give it a value")
        variables[name] = value
    return variables


def _cannot_build(what: str) -> InvalidRequestError:
    remedy = "build it elsewhere, and name the image: --sandbox shutfast:IMAGE"
    return InvalidRequestError(f"shutfast cannot build an image from {what}", remedy)
