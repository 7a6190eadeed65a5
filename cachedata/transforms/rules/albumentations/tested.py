"""Checks that albumentations' code is that which the rules were tested against: release 2.0.8."""

import builtins
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import repeat
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ...adapters import require_tested

_PACKAGES = "albumentations", "albucore"
_ENTRIES = "__call__", "apply", "apply_to_mask"
#: By class: the checksum of all the functions of those packages that its entries may reach.
CHECKSUMS = {
    "Affine": 0xB1511BE9,
    "Blur": 0xE659E61C,
    "CenterCrop": 0xEFEAAE73,
    "CoarseDropout": 0xC43F2097,
    "ColorJitter": 0xB9FF819E,
    "Compose": 0xC75F06FB,
    "D4": 0x4F01D34D,
    "GaussNoise": 0x39215E27,
    "GaussianBlur": 0x89D3EC47,
    "HorizontalFlip": 0xBBB16F32,
    "HueSaturationValue": 0xA5E43B97,
    "InvertImg": 0xD6FD95BB,
    "LongestMaxSize": 0x32C2D85F,
    "NoOp": 0x9B293FC9,
    "Normalize": 0x7DEDDDC2,
    "OneOf": 0xF31236A9,
    "PadIfNeeded": 0x4EDDB972,
    "RGBShift": 0xF391A3A0,
    "RandomBrightnessContrast": 0xFB56B58C,
    "RandomCrop": 0x65948466,
    "RandomGamma": 0xF8695032,
    "RandomResizedCrop": 0xB7134412,
    "RandomRotate90": 0x3469C7B1,
    "RandomScale": 0xFA159EE7,
    "RandomSizedCrop": 0xB07261E1,
    "Resize": 0xEBA57EB8,
    "Rotate": 0x3282CE5C,
    "Sequential": 0x9FEC9501,
    "ShiftScaleRotate": 0xB1511BE9,
    "SmallestMaxSize": 0x97B1F154,
    "Solarize": 0xE1069CB9,
    "ToFloat": 0x2645DAFA,
    "ToGray": 0xEB294F58,
    "ToTensorV2": 0x133C8213,
    "Transpose": 0x8ABD2014,
    "VerticalFlip": 0x7C9ABEE0,
}


def require_tested_class(cls: type, held: Sequence[Any]) -> None:
    """`held` are the functions that an object of the class keeps in an attribute, and calls."""
    require_tested(functions_of(cls, held), [CHECKSUMS[cls.__name__]])


def functions_of(cls: type, held: Sequence[Any]) -> list[Any]:
    return [*held, *map(getattr, *_reached(cls, tuple(held)), repeat(None))]


@cache
def _reached(cls: type, held: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Return the functions' owners and their names, so that one which is patched later is noticed too."""
    found: dict[tuple[str, str], tuple[Any, str]] = {}

    def visit(owner: Any, name: str) -> None:
        function = getattr(owner, name, None)
        place = f"{getattr(owner, '__module__', '')} {owner.__name__}", name
        if isinstance(function, FunctionType) and _is_theirs(function.__module__) and place not in found:
            found[place] = owner, name
            follow(function)

    def follow(function: Any) -> None:
        visit(function, "__wrapped__")
        names = {*_names(function.__code__)}
        owners = [cls, _module_of(function)]
        for value in map(function.__globals__.get, names):
            if isinstance(value, ModuleType | type) and _is_theirs(
                getattr(value, "__module__", value.__name__)
            ):
                owners.append(value)
        for owner in owners:
            for name in names:
                visit(owner, name)

    for name in _ENTRIES:
        visit(cls, name)
    for function in held:
        if isinstance(function, FunctionType):
            follow(function)
    return [*zip(*(found[place] for place in sorted(found)), strict=True)] or [(), ()]


def _module_of(function: FunctionType) -> Any:
    return sys.modules.get(function.__globals__["__name__"], builtins)


def _is_theirs(module: Any) -> bool:
    return str(module).partition(".")[0] in _PACKAGES


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
