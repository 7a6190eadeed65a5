"""What a proxy returns in place of a result that will only exist in each epoch."""

import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from ..records.layout import Pick, ResultRef


class ResultUsed(BaseException):
    """The dataset used a placeholder. It is no Exception, which a dataset may answer with `self[i + 1]`."""


class Placeholders:
    """The placeholders of one sample."""

    def __init__(self) -> None:
        self.refs: dict[int, ResultRef] = {}
        #: The call whose result was used, and the line. Set even if the dataset swallows ResultUsed.
        self.used: tuple[int, str] | None = None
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
        self.used = None

    def refuse(self, call: int) -> NoReturn:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
            frame = frame.f_back
        self.used = self.used or (call, f"{frame.f_code.co_filename}, line {frame.f_lineno}")
        raise ResultUsed


_NOT_THE_USERS = ("cachedata.", "torch.", "torchvision.transforms.", "numpy.", "PIL.", "abc")


class Placeholder:
    """A future result. Only what can be replayed is allowed: indexing, unpacking, `items()`."""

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
        """Refuse all but `items`. This also catches isinstance, which asks for `__class__`."""
        keys = object.__getattribute__(self, "_state")[3]
        if name != "items" or not keys or any(type(key) is not str for key in keys):
            _refuse(self)
        return {key: _pick(self, Pick(key, len(keys))) for key in keys}.items

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> None:
        operands = [*args, *(kwargs or {}).values()]
        operands += [item for operand in operands if type(operand) in (list, tuple) for item in operand]
        _refuse(next(operand for operand in operands if type(operand) is cls))


def _pick(placeholder: Placeholder, pick: Pick) -> Placeholder:
    owner, ref, *_ = object.__getattribute__(placeholder, "_state")
    return owner.make(ResultRef(ref.call, (*ref.path, pick)))


def _refuse(placeholder: Placeholder, *args: Any, **kwargs: Any) -> NoReturn:
    owner, ref, *_ = object.__getattribute__(placeholder, "_state")
    Placeholders.refuse(owner, ref.call)


# Python looks these up on the class.
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
_OTHERS = (
    "setattr setitem delitem contains len reversed call bool hash eq ne lt le gt ge neg pos abs "
    "invert int float complex index round trunc floor ceil str repr format bytes fspath enter exit"
)
for _name in (*_OTHERS.split(), *(side + name for name in _OPERATORS.split() for side in ("", "r"))):
    setattr(Placeholder, f"__{_name}__", _refuse)
