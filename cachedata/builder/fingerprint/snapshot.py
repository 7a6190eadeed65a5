"""The state that some code can read, kept so that a change to it is found in about a millisecond.

A fingerprint would take longer than a small epoch. So `state_walk` goes through the objects once, and what is
left for each epoch are a few comparisons that run in C.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial, partialmethod, singledispatchmethod
from operator import call
from types import ModuleType
from typing import Any, NamedTuple

from ...introspect.bytecode import ANY_NAME
from ...introspect.libraries import is_library
from ...introspect.objects import ABSENT
from .comparing import CONTAINERS, Containers, differs, is_edited, is_unequal
from .contents import contents_in

#: More objects of one class than this are data, and are watched whole.
FEW = 64
#: The quick check takes in at most this many attributes, small containers and tiny arrays.
_QUICK_BINDINGS, _QUICK_CONTAINERS, _QUICK_ARRAYS = 256, 64, 4
#: In a user's class, every special method may run without being named but those that make, copy or change.
_MAKERS = {
    f"__{name}__"
    for name in (
        *("init", "new", "post_init", "attrs_post_init", "init_subclass", "class_getitem", "set_name", "del"),
        *("getstate", "setstate", "reduce", "reduce_ex", "getnewargs", "copy", "deepcopy", "replace"),
        *("setattr", "delattr", "dir", "annotate", "annotate_func"),
    )
}

#: A name for the user, and a function that returns what is there now.
Place = tuple[str, Callable[[], Any]]


class Binding(NamedTuple):
    """An attribute or a variable, and what it was."""

    label: str
    owner: Any
    get: Callable[[], Any]
    value: Any


class StateSnapshot:
    """Values as they were. `ignored` are attributes, by their owner's id, and `stops` end the walk."""

    def __init__(self, stops: Iterable[Any], ignored: Collection[tuple[int, str]], names: set[str]) -> None:
        self.stops, self.ignored = {id(stop): stop for stop in stops}, set(ignored)
        #: The attributes that the code names, and by id the objects of which it may read any.
        self.names = names
        self.whole: dict[int, Any] = {}
        self.bindings: list[Binding] = []
        #: The bindings that hold one of `stops`.
        self.stopped: list[Binding] = []
        self.containers: list[Containers] = []
        #: For arrays and the like: a label, a function that digests them, and its result.
        self.contents: list[tuple[str, Callable[[], Any], Any]] = []
        #: Each object's attributes, and the names that it had.
        self.namespaces: list[tuple[str, Any, dict[str, Any], set[str]]] = []
        #: The results of the user's `functools.lru_cache`s. They are not watched here, since reads add more.
        self.memoized: list[Place] = []
        #: The objects in arrays, whose addresses must not be used again.
        self.held: list[Any] = []
        #: Whether the code uses C code that may keep state where no snapshot sees it.
        self.has_blind_spots = False
        #: The labels of what may be missing from a fingerprint, and of the contents that are quick to read.
        self.unhashed: set[str] = set()
        self.tiny: set[str] = set()
        #: The labels of tensors that a cached step edits in place.
        self._edited_by_reads: set[str] = set()

    def quick_check(self) -> bool:
        """Return whether one of the nearest and smallest things has changed. This takes microseconds."""
        return (
            is_unequal(list(map(call, self._getters)), self._values)
            or is_unequal(*self._small)
            or list(map(len, self._sized)) != self._sizes
        )

    def prepare_quick_check(self) -> None:
        tiny = self.tiny - self._edited_by_reads
        pairs = [(binding.get, binding.value) for binding in self.bindings[:_QUICK_BINDINGS]]
        pairs += [(read, old) for label, read, old in self.contents if label in tiny][:_QUICK_ARRAYS]
        self._getters, self._values = [get for get, _ in pairs], [value for _, value in pairs]
        groups = (zip(each.now, each.old, strict=True) for each in self.containers if len(each.now) <= FEW)
        plain = [pair for group in groups for pair in group if type(pair[0]) in CONTAINERS]
        small = [pair for pair in plain if len(pair[1]) <= FEW][:_QUICK_CONTAINERS]
        self._small = [now for now, _ in small], [old for _, old in small]
        self._sized = [now for now, old in plain if len(old) > FEW][:_QUICK_CONTAINERS]
        self._sizes = list(map(len, self._sized))

    def changes(self, strict: bool = True) -> list[str]:
        """Return the names of what has changed.

        Without `strict`, the tensors are left out that reading the plain dataset changes too.
        """
        return [name for name in self._changes() if strict or name not in self._edited_by_reads]

    def may_be_unhashed(self, name: str) -> bool:
        """Return whether a fingerprint may lack what has changed under this name."""
        return name.startswith(tuple(self.unhashed))

    def _changes(self) -> Iterator[str]:
        yield from (binding.label for binding in self.bindings if differs(binding.get(), binding.value))
        yield from (each.label + _key(each.now, each.old) for each in self.containers if each.are_edited())
        yield from (label for label, read, old in self.contents if differs(read(), old))
        yield from (label for label, _ in self._new_attributes())

    def _new_attributes(self) -> Iterator[Place]:
        for label, owner, space, names in self.namespaces:
            for name in space.keys() - names if len(space) != len(names) else ():
                if self.is_read(owner, name):
                    yield f"{label}.{name}", partial(space.get, name, ABSENT)

    def may_read(self, name: str) -> bool:
        return not self.names.isdisjoint((name, ANY_NAME))

    def is_read(self, owner: Any, name: str) -> bool:
        is_whole = id(owner) in self.whole or (ANY_NAME in self.names and not isinstance(owner, ModuleType))
        named = (
            name in self.names or (is_whole and not str(name).startswith("__")) or _is_special(owner, name)
        )
        return named and (id(owner), name) not in self.ignored

    def ignore(self, attributes: Iterable[tuple[Any, str]]) -> None:
        """Stop watching these attributes, each given with its owner, and the containers that they hold."""
        self.ignored.update((id(owner), name) for owner, name in attributes)
        pairs = [(b, (id(b.owner), b.label.rpartition(".")[2]) in self.ignored) for b in self.bindings]
        self.bindings = [binding for binding, is_ignored in pairs if not is_ignored]
        values = {id(binding.value) for binding, is_ignored in pairs if is_ignored}
        for group in self.containers:
            if group.now and id(group.now[0]) in values:
                group.drop({0})
        self.prepare_quick_check()

    def take_changed(self) -> list[Place]:
        """Stop watching the attributes, variables and containers that have changed, and return them."""
        pairs = [(binding, differs(binding.get(), binding.value)) for binding in self.bindings]
        self.bindings = [binding for binding, has_changed in pairs if not has_changed]
        places = [(binding.label, binding.get) for binding, has_changed in pairs if has_changed]
        for group in filter(Containers.are_edited, self.containers):
            gone = {n for n, pair in enumerate(zip(group.now, group.old, strict=True)) if is_edited(*pair)}
            for index in gone:
                self._keep_settings(group.label, group.now[index], group.old[index])
                places.append((group.label, partial(_itself, group.now[index])))
            group.drop(gone)
        places += self._new_attributes()
        for _, _, space, names in self.namespaces:
            names.update(space)
        self.prepare_quick_check()
        return places

    def ignore_changed(self) -> None:
        """Stop watching all that has changed, arrays too."""
        readings = [(label, read, read(), old) for label, read, old in self.contents]
        self.contents = [
            (label, read, now)
            for label, read, now, old in readings
            if not differs(contents_in(now), contents_in(old))
        ]
        self._edited_by_reads.update(label for label, _, now, old in readings if _is_undone(now, old))
        self.take_changed()

    def _keep_settings(self, label: str, container: Any, before: Any) -> None:
        """Watch the unchanged entries of a small dict, since a counter may be kept among settings."""
        if type(container) is dict and len(before) <= FEW:
            for key, value in before.items():
                get = partial(dict.get, container, key, ABSENT)
                if type(key) is str and not differs(get(), value):
                    self.bindings.append(Binding(label, container, get, value))


def _itself(value: Any) -> Any:
    return value


def _is_special(owner: Any, name: str) -> bool:
    """Return whether it is a method of a user's class that an operator or a builtin may run."""
    if not issubclass(type(owner), type) or not str(name).startswith("__") or not name.endswith("__"):
        return False
    member = vars(owner).get(name)
    is_method = callable(member) or isinstance(member, partialmethod | singledispatchmethod | classmethod)
    return is_method and name not in _MAKERS and not is_library(owner.__module__)


def _is_undone(now: Any, old: Any) -> bool:
    return differs(now, old) and not differs(contents_in(now), contents_in(old))


def _key(now: list[Any], old: list[Any]) -> str:
    """Return the key of the entry that has changed, if the containers are a single dict."""
    if len(now) != 1 or type(old[0]) is not dict:
        return ""
    keys = (k for k, value in old[0].items() if differs(dict.get(now[0], k, ABSENT), value))
    return next((f"[{key!r}]" for key in keys), "")
