"""PraisonAI's `ComputeProviderProtocol`."""

from __future__ import annotations

import posixpath
import re
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from praisonaiagents.managed.protocols import ComputeConfig, InstanceInfo, InstanceStatus

from shutfast._errors import DeniedError, InvalidRequestError, NotFoundError, TooLargeError
from shutfast._lifecycle import Lifecycle, RunningSandbox
from shutfast._modes import ASYNC
from shutfast._operations import Operations
from shutfast._options import Options, check_list, check_options, refuse_sources
from shutfast._results import require_features, with_notes
from shutfast._server import clamp_limits, profile_limits
from shutfast.praisonai._policy import MEBIBYTE, cannot_enforce, check_image, installed_options, with_mounts
from shutfast.praisonai._sandbox import FILE_ERRORS, can_run, logger

if TYPE_CHECKING:
    from typing_extensions import Unpack

_DEFAULT_TIMEOUT = 300
# A shell gives this exit code for a command that it may not run.
_NOT_RUN = 126
# Replacing a shorter value, such as `1`, would only garble a message.
_MIN_SECRET_LENGTH = 6


@dataclass(frozen=True)
class _Instance:
    sandbox: Operations
    running: RunningSandbox
    folder: str
    created_at: float

    async def execute(self, command: str, timeout: int | None) -> dict[str, Any]:
        server = self.running.server
        seconds = None
        if timeout is not None or "timeout" not in server.options:
            seconds = await server.clamp_timeout(ASYNC, timeout or _DEFAULT_TIMEOUT)
        try:
            result = await self.sandbox.run(command, language="bash", cwd=self.folder, timeout=seconds)
        except (DeniedError, InvalidRequestError, TooLargeError) as error:
            return {"stdout": "", "stderr": f"shutfast: {error}\n", "exit_code": _NOT_RUN}
        stderr = with_notes(result.stderr, result)
        return {"stdout": result.stdout, "stderr": stderr, "exit_code": result.exit_code}


class ShutfastCompute:
    """Each instance is a sandbox. `options` win over the `ComputeConfig`."""

    display_name = "a shutfast sandbox"

    def __init__(self, **options: Unpack[Options]) -> None:
        self._own = installed_options | check_options(options)
        refuse_sources(self._own)
        self._instances: dict[str, _Instance] = {}

    @property
    def provider_name(self) -> str:
        return "shutfast"

    @property
    def is_available(self) -> bool:
        return can_run(self._own)

    async def provision(self, config: ComputeConfig) -> InstanceInfo:
        options = await ASYNC.uninterrupted(lambda: self._options_for(config))
        sandbox = Operations(Lifecycle(options), ASYNC)
        folder = posixpath.join("/workspace", config.working_dir)
        try:
            running = await sandbox.start()
            instance = _Instance(sandbox, running, folder, time.time())
            await _set_up(instance, config)
        except BaseException:
            await sandbox.close()
            raise
        self._instances[running.id] = instance
        return await self.get_status(running.id)

    async def shutdown(self, instance_id: str) -> None:
        if instance := self._instances.pop(instance_id, None):
            await instance.sandbox.close()

    async def get_status(self, instance_id: str) -> InstanceInfo:
        info = InstanceInfo(instance_id=instance_id, status=InstanceStatus.STOPPED, provider="shutfast")
        if instance := self._instances.get(instance_id):
            info.status = InstanceStatus.RUNNING
            info.created_at = instance.created_at
            info.metadata["enforcement"] = instance.running.enforcement
        return info

    async def list_instances(self) -> list[InstanceInfo]:
        return [await self.get_status(instance_id) for instance_id in list(self._instances)]

    async def execute(self, instance_id: str, command: str, timeout: int | None = None) -> dict[str, Any]:
        return await self._find(instance_id).execute(command, timeout)

    async def upload_file(self, instance_id: str, local_path: str, remote_path: str) -> bool:
        instance = self._find(instance_id)
        path = posixpath.join(instance.folder, remote_path)
        return await _succeeds(instance.sandbox.upload(local_path, path))

    async def download_file(self, instance_id: str, remote_path: str, local_path: str) -> bool:
        instance = self._find(instance_id)
        path = posixpath.join(instance.folder, remote_path)
        return await _succeeds(instance.sandbox.download(path, local_path))

    def _find(self, instance_id: str) -> _Instance:
        if instance_id not in self._instances:
            raise NotFoundError(f"there is no instance {instance_id}", "provision one first")
        return self._instances[instance_id]

    def _options_for(self, config: ComputeConfig) -> dict[str, Any]:
        """It blocks, because finding the profile's limits may start a private server."""
        check_image(config.image, ComputeConfig().image)
        if config.gpu:
            raise cannot_enforce("gpu", "a sandbox has no devices: leave it unset")
        if any(config.packages.values()):
            raise cannot_enforce("packages", "install them in your environment, which the sandbox sees")
        options = with_mounts(self._own, check_list("mount_paths", config.mount_paths), writable=True)
        options["env"] = {**config.env, **self._own.get("env", {})}
        limits = {"memory": config.memory_mb * MEBIBYTE, "cpus": config.cpu}
        wanted = {name: value for name, value in limits.items() if name not in self._own}
        return check_options(options | clamp_limits(wanted, profile_limits(options)))


async def _set_up(instance: _Instance, config: ComputeConfig) -> None:
    require_features(instance.running.enforcement, "PraisonAI", "private_tmp")
    # "unrestricted" is the default, so it is no request to open the network.
    is_network_enforced = instance.running.enforcement["guarantees"]["network"]["enforced"]
    if config.networking.get("type", "unrestricted") != "unrestricted" and not is_network_enforced:
        raise cannot_enforce("networking", "do not waive `network`")
    await instance.sandbox.request("PUT", "folders", instance.folder)
    for command in check_list("setup", config.setup):
        ended = await instance.execute(command, None)
        if ended["exit_code"] != 0:
            message = f"the set-up command `{command}` gave {ended['exit_code']}: {ended['stderr'].strip()}"
            raise InvalidRequestError(
                _redacted(message, instance.sandbox.lifecycle.options["env"]), "correct or remove it"
            )


def _redacted(text: str, env: dict[str, str]) -> str:
    """A set-up command often carries a password, in a URL or a variable, and its error may repeat it."""
    for name, value in env.items():
        if len(value) >= _MIN_SECRET_LENGTH:
            text = text.replace(value, f"${name}")
    return re.sub(r"://\S+@", "://***@", text)


async def _succeeds(copy: Awaitable[None]) -> bool:
    try:
        await copy
    except (*FILE_ERRORS, OSError) as error:
        logger.warning("%s", error)
        return False
    return True
