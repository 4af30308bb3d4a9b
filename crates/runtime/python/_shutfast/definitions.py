"""Pickles functions and classes as their code and attributes, where `pickle` would give only their names."""

from __future__ import annotations

import abc
import contextlib
import dis
import enum
import functools
import importlib
import io
import marshal
import pickle
import sys
import threading
import types
import typing
from collections.abc import Iterator
from multiprocessing import reduction
from typing import Any

from . import session

CACHED_FUNCTION = type(functools.lru_cache()(len))
# Python or the class's metaclass makes these anew.
MADE_WITH_CLASS = frozenset(
    [
        "__dict__",
        "__weakref__",
        "__slots__",
        "__abstractmethods__",
        "_abc_impl",
        "__annotate__",
        "__annotate_func__",
        "__classdictcell__",
    ]
)

# Classes by their identity in the process that defined them, so that a class is built only once in each.
classes: dict[tuple[str, int], type] = {}
identities: dict[type, tuple[str, int]] = {}
unfilled_classes: set[type] = set()
# The names that this process was sent, and that others may so lack.
received: set[str] = set()


def is_definition(value: object) -> bool:
    return isinstance(value, (type, types.FunctionType, CACHED_FUNCTION))


def is_importable(value: Any) -> bool:
    module = value.__module__
    if module == "__main__":
        return False
    if isinstance(value, type):
        return True
    found = sys.modules.get(module)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


class DefinitionPickler(reduction.ForkingPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.wanted: list[str] = []

    def reducer_override(self, value: Any) -> Any:
        if not is_definition(value) or is_importable(value):
            return reduce_part(value)
        if isinstance(value, type):
            return reduce_class(value)
        if getattr(value, "__globals__", None) is vars(functools) and hasattr(value, "registry"):
            return make_dispatcher, (dict(value.registry),)
        if isinstance(value, types.FunctionType):
            return self.reduce_function(value)
        settings = getattr(value, "cache_parameters", dict)() or {"maxsize": value.cache_info().maxsize}
        return make_cached_function, (value.__wrapped__, settings)

    def reduce_function(self, function: types.FunctionType) -> Any:
        code = function.__code__
        used = {name: function.__globals__[name] for name in globals_of(code) if name in function.__globals__}
        submodules = list(submodules_of(used, code))
        module = function.__globals__.get("__name__", "")
        if function.__globals__ is session.variables:
            self.wanted.extend(name for name in used if name not in self.wanted)
            used = {}
        elif (
            module != "__main__"
            and getattr(sys.modules.get(module), "__dict__", None) is function.__globals__
        ):
            used = {}
        else:
            module = None
        cells = {}
        for index, cell in enumerate(function.__closure__ or ()):
            # The variable may not have been set yet.
            with contextlib.suppress(ValueError):
                cells[index] = cell.cell_contents
        names = [
            "__name__",
            "__qualname__",
            "__module__",
            "__doc__",
            "__defaults__",
            "__kwdefaults__",
            "__dict__",
        ]
        attributes = {name: getattr(function, name) for name in names}
        state = (attributes, cells, used)
        return make_function, (code, module, submodules), state, None, None, fill_function


@functools.lru_cache(maxsize=1024)
def globals_of(code: types.CodeType) -> frozenset[str]:
    steps = dis.get_instructions(code)
    names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return frozenset(names).union(*map(globals_of, inner_code(code)))


def inner_code(code: types.CodeType) -> list[types.CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]


def names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*map(names_in, inner_code(code)))


def submodules_of(used: dict[str, object], code: types.CodeType) -> Iterator[str]:
    """After `import xml.dom`, the code names only `xml`, and importing that is not enough."""
    pending = [value.__name__ for value in used.values() if isinstance(value, types.ModuleType)]
    names = names_in(code)
    while pending:
        package = pending.pop()
        found = [f"{package}.{name}" for name in names if f"{package}.{name}" in sys.modules]
        pending.extend(found)
        yield from found


def make_function(code: types.CodeType, module: str | None, submodules: list[str]) -> types.FunctionType:
    for name in submodules:
        importlib.import_module(name)
    if module == "__main__":
        names = session.variables
    else:
        names = {} if module is None else vars(importlib.import_module(module))
    names.setdefault("__builtins__", sys.modules["builtins"])
    return types.FunctionType(code, names, closure=tuple(types.CellType() for _ in code.co_freevars))


def fill_function(function: Any, state: Any) -> None:
    attributes, cells, used = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, value in cells.items():
        function.__closure__[index].cell_contents = value
    function.__globals__.update(used)


def make_cached_function(function: Any, settings: dict[str, Any]) -> object:
    return functools.lru_cache(**settings)(function)


def make_dispatcher(registry: dict[type, Any]) -> object:
    dispatcher = functools.singledispatch(registry[object])
    for kind, function in registry.items():
        dispatcher.register(kind, function)
    return dispatcher


