"""Rules for other libraries' transforms. Each file is named after its library, and has a dict `RULES`.

A file is imported when a step of its library is met. Its steps are batched, but unlike torchvision's they are
not exempt from the randomness detectors.
"""

import inspect
import pkgutil
import zlib
from collections.abc import Collection, Iterable
from functools import cache
from importlib import import_module
from types import CodeType
from typing import Any

from ..rule import NoRule, Rule

_LIBRARIES = frozenset(module.name for module in pkgutil.iter_modules(__path__))


def adapter_rule(cls: type) -> Rule | None:
    library = str(cls.__module__).partition(".")[0]
    if library not in _LIBRARIES:
        return None
    return import_module(f".{library}", __name__).RULES.get(f"{cls.__module__}.{cls.__qualname__}")


def require_tested(functions: Iterable[Any], checksums: Collection[int]) -> None:
    """Raises NoRule unless the functions' source is one that the rule was tested against.

    So a release that changes them runs as written, and so does a function that the user has patched.
    """
    if _checksum(tuple(getattr(function, "__code__", None) for function in functions)) not in checksums:
        raise NoRule("its code is not a version that the batched rule was tested against")


@cache
def _checksum(codes: tuple[CodeType, ...]) -> int | None:
    try:
        return zlib.crc32("".join(map(inspect.getsource, codes)).encode())
    except (OSError, TypeError):  # It has no source, or is no function.
        return None
