"""Describes the classes in samples, and finds them again without importing anything.

A class that the process does not have gets a substitute with the same name and fields.
"""

import collections
import dataclasses
import enum
import json
import sys
import zlib
from collections import OrderedDict
from collections.abc import Iterable
from functools import cache
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from .manifest import conforms

_TV_TENSORS = ("Image", "Mask", "Video", "BoundingBoxes", "BoundingBoxFormat", "KeyPoints")
#: Names that need no description.
KNOWN: dict[str, type] = {
    **{cls.__name__: cls for cls in (int, complex, str, tuple, list, dict, OrderedDict, SimpleNamespace)},
    **{cls.__name__: cls for cls in (PurePosixPath, PureWindowsPath)},
    "PosixPath": type(Path()),  # Each system can make only its own kind.
    "numpy.str_": np.str_,
    "torch.Size": torch.Size,
    **{f"tv_tensors.{name}": getattr(tv_tensors, name) for name in _TV_TENSORS if hasattr(tv_tensors, name)},
}
_KNOWN_NAMES = {cls: name for name, cls in KNOWN.items()}
_ENUMS: dict[str, Any] = {
    "intflag": enum.IntFlag,
    "flag": enum.Flag,
    "intenum": enum.IntEnum,
    "strenum": enum.StrEnum,
    "enum": enum.Enum,
}
_SUBSTITUTE = "stand_in_"


def kind_of(cls: type) -> str | None:
    if issubclass(cls, enum.Enum):
        base = "int" if issubclass(cls, int) else "str" if issubclass(cls, str) else ""
        return base + ("flag" if issubclass(cls, enum.Flag) else "enum")
    if issubclass(cls, tuple) and hasattr(cls, "_make"):
        return "namedtuple"
    if issubclass(cls, tv_tensors.TVTensor):
        return "tv_tensor"
    if issubclass(cls, PurePath):
        return "path"
    return "dataclass" if dataclasses.is_dataclass(cls) else None


def name_class(cls: type, descriptions: dict[str, Any]) -> str:
    """Return the class's name in a table of schemas, and add its description if it needs one."""
    if cls in _KNOWN_NAMES:
        return _KNOWN_NAMES[cls]
    description = {"module": _module_of(cls), "name": cls.__qualname__, **_shape(cls)}
    name = f"{cls.__name__}#{zlib.crc32(json.dumps(description).encode()):08x}"
    descriptions[name] = description
    return name


def find_class(description: Any, offered: Iterable[type]) -> type:
    """Return an `offered` or imported class, or else a substitute. Raises ValueError or TypeError."""
    if not conforms(description, {"module": str, "name": str, "kind": str, "fields": [str], "values": list}):
        raise ValueError("a class's description is malformed")
    module, name = description["module"], description["name"]
    shape = {key: description[key] for key in ("kind", "fields", "values")}
    # The class may have moved from a notebook to a module, so its module only breaks ties.
    named = [cls for cls in offered if cls.__qualname__ == name]
    named.sort(key=lambda cls: _module_of(cls) != module)
    for cls in (*named, _imported(module, name), _imported("__main__", name)):
        if issubclass(type(cls), type) and _shape(cls) == shape:
            return cls
    return _substitute(json.dumps([name.rpartition(".")[2], *shape.values()]))


def is_substitute(cls: type) -> bool:
    return cls.__module__ == __name__


def _module_of(cls: type) -> str:
    """Return the class's module. For a script, that is the name it has when imported."""
    script = vars(sys.modules["__main__"]) if cls.__module__ == "__main__" else {}
    if script.get("__spec__"):
        return script["__spec__"].name
    return PurePath(script["__file__"]).stem if script.get("__file__") else cls.__module__


def _shape(cls: Any) -> dict[str, Any]:
    kind, names, values = kind_of(cls), [], []
    if kind == "namedtuple":
        names = list(cls._fields)
    elif kind == "dataclass":
        names = [field.name for field in dataclasses.fields(cls)]
    elif kind in _ENUMS:
        names = list(cls.__members__)
        values = [m.value if type(m.value) in (int, float, str) else m.name for m in cls.__members__.values()]
    return {"kind": kind, "fields": names, "values": values}


def _imported(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        # Not getattr: a module's own __getattr__ may import.
        try:
            found = object.__getattribute__(found, "__dict__").get(part)
        except AttributeError:
            return None
    return found


@cache
def _substitute(description: str) -> type:
    name, kind, names, values = json.loads(description)
    cls: Any
    if kind == "namedtuple":
        cls = collections.namedtuple(name, names, rename=True)  # type: ignore[misc, no-redef]
    elif kind == "dataclass":
        if any(field.startswith("__") for field in names):
            raise ValueError("a dataclass has a special name for a field")
        cls = dataclasses.make_dataclass(name, names, repr=False, namespace={"__repr__": _as_text})
    elif kind in _ENUMS:
        if any(member.startswith("__") for member in names):
            raise ValueError("an enum has a special name for a member")
        cls = _ENUMS[kind](name, list(zip(names, values, strict=True)))
    else:
        cls = type(name, ({"tv_tensor": tv_tensors.TVTensor, "path": type(Path())}[kind],), {})
    # Pickle sends a class by name, so the name says how to make it in a worker.
    cls.__module__, cls.__qualname__ = __name__, _SUBSTITUTE + description.encode().hex()
    return cls


def _as_text(self: Any) -> str:
    return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in vars(self).items())})"


def __getattr__(name: str) -> type:
    if not name.startswith(_SUBSTITUTE):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _substitute(bytes.fromhex(name.removeprefix(_SUBSTITUTE)).decode())
