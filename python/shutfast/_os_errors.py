"""Turns the error of a file call into an `OSError`, for frameworks that expect one."""

from __future__ import annotations

import errno
import os
import posixpath

from shutfast._errors import DeniedError, InvalidRequestError, NotFoundError, ShutfastError, TooLargeError
from shutfast._operations import Operations


async def os_error(
    sandbox: Operations, error: ShutfastError, path: str, name: str, if_file: int = errno.EINVAL
) -> OSError:
    """`name` is the caller's name for `path`, and `if_file` the error's number if that is a file.

    Raises `NotFoundError` if it is the sandbox that is gone.
    """
    number = await _errno_of(sandbox, error, path, if_file)
    return OSError(number, f"{os.strerror(number)} ({error.message})", name)


async def is_folder(sandbox: Operations, path: str) -> bool:
    # With the dot, only a folder or a link to one is found.
    return await _exists(sandbox, path + "/.")


async def _errno_of(sandbox: Operations, error: ShutfastError, path: str, if_file: int) -> int:
    if isinstance(error, NotFoundError):
        # A sandbox that is gone gives the same code as a file that is.
        await sandbox.info()
        return errno.ENOENT
    if isinstance(error, DeniedError):
        return errno.EACCES
    if isinstance(error, TooLargeError):
        return errno.ENOSPC
    if await is_folder(sandbox, path):
        return errno.EISDIR
    if await _exists(sandbox, path):
        return if_file
    while (parent := posixpath.dirname(path)) != path:
        if await _exists(sandbox, parent):
            return errno.EINVAL if await is_folder(sandbox, parent) else errno.ENOTDIR
        path = parent
    return errno.EINVAL


async def _exists(sandbox: Operations, path: str) -> bool:
    try:
        await sandbox.request("GET", "files/stat", path)
    except (DeniedError, InvalidRequestError, NotFoundError):
        return False
    return True
