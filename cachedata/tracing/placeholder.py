"""What a proxy returns in place of a result that will only exist in each epoch."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

from ..introspect.hooks import Hook
from ..records.conversions import DIVISION, FUNCTIONS, METHODS, is_allowed, stored_arguments
from ..records.layout import Pick, ResultRef


class ResultUsed(BaseException):
    """The dataset used a placeholder. It is no Exception, which a dataset may answer with `self[i + 1]`."""


class Placeholders:
    """The placeholders of one sample."""

    def __init__(self) -> None:
        self.refs: dict[int, ResultRef] = {}
        #: The call whose result was used, and the line. Set even if the dataset swallows ResultUsed.
        self.used: tuple[int, str] | None = None
        #: The calls of whose results a method was looked up and not yet called, as `hasattr` does it.
        self.asked: list[int] = []
        #: The first call whose result was converted.
        self.converted: int | None = None
        self._alive: list[Placeholder] = []

    def make(
        self, ref: ResultRef, length: int | None = None, keys: tuple[Any, ...] | None = None
    ) -> "Placeholder":
        placeholder = Placeholder(self, ref, length, keys)
        self.refs[id(placeholder)] = ref
        self._alive.append(placeholder)
        return placeholder

    def clear(self) -> None:
        self.refs.clear()
        self._alive.clear()
        self.asked.clear()
        self.used = self.converted = None

    def refuse(self, call: int) -> NoReturn:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
            frame = frame.f_back
        self.used = self.used or (call, f"{frame.f_code.co_filename}, line {frame.f_lineno}")
        raise ResultUsed


_NOT_THE_USERS = ("cachedata.", "torch.", "torchvision.transforms.", "numpy.", "PIL.", "abc")


class Placeholder:
    """A future result. Only what can be replayed is allowed: indexing, unpacking, `items()`, conversions."""

    __slots__ = ("_state",)

    def __init__(
        self, owner: Placeholders, ref: ResultRef, length: int | None, keys: tuple[Any, ...] | None
    ) -> None:
        object.__setattr__(self, "_state", (owner, ref, length, keys))

    def __getitem__(self, key: Any) -> "Placeholder":
        return _pick(self, Pick(key)) if type(key) in (int, str) else _refuse(self)

    def __iter__(self) -> Iterator["Placeholder"]:
        length = object.__getattribute__(self, "_state")[2]
        return _refuse(self) if length is None else (_pick(self, Pick(i, length)) for i in range(length))

    def __getattribute__(self, name: str) -> Any:
        """Refuse all other names. This also catches isinstance, which asks for `__class__`."""
        owner, ref, _, keys = object.__getattribute__(self, "_state")
        if name in METHODS:
            owner.asked.append(ref.call)
            return partial(_convert, self, name)
        if name != "items" or not keys or any(type(key) is not str for key in keys):
            _refuse(self)
        return {key: _pick(self, Pick(key, len(keys))) for key in keys}.items

    def __truediv__(self, divisor: Any) -> "Placeholder":
        return Placeholder.__getattribute__(self, DIVISION)(divisor)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> None:
        operands = [*args, *(kwargs or {}).values()]
        operands += [item for operand in operands if type(operand) in (list, tuple) for item in operand]
        _refuse(next(operand for operand in operands if type(operand) is cls))


def _pick(placeholder: Placeholder, pick: Pick) -> Placeholder:
    owner, ref, *_ = object.__getattribute__(placeholder, "_state")
    return owner.make(ResultRef(ref.call, (*ref.path, pick)))


def _convert(placeholder: Placeholder, name: str, /, *args: Any, **kwargs: Any) -> Placeholder:
    owner, ref, *_ = object.__getattribute__(placeholder, "_state")
    if kwargs or ref.call not in owner.asked or (arguments := stored_arguments(name, args)) is None:
        _refuse(placeholder)
    owner.asked.remove(ref.call)
    owner.converted = ref.call if owner.converted is None else owner.converted
    return _pick(placeholder, Pick(name, None, arguments))


def _as_tensor(name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's function would not ask a placeholder for anything, but raise a TypeError."""
    if not args or type(placeholder := args[0]) is not Placeholder:
        return original(*args, **kwargs)
    arguments = stored_arguments(name, list(kwargs.values()))
    if args[1:] or kwargs.keys() - {"dtype"} or arguments is None or not is_allowed(name, arguments):
        _refuse(placeholder)
    owner, ref, *_ = object.__getattribute__(placeholder, "_state")
    owner.asked.append(ref.call)
    return _convert(placeholder, name, *kwargs.values())


HOOKS = [Hook(f"torch:{name}", partial(_as_tensor, name)) for name in FUNCTIONS]


def _refuse(placeholder: Placeholder, *args: Any, **kwargs: Any) -> NoReturn:
    owner, ref, *_ = object.__getattribute__(placeholder, "_state")
    Placeholders.refuse(owner, ref.call)


# Python looks these up on the class.
_OPERATORS = "add sub mul matmul floordiv mod divmod pow lshift rshift and xor or"
_OTHERS = (
    "setattr setitem delitem contains len reversed call bool hash eq ne lt le gt ge neg pos abs "
    "invert int float complex index round trunc floor ceil str repr format bytes fspath enter exit "
    "rtruediv itruediv"
)
for _name in (*_OTHERS.split(), *(side + name for name in _OPERATORS.split() for side in ("", "r"))):
    setattr(Placeholder, f"__{_name}__", _refuse)
