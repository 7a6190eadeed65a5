"""Shallow copies of a dataset, or of a callable, in which each transform can be swapped for a proxy."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from ..introspect.code_checks import loaded, run_on
from ..introspect.libraries import is_users
from ..introspect.objects import MOST_ITEMS, attributes, children, variables
from .finding import CONTAINERS, holds_transforms, is_callable, is_transform, leads_on

Put = Callable[[Any], None]


class Slot(NamedTuple):
    """An attribute, item or variable of a copy in which something callable is kept."""

    put: Put
    name: str
    transform: Any
    #: Whether nothing but its being callable suggests that it is a transform.
    doubtful: bool


class Copy:
    """A shallow copy of `root`, of the datasets and other holders inside it, and of their lists and dicts.

    Those are copied because a dataset may remember samples in them, unless they are in `shared`: a transform
    can see them too. With `traced`, the root is a callable that is traced into.
    """

    def __init__(self, root: Any, shared: set[int], traced: bool = False) -> None:
        #: Each original and its copy.
        self.pairs: list[tuple[Any, Any]] = []
        self.slots: list[Slot] = []
        self._shared = shared
        self._copies: dict[int, Any] = {}
        self.root = self._callable(root) if traced else self._holder(root)

    def changes(self) -> Iterator[tuple[Any, str]]:
        """Yield the attributes that running the copy has set or filled, each with its original's holder."""
        for holder, clone in self.pairs:
            before = attributes(holder)
            for name, value in attributes(clone).items():
                old: Any = before.get(name)
                if value is old or (old is not None and (callable(old) or holds_transforms(old))):
                    continue
                are_containers = type(old) is type(value) and type(old) in (*CONTAINERS, set)
                if not are_containers or len(old) != len(value):
                    yield holder, name

    def forget(self) -> None:
        """Drop what running the copy has put into it, even if something still refers to the copy."""
        clones = {id(holder): clone for holder, clone in self.pairs}
        for holder, name in list(self.changes()):
            if name in (own := vars(clones[id(holder)])):
                own[name] = attributes(holder).get(name)

    def _callable(self, root: Any) -> Any:
        if type(root) is FunctionType:
            return self._function(root)
        if type(root) is MethodType:
            return MethodType(root.__func__, self._holder(root.__self__))
        if type(root) is not partial:
            return self._holder(root)
        bound = _Bound(self._function(root.func) if type(root.func) is FunctionType else root.func)
        for name in ("args", "keywords"):
            self._copy_into(partial(setattr, bound, name), name, getattr(root, name))
        return bound

    def _function(self, function: FunctionType) -> FunctionType:
        space = dict(function.__globals__)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name, child in variables(function).items():
            value = child.value
            foreign = type(value) is FunctionType and not is_users(value.__module__)
            if value is function or foreign or not leads_on(value):
                continue
            if child.kind == "cell":
                cells[name] = CellType()
            self._copy_into(
                child._replace(holder=cells[name] if child.kind == "cell" else space).put, name, value
            )
        clone = FunctionType(function.__code__, space, None, function.__defaults__, tuple(cells.values()))
        clone.__kwdefaults__ = function.__kwdefaults__
        return clone

    def _holder(self, holder: Any) -> Any:
        if id(holder) in self._copies:
            return self._copies[id(holder)]
        clone = self._copies[id(holder)] = shallow_copy(holder)
        if clone is not holder:
            self.pairs.append((holder, clone))
            for child in children(holder, "attribute", "slot", namespace=vars):
                in_clone = child._replace(holder=clone if child.kind == "slot" else vars(clone))
                self._copy_into(in_clone.put, child.name, child.value)
        return clone

    def _copy_into(self, put: Put, name: str, value: Any) -> None:
        cls = type(value)
        if holds_transforms(value):
            put(self._holder(value))
        elif (sure := is_transform(name, value)) or is_callable(value):
            put(value)
            self.slots.append(Slot(put, name, value, not sure))
        elif cls in (list, tuple) and len(value) > MOST_ITEMS and holds_transforms(value[0]):
            put(cls(self._holder(part) if holds_transforms(part) else part for part in value))
        elif cls is tuple and leads_on(value):
            items = list(value)
            self._search(items, name, lambda: put(tuple(items)))
        elif cls is tuple or cls not in (*CONTAINERS, set) or self._is_shared(value):
            put(value)
        else:
            if id(value) not in self._copies:
                self._copies[id(value)] = value.copy()
                if cls is not set and len(value) <= MOST_ITEMS:
                    self._search(self._copies[id(value)], name, lambda: None)
            put(self._copies[id(value)])

    def _is_shared(self, value: Any) -> bool:
        if id(value) not in self._shared:
            return False
        return not (type(value) is list and value and holds_transforms(value[0]))

    def _search(self, container: Any, name: str, changed: Callable[[], None]) -> None:
        def put(key: Any, value: Any) -> None:
            container[key] = value
            changed()

        for key, item in list(container.items() if isinstance(container, dict) else enumerate(container)):
            label = str(key) if name == "_modules" else f"{name}[{key!r}]"
            if leads_on(item) or is_transform(label, item):
                self._copy_into(partial(put, key), label, item)


class _Bound:
    """A `functools.partial` whose arguments can be replaced."""

    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def __init__(self, function: Any) -> None:
        self.function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*self.args, *args, **{**self.keywords, **kwargs})


def transform_reading(original: Any, dataset: Any, name: str) -> str | None:
    """Name a callable in `dataset` that reads that attribute of `original`, and so never of a copy."""
    slots = (slot for slot in Copy(dataset, set()).slots if slot.name != name)
    return next((slot.name for slot in slots if name in loaded(run_on(original, slot.transform))), None)


def shallow_copy(dataset: Any) -> Any:
    cls = type(dataset)
    if not hasattr(dataset, "__dict__"):
        return dataset
    custom_state = hasattr(cls, "__setstate__") or cls.__getstate__ is not object.__getstate__
    if hasattr(cls, "__del__"):  # The copy's end must not close what the original still uses.
        cls = type(cls.__name__, (cls,), {"__del__": lambda self: None, "__slots__": ()})
    elif not hasattr(cls, "__getattr__") and not custom_state:
        return copy.copy(dataset)
    # copy.copy would recurse for ever in a forwarding __getattr__, or drop the handles that pickling drops.
    try:
        clone = object.__new__(cls)
    except TypeError:
        return dataset if cls is not type(dataset) else copy.copy(dataset)
    vars(clone).update(vars(dataset))
    for child in children(dataset, "slot"):
        child._replace(holder=clone).put(child.value)
    return clone
