"""Takes one object apart: into a plain head, and named children that are taken apart in their turn."""

import copyreg
import enum
import gc
import importlib
import importlib.util
import io
import logging
import os
import random
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ...introspect import objects
from ...introspect.bytecode import code_names, read_code
from ...introspect.libraries import is_library, release
from ...introspect.marks import Marked
from ...introspect.values import is_unread
from ...runtime.log import ignoring_errors, log_ignored
from ...tracing.sites import TransformProxy

Children = list[tuple[str, Any]]

#: Their state is not data: cached code that draws from a generator is not cached.
_STATELESS = (logging.Logger, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
#: The walker unwraps these too, but to hash them in that way would rebuild caches.
_HASHED_AS_OBJECTS = (BuiltinFunctionType, weakref.ref, *weakref.ProxyTypes)
#: The module and name under which fingerprints hold our own classes. A change here rebuilds users' caches.
_STORED_NAMES = {
    "Arguments": ("cachedata.split.steps", "Arguments"),
    "TransformedDataset": ("cachedata.split.extended", "Extended"),
    "MethodCalls": ("cachedata.loading", "Loads"),
    "_Bound": ("cachedata.split.copies", "_Bound"),
    "ByInput": ("cachedata.split.presets", "_ByInput"),
}
_METHODS = (FunctionType, Marked, staticmethod, classmethod)
_CONSTRUCTORS = ("__init__", "__post_init__")


class Parts(NamedTuple):
    head: Any
    children: Children = []  # noqa: RUF012 (never changed)
    #: A file that the object reads from.
    file: Any = None
    #: Whether it has state that Python cannot see.
    opaque: bool = False


@dataclass(frozen=True)
class Behaviour:
    """The class of an existing object. Its constructor is left out, since the state shows what that did.

    Otherwise a dataset that makes its transform in `__init__` could not change a live step.
    """

    cls: type


def describe(value: Any) -> Parts:
    cls = type(value)
    if cls is TransformProxy:
        return Parts(["transform", value._cachedata[1]])
    if cls is Behaviour:
        return _class(value.cls, whole=False)
    if issubclass(cls, type):
        return _class(value, whole=True)
    if cls is FunctionType:
        return _function(value)
    if issubclass(cls, ModuleType):
        return _module(value)
    if (children := _wrapped(value)) is not None:
        return Parts(cls.__name__, children)
    if issubclass(cls, _STATELESS):
        return Parts(cls.__name__)
    if issubclass(cls, enum.Enum):
        return Parts(value.name, [(".__class__", cls), (".value", value.value)])
    if issubclass(cls, Image.Image):
        if is_unread(value) and getattr(value, "filename", None):
            return Parts(["image", value.filename, value.size], file=value.filename)
        return Parts(["image", value.mode, value.size, value.tobytes(), value.getpalette(), repr(value.info)])
    if issubclass(cls, io.IOBase) and not issubclass(cls, io.BytesIO | io.StringIO):
        name, mode = getattr(value, "name", None), str(getattr(value, "mode", "r"))
        read = isinstance(name, str) and not set(mode) & set("wax")
        return Parts(["file", name if read else None], file=name if read else None)
    return _instance(value)


def constructors(cls: type) -> Children:
    bases = [base for base in cls.__mro__ if _is_users(base)]
    return [(f".{b.__name__}.{n}", vars(b)[n]) for b in bases for n in _CONSTRUCTORS if n in vars(b)]


def _wrapped(value: Any) -> Children | None:
    cls = type(value)
    if cls is weakref.ref:
        return [("()", value())]
    if not issubclass(cls, _HASHED_AS_OBJECTS) and (wrapped := objects.children(value, "wrapped")):
        found = [(f".{child.name}", child.value) for child in wrapped]
        return [*found, (".memo", _memo(value))] if cls.__name__ == "_lru_cache_wrapper" else found
    if cls.__module__.startswith("numba.") and hasattr(value, "py_func"):  # Its state has a random id.
        return [(".py_func", value.py_func)]
    if cls in _VIEWS:
        return [(".items", dict(value) if cls is MappingProxyType else list(value))]
    if hasattr(cls, "_cachedata_identity"):
        return [(".source", value._cachedata_identity())]
    return None


def _memo(wrapper: Any) -> list[Any]:
    """Return what a function of the user's has remembered. It will not open those files again."""
    if not wrapper.cache_info().currsize or is_library(wrapper.__module__):
        return []
    own = wrapper.__wrapped__, vars(wrapper)
    held = (obj for obj in gc.get_referents(wrapper) if not any(obj is part for part in own))
    return [obj for obj in held if not isinstance(obj, type) and type(obj) is not object]


def _is_users(cls: type) -> bool:
    methods = (method for method in vars(cls).values() if type(method) is FunctionType)
    return not is_library(cls.__module__) or any(not is_library(_module_of(method)) for method in methods)


def _module_of(function: FunctionType) -> str:
    """Return the name of a function's module. Its `__module__` may be a copy, made by a decorator."""
    return function.__globals__.get("__name__", "__main__")


def _class(cls: type, whole: bool) -> Parts:
    if cls.__module__.startswith("cachedata.") and cls.__name__ in _STORED_NAMES:
        module, name = _STORED_NAMES[cls.__name__]
        return Parts([name, release(module)])
    if not _is_users(cls):
        return Parts([cls.__qualname__, release(cls.__module__)])
    children: Children = [(f" < {b.__name__}", b if whole else Behaviour(b)) for b in cls.__bases__]
    for name, value in sorted(vars(cls).items()):
        special = name.startswith("__") and name.endswith("__")
        method = type(value) in _METHODS or hasattr(value, "__wrapped__")
        wanted = method and (whole or name not in _CONSTRUCTORS) and "annotate" not in name
        if wanted if special else name != "_abc_impl":
            children.append((f".{name}", value))
    return Parts(cls.__name__, children)


def _function(function: FunctionType) -> Parts:
    children: Children = [
        (f" > {cell.name}", Behaviour(cell.value) if cell.name == "__class__" else cell.value)
        for cell in objects.children(function, "cell")
    ]
    if is_library(_module_of(function)):
        return Parts([function.__code__.co_qualname, release(_module_of(function))], children)
    code = read_code(function.__code__)
    extras = objects.children(function, "default", "attribute")
    children += [(f".{extra.name}", extra.value) for extra in extras if extra.value is not None]
    used = dict(filter(None, (_follow(function.__globals__, chain) for chain in code.chains)))
    names, package = code_names(function.__code__), function.__globals__.get("__package__")
    for name, taken in sorted(code.imports):
        used.update(_imported(name, taken, names, package))
    return Parts(code.outline, children + [(f" > {name}", used[name]) for name in sorted(used)])


def _follow(namespace: dict[str, Any], chain: tuple[str, ...]) -> tuple[str, Any] | None:
    """Follow `a.b.c` as far as plain look-ups go, so that `config.size` does not depend on `config.rate`."""
    if chain[0] not in namespace or chain[0] in ("__name__", "__file__"):
        return None
    value, length = namespace[chain[0]], 1
    for name in chain[1:]:
        cls = type(value)
        if issubclass(cls, ModuleType):
            plain = not is_library(value.__name__)
        elif cls is type:  # A class of settings. Its methods may read any of it.
            plain = _is_users(value) and not hasattr(type(vars(value).get(name)), "__get__")
        else:
            plain = not issubclass(cls, type) and not hasattr(cls, name)
        if not plain or name not in objects.attributes(value):
            break
        value, length = objects.attributes(value)[name], length + 1
    return ".".join(chain[:length]), value


def _imported(name: str, taken: tuple[str, ...], used: Iterable[str], package: str | None) -> Iterator[Any]:
    """Yield what an `import` inside a function leads to. The user's modules are imported now, to be read."""
    try:
        name = importlib.util.resolve_name(name, package)
        if is_library(name.partition(".")[0]):
            yield name, release(name, imported=False)
            return
        modules = [__import__(name, fromlist=taken)]
    except Exception:  # The function will meet that itself, if it ever comes to this line.
        log_ignored(f"importing {name} for a fingerprint")
        return
    for module in modules:
        for key in sorted(set(used) & set(vars(module)) - {"__name__", "__file__"}):
            value = vars(module)[key]
            if not isinstance(value, ModuleType) or is_library(value.__name__):
                yield f"{module.__name__}.{key}", value
            elif value not in modules:
                modules.append(value)


def _module(module: ModuleType) -> Parts:
    if is_library(module.__name__):
        return Parts(release(module.__name__))
    return Parts("module", [(f".{n}", v) for n, v in sorted(vars(module).items()) if not n.startswith("__")])


def _instance(value: Any) -> Parts:
    cls = type(value)
    children: Children = [(".__class__", Behaviour(cls))]
    if cls is BuiltinFunctionType and (value.__self__ is None or isinstance(value.__self__, ModuleType)):
        return Parts([value.__qualname__, release(value.__module__ or "builtins")])
    if _is_users(cls):  # Its pickling methods may drop state that matters, or change it.
        for base in (dict, list, tuple, deque, set, frozenset, str, bytes, int, float):
            if issubclass(cls, base):
                children.append((".items", base(value) if base is not str else str.__str__(value)))
        return Parts("object", children + _named(objects.attributes(value)))
    connection = (_quietly(value, "connection") or value) if cls.__module__ == "sqlite3" else None
    if _quietly(connection, "in_transaction"):  # No file shows those edits.
        children.append((".uncommitted", _quietly(connection, "total_changes")))
    if (reduced := _reduced(value)) is not None:
        return Parts("object", children + reduced)
    # A handle of a C library, such as an HDF5 file.
    names = (_quietly(holder, "filename") for holder in (value, _quietly(value, "file")))
    file = next((name for name in names if isinstance(name, str) and os.path.isfile(name)), None)
    if file:
        return Parts(["handle", file, str(_quietly(value, "name"))], children, file)
    return Parts("opaque", children + _named(objects.attributes(value)), opaque=True)


def _reduced(value: Any) -> Children | None:
    """Return a library object's state as its library would pickle it, or None if that fails."""
    with ignoring_errors("pickling an object for a fingerprint"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [(".name", reduced)]
        pieces: list[Any] = [*reduced, None, None, None]
        _, arguments, state, items, pairs = pieces[:5]
        named = type(state) is dict and all(type(key) is str for key in state)
        return [
            (".arguments", tuple(argument for argument in arguments if argument is not type(value))),
            *(_named(state) if named else [(".state", state)]),
            (".items", list(items) if items else dict(pairs or ())),
        ]
    return None


def _named(attributes: dict[str, Any]) -> Children:
    return [(f".{name}", attributes[name]) for name in sorted(attributes, key=str)]


def _quietly(value: Any, name: str) -> Any:
    with ignoring_errors(f"reading `{name}` for a fingerprint"):
        return getattr(value, name, None)
    return None