def reduce_class(kind: Any) -> Any:
    """The class is made empty and then filled, since its methods may refer to it."""
    if type(kind).__name__ == "_TypedDictMeta":
        return typing.TypedDict, (kind.__name__, dict.fromkeys(kind.__annotations__, object))
    identity = identities.setdefault(kind, (kind.__qualname__, id(kind)))
    classes[identity] = kind
    attributes = {
        name: value
        for name, value in vars(kind).items()
        if name not in MADE_WITH_CLASS and not isinstance(value, types.MemberDescriptorType)
    }
    header = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    header.update({name: vars(kind)[name] for name in ("__slots__", "__orig_bases__") if name in vars(kind)})
    members = {}
    if isinstance(kind, enum.EnumMeta):
        named: Any = kind.__members__
        for name, member in named.items():
            fields = {key: value for key, value in vars(member).items() if key != "__objclass__"}
            members[name] = (member._name_, fields)
        is_own = {name: not name.startswith("_") or name.startswith("__") for name in attributes}
        attributes = {
            name: value for name, value in attributes.items() if is_own[name] and name not in members
        }
        attributes.pop("__new__", None)
    arguments = (identity, type(kind), kind.__name__, kind.__bases__, header, members)
    return make_class, arguments, attributes, None, None, fill_class


def make_class(identity: Any, metaclass: Any, name: str, bases: Any, header: Any, members: Any) -> type:
    own = session.variables.get(name)
    # A fork has the class at the same address.
    if isinstance(own, type) and (own.__qualname__, id(own)) == identity:
        return own
    if identity in classes:
        return classes[identity]

    def fill_namespace(namespace: Any) -> None:
        for key, value in header.items():
            namespace[key] = value
        for key, (_, fields) in members.items():
            namespace[key] = fields["_value_"]

    kind: Any = types.new_class(name, bases, {"metaclass": metaclass}, fill_namespace)
    for key, (_, fields) in members.items():
        vars(kind[key]).update(fields)
    classes[identity] = kind
    identities[kind] = identity
    unfilled_classes.add(kind)
    if kind.__qualname__ == name and name not in session.variables:
        received.add(name)
        session.variables[name] = kind
    return classes[identity]


def fill_class(kind: type, attributes: dict[str, object]) -> None:
    if kind not in unfilled_classes:
        return
    unfilled_classes.remove(kind)
    for name, value in attributes.items():
        type.__setattr__(kind, name, value)
    if hasattr(abc, "update_abstractmethods"):
        abc.update_abstractmethods(kind)


def reduce_part(value: Any) -> Any:
    """The parts of functions and classes that `pickle` does not take."""
    kind = type(value)
    if isinstance(value, types.ModuleType):
        return importlib.import_module, (value.__name__,)
    if kind is types.CodeType:
        return marshal.loads, (marshal.dumps(value),)
    if kind in (classmethod, staticmethod):
        return kind, (value.__func__,)
    if kind is property:
        return property, (value.fget, value.fset, value.fdel, value.__doc__)
    if kind is functools.cached_property:
        return kind, (value.func,), {"attrname": value.attrname}
    if kind is types.MappingProxyType:
        return make_mapping_proxy, (dict(value),)
    if kind in LOCKS:
        return LOCKS[kind], ()
    if kind in (types.MethodType, types.BuiltinMethodType):
        return reduce_method(value)
    if kind is typing.TypeVar and getattr(typing, value.__name__, None) is not value:
        return kind, (value.__name__,)
    if kind.__module__ == "typing" and getattr(value, "__module__", None) == "__main__":
        # It is an alias or a new type, and only ever describes a value.
        return getattr, (typing, "Any")
    if kind.__name__ == "ForwardRef" and kind.__module__ in ("annotationlib", "typing"):
        return kind, (value.__forward_arg__,)
    if kind.__module__ == "dataclasses":
        # That module knows its markers by their identity.
        for name, marker in vars(sys.modules["dataclasses"]).items():
            if marker is value:
                return getattr, (sys.modules["dataclasses"], name)
    return NotImplemented


def reduce_method(method: Any) -> Any:
    # `random.random` is a method of a hidden generator, and copies of that would all give the same numbers.
    home = type(method.__self__).__module__
    name = getattr(method, "__name__", "")
    if home != "builtins" and getattr(sys.modules.get(home), name, None) is method:
        return getattr, (sys.modules[home], name)
    if isinstance(method, types.MethodType) and isinstance(method.__self__, type):
        # The class may not have been filled yet.
        return make_method, (method.__func__, method.__self__)
    return NotImplemented


def make_method(function: Any, owner: type) -> object:
    return types.MethodType(function, owner)


def make_lock() -> object:
    return threading.Lock()


def make_reentrant_lock() -> object:
    return threading.RLock()


# These belong to one process's threads, so a worker gets new ones.
LOCKS = {type(make()): make for make in (make_lock, make_reentrant_lock)}


def make_mapping_proxy(mapping: dict[object, object]) -> object:
    return types.MappingProxyType(mapping)
