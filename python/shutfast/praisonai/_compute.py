"""PraisonAI's `ComputeProviderProtocol`."""

from __future__ import annotations

import posixpath
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from praisonaiagents.managed.protocols import ComputeConfig, InstanceInfo, InstanceStatus

from shutfast._errors import DeniedError, InvalidRequestError, NotFoundError, TooLargeError
from shutfast._options import Options, checked, listed, refuse_sources
from shutfast._results import explained, require_features
from shutfast._sandbox import Sandbox
from shutfast._server import fitted
from shutfast._threads import in_thread
from shutfast.praisonai._policy import MEBIBYTE, cannot_hold, check_image, with_mounts
from shutfast.praisonai._sandbox import FILE_FAULTS, can_run, logger

if TYPE_CHECKING:
    from typing_extensions import Unpack

_DEFAULT_SECONDS = 300
# As a shell reports a command that it may not run.
_NOT_RUN = 126
# Replacing a shorter value, such as `1`, would only garble a message.
_MIN_SECRET_LENGTH = 6


@dataclass(frozen=True)
class _Instance:
    sandbox: Sandbox
    folder: str
    created_at: float

    def execute(self, command: str, timeout: int | None) -> dict[str, Any]:
        server = self.sandbox._server
        given = timeout is None and "timeout" in server.options
        seconds = None if given else server.timeout_within(timeout or _DEFAULT_SECONDS)
        try:
            result = self.sandbox.run(command, language="bash", cwd=self.folder, timeout=seconds)
        except (DeniedError, InvalidRequestError, TooLargeError) as error:
            return {"stdout": "", "stderr": f"shutfast: {error}\n", "exit_code": _NOT_RUN}
        stderr = explained(result.stderr, result)
        return {"stdout": result.stdout, "stderr": stderr, "exit_code": result.exit_code}


class ShutfastCompute:
    """Each instance is a sandbox. `options` win over the `ComputeConfig`."""

    display_name = "a shutfast sandbox"

    def __init__(self, **options: Unpack[Options]) -> None:
        self._own = checked(options)
        refuse_sources(self._own)
        self._instances: dict[str, _Instance] = {}

    @property
    def provider_name(self) -> str:
        return "shutfast"

    @property
    def is_available(self) -> bool:
        return can_run(self._own)

    async def provision(self, config: ComputeConfig) -> InstanceInfo:
        instance = await in_thread(lambda: self._provision(config))
        self._instances[instance.sandbox.id] = instance
        return await self.get_status(instance.sandbox.id)

    async def shutdown(self, instance_id: str) -> None:
        if instance := self._instances.pop(instance_id, None):
            await in_thread(instance.sandbox.close)

    async def get_status(self, instance_id: str) -> InstanceInfo:
        info = InstanceInfo(instance_id=instance_id, status=InstanceStatus.STOPPED, provider="shutfast")
        if instance := self._instances.get(instance_id):
            info.status, info.created_at = InstanceStatus.RUNNING, instance.created_at
            info.metadata["enforcement"] = instance.sandbox.enforcement
        return info

    async def list_instances(self) -> list[InstanceInfo]:
        return [await self.get_status(instance_id) for instance_id in list(self._instances)]

    async def execute(self, instance_id: str, command: str, timeout: int | None = None) -> dict[str, Any]:
        return await in_thread(lambda: self._find(instance_id).execute(command, timeout))

    async def upload_file(self, instance_id: str, local_path: str, remote_path: str) -> bool:
        instance = self._find(instance_id)
        path = posixpath.join(instance.folder, remote_path)
        return await _succeeds(lambda: instance.sandbox.upload(local_path, path))

    async def download_file(self, instance_id: str, remote_path: str, local_path: str) -> bool:
        instance = self._find(instance_id)
        path = posixpath.join(instance.folder, remote_path)
        return await _succeeds(lambda: instance.sandbox.download(path, local_path))

    def _find(self, instance_id: str) -> _Instance:
        if instance_id not in self._instances:
            raise NotFoundError(f"there is no instance {instance_id}", "provision one first")
        return self._instances[instance_id]

    def _provision(self, config: ComputeConfig) -> _Instance:
        check_image(config.image, ComputeConfig().image)
        if config.gpu:
            raise cannot_hold("gpu", "a sandbox has no devices: leave it unset")
        if any(config.packages.values()):
            raise cannot_hold("packages", "install them in your environment, which the sandbox sees")
        options = with_mounts(self._own, listed("mount_paths", config.mount_paths), writable=True)
        options["env"] = {**config.env, **self._own.get("env", {})}
        limits = {"memory": config.memory_mb * MEBIBYTE, "cpus": config.cpu}
        options = fitted(options, **{name: each for name, each in limits.items() if name not in self._own})
        instance = _Instance(
            Sandbox(**options), posixpath.join("/workspace", config.working_dir), time.time()
        )
        try:
            _set_up(instance, config)
        except BaseException:
            instance.sandbox.close()
            raise
        return instance


def _set_up(instance: _Instance, config: ComputeConfig) -> None:
    require_features(instance.sandbox.enforcement, "PraisonAI", "private_root")
    # "unrestricted" is the default, so it is no request to open the network.
    is_shut = instance.sandbox.enforcement["guarantees"]["network"]["enforced"]
    if config.networking.get("type", "unrestricted") != "unrestricted" and not is_shut:
        raise cannot_hold("networking", "do not waive `network`")
    instance.sandbox._file_call("PUT", "folders", instance.folder)
    for command in listed("setup", config.setup):
        ended = instance.execute(command, None)
        if ended["exit_code"] != 0:
            message = f"the set-up command `{command}` gave {ended['exit_code']}: {ended['stderr'].strip()}"
            raise InvalidRequestError(
                _redacted(message, instance.sandbox._options["env"]), "correct or remove it"
            )


def _redacted(text: str, env: dict[str, str]) -> str:
    """A set-up command often carries a password, in a URL or a variable, and its error may repeat it."""
    for name, value in env.items():
        if len(value) >= _MIN_SECRET_LENGTH:
            text = text.replace(value, f"${name}")
    return re.sub(r"://\S+@", "://***@", text)


async def _succeeds(copy: Callable[[], None]) -> bool:
    try:
        await in_thread(copy)
    except (*FILE_FAULTS, OSError) as error:
        logger.warning("%s", error)
        return False
    return True
