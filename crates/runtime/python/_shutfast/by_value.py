"""Pickles a cell's function or class whole, with the variables that it uses, for another process.

A worker takes a variable only if it has none of that name. It so keeps what a pool's initializer has set, and
what its own tasks have changed, as a fork would.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import pickle
import sys
import tempfile
import types
from multiprocessing import context, reduction
from typing import Any

from . import session
from .definitions import DefinitionPickler, is_definition, is_importable, received, reduce_part

# A larger variable goes through a file, so that it is pickled once and not for each task.
MAX_INLINE_BYTES = 64 << 10
# For each large variable: its value, the definitions that its pickle refers to, and the pickle's file.
large_data: dict[str, tuple[object, list[object], str]] = {}
data_files: set[str] = set()


def dump(definition: object) -> bytes:
    """A series of pickles that share a memo: the definition, each variable, and `None`."""
    file = io.BytesIO()
    pickler = DefinitionPickler(file)
    pickler.dump(definition)
    # Pickling a function adds the variables that it uses to this list.
    for name in pickler.wanted:
        value = session.variables[name]
        if is_definition(value) or isinstance(value, types.ModuleType):
            pickler.dump((name, value, None))
        else:
            pickler.dump((name, *dump_data(name, value)))
    pickler.dump(None)
    return file.getvalue()


def load(data: bytes, name: str, is_class: bool) -> object:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    try:
        definition = unpickler.load()
        variables = list(iter(unpickler.load, None))
    except Exception as error:
        # A pool would wait for ever for a worker that died while it read a task.
        stand_in = Unavailable(f"`{name}`", error)
        return type(name, (UnavailableInstance,), vars(stand_in)) if is_class else stand_in
    # Definitions come first, since unpickling data can call them.
    for key, value, pickled in sorted(variables, key=lambda variable: variable[2] is not None):
        if key not in session.variables:
            received.add(key)
            session.variables[key] = value if pickled is None else load_data(key, value, pickled)
    return definition


class Unavailable:
    """Stands for what could not be sent, and says so if it is ever used."""

    def __init__(self, what: str, cause: object) -> None:
        self.message = f"{what} could not be sent to a worker process: {cause}"

    def __reduce__(self) -> Any:
        return object.__new__, (Unavailable,), vars(self)

    def __setstate__(self, state: dict[str, str]) -> None:
        vars(self).update(state)

    def fail(self, *_arguments: object, **_options: object) -> Any:
        raise pickle.PicklingError(
            f"{self.message}. Make it in the worker, or pass it to the pool's initializer"
        )

    __getattr__ = __call__ = __getitem__ = __setitem__ = __iter__ = __len__ = __bool__ = __str__ = fail
    __enter__ = __exit__ = fail


class UnavailableInstance(Unavailable):
    """Takes whatever `pickle` would give an instance of the missing class."""

    def __new__(cls, *_arguments: object, **_options: object) -> Any:
        return object.__new__(cls)

    def ignore(self, *_arguments: object, **_options: object) -> Any:
        pass

    __init__ = __setstate__ = __setitem__ = append = extend = ignore


class DataPickler(reduction.ForkingPickler):
    """Leaves the cell's definitions out, and lists them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.definitions: dict[int, object] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType) or (is_definition(value) and not is_importable(value)):
            self.definitions[id(value)] = value
            return listed_definition, (len(self.definitions) - 1,)
        return reduce_part(value)


def listed_definition(_index: int) -> None:
    """`DataUnpickler` replaces this."""


class DataUnpickler(pickle.Unpickler):
    definitions: list[object]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, listed_definition.__name__):
            return self.definitions.__getitem__
        return super().find_class(module, name)


def dump_data(name: str, value: object) -> tuple[object, bytes | str | None]:
    """Returns the definitions that the value needs, and its pickle or the path of that."""
    if name in large_data and large_data[name][0] is value:
        return large_data[name][1:]
    file = io.BytesIO()
    pickler = DataPickler(file)
    try:
        pickler.dump(value)
    except Exception as error:
        # The worker may never use it, or may be given its own.
        return Unavailable(f"the variable `{name}`", error), None
    definitions = list(pickler.definitions.values())
    # A lock or a queue can be pickled only for the one process that is being started.
    if file.tell() <= MAX_INLINE_BYTES or context.get_spawning_popen() is not None:
        return definitions, file.getvalue()
    digest = hashlib.sha256(file.getbuffer()).hexdigest()
    path = os.path.join(tempfile.gettempdir(), f"shutfast-{os.getpid()}-{digest}.pickle")
    if path not in data_files:
        data_files.add(path)
        with open(path, "wb") as saved:
            saved.write(file.getbuffer())
    large_data[name] = (value, definitions, path)
    return definitions, path


def load_data(name: str, definitions: list[object], pickled: bytes | str) -> object:
    try:
        with io.BytesIO(pickled) if isinstance(pickled, bytes) else open(pickled, "rb") as file:
            unpickler = DataUnpickler(file)
            unpickler.definitions = definitions
            value = unpickler.load()
    except Exception as error:
        return Unavailable(f"the variable `{name}`", error)
    if isinstance(pickled, str):
        large_data[name] = (value, definitions, pickled)
    return value


def forget_data(and_files: bool) -> None:
    """A new worker must get the variables as they are now."""
    large_data.clear()
    while and_files and data_files:
        with contextlib.suppress(OSError):
            os.remove(data_files.pop())


def forget_unused_data(_succeeded: bool) -> None:
    forget_data(and_files=not sys.modules["multiprocessing"].active_children())


session.after_cell.append(forget_unused_data)
os.register_at_fork(after_in_child=data_files.clear)
