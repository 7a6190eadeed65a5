"""Finds where a dataset keeps its transforms, and puts proxies there on a shallow copy."""

from collections.abc import Iterable
from typing import Any, Protocol

from ..introspect.code_checks import READING, asks_for_classes, running
from ..introspect.objects import reachable
from ..transforms.steps import Arguments, is_container, steps_of
from .copies import Copy, Slot
from .counters import Counters
from .finding import inside_of

#: Callables are traced into until there are this many sites.
_MOST_SITES = 256
#: The sites that are not traced into, and then `wide`, `touched`, `short_side`, `in_memory`, `quality`
#: and `leaves_out`.
Choice = tuple[set[int], bool, set[int], int | None, bool, int | None, bool]


class Handler(Protocol):
    """The object that decides what a proxy does."""

    def called(self, site: int, arguments: Arguments) -> Any: ...

    def trace_into(self, site: int, inside: Any, arguments: Arguments) -> Any:
        """Call `inside`, which is the site's transform with proxies in it."""

    def touched(self, site: int, harmless: bool) -> None:
        """Note that the dataset reached into the transform. With `harmless`, it only read a plain value."""


class FileWatcher(Protocol):
    """A context manager that notes which files are opened. The builder passes one to each read."""

    #: Who is opening files now: a step's site and position, or None for the dataset.
    owner: tuple[int, int] | None

    def __enter__(self) -> None: ...

    def __exit__(self, *error: object) -> None: ...


class Sites:
    """A dataset's transforms, numbered. One object that is kept in several places is one site.

    A callable that holds transforms is *traced into*: its code counts as the dataset's own, and what it
    holds are sites too. All possible sites are numbered at the start, and `choose` says which are in use.

    All reads go through one working copy, since a dataset may open on first use what can be open only once.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.names: list[str] = []
        self.transforms: list[Any] = []
        self.handler: Handler | None = None
        #: How many samples have been read.
        self.reads = 0
        #: The sites whose insides the dataset was seen to use.
        self.touched: set[int] = set()
        #: What `short_side` comes to under the latest plan. Records are scaled to it.
        self.short_side: int | None = None
        #: The JPEG quality that the records' photographs are given.
        self.quality: int | None = None
        #: Whether the records stay in memory as they are made, and so may hold more types.
        self.in_memory = False
        #: Whether a sample that cannot be stored gets the record UNSTORED.
        self.leaves_out = False
        #: For each site that can be traced into: what is called in its place, and the sites in that.
        self.insides: dict[int, tuple[Any, list[int]]] = {}
        #: The longest that a probe took to make its record.
        self.slowest = 0.0
        #: The numbers in the working copy. They go when it does.
        self.counters: Counters | None = None
        self._numbers: dict[int, int] = {}
        self._copies: dict[int | None, Copy] = {}
        #: Whether the working copy has its proxies. None if it has some.
        self._swapped: bool | None = False
        slots = Copy(dataset, set()).slots
        steps = {id(step.function) for s in slots if not s.doubtful for step in steps_of(s.transform)}
        #: The sites that the dataset holds itself, and that are plainly transforms or steps of those.
        self.outer = self._add([slot for slot in slots if not slot.doubtful or id(slot.transform) in steps])
        #: The sites from here on are the dataset's other callables, and what those hold.
        self.first_doubtful = len(self.names)
        self.doubtful = self._add([slot for slot in slots if slot.doubtful])
        self.choose((), wide=False)

    @property
    def choice(self) -> Choice:
        """The state that `like` needs to reach the same sites for a copy of the dataset."""
        return (
            self.insides.keys() - self.traced_into,
            self.wide,
            self.touched,
            self.short_side,
            self.in_memory,
            self.quality,
            self.leaves_out,
        )

    @classmethod
    def like(cls, dataset: Any, choice: Choice) -> "Sites":
        sites = cls(dataset)
        closed, wide, sites.touched, sites.short_side, sites.in_memory, sites.quality, sites.leaves_out = (
            choice
        )
        sites.choose(closed, wide)
        return sites

    def _add(self, slots: list[Slot], prefix: str = "", exact: bool = False) -> list[int]:
        first = len(self.names)
        for slot in slots:
            if self._numbers.setdefault(id(slot.transform), len(self.names)) == len(self.names):
                name = prefix if exact else f"{prefix}.{slot.name}"
                self.names.append(name if prefix else slot.name)
                self.transforms.append(slot.transform)
        for site in range(first, len(self.names)):
            if len(self.names) < _MOST_SITES and (inside := inside_of(self.transforms[site])) is not None:
                held, is_wrapped = Copy(inside, set(), traced=True).slots, inside is not self.transforms[site]
                self.insides[site] = inside, self._add(held, self.names[site], is_wrapped)
        return list(dict.fromkeys(self._numbers[id(slot.transform)] for slot in slots))

    def choose(self, closed: Iterable[int], wide: bool) -> None:
        """Choose the sites in use. `closed` are not traced into. With `wide`, every callable is a site."""
        self.wide = wide
        can = self.insides.keys() - set(closed)
        # A Compose is regrouped only for the sake of a step in it.
        can -= {s for s in can if is_container(self.transforms[s]) and can.isdisjoint(self.insides[s][1])}
        self._held = self.outer + self.doubtful if wide else self.outer
        #: The sites that have proxies.
        self.in_use = list(dict.fromkeys(self._held))
        for site in self.in_use:
            if site in can:
                self.in_use += [s for s in self.insides[site][1] if s not in self.in_use]
        self.traced_into = can.intersection(self.in_use)
        self.release()

    def read(self, index: int, handler: Handler | None, files: FileWatcher | None = None) -> Any:
        """Read a sample of the working copy, with proxies that report to `handler`, or with none."""
        dataset = self.answering_to(handler)
        self.reads += 1
        if files is None:
            return dataset[index]
        with files:
            return dataset[index]

    def tested_classes(self, dataset: Any) -> list[str]:
        """Name the classes of a dataset's transforms if its code may test them, which no proxy notices."""
        if not asks_for_classes(running([dataset], READING, [self.transforms[site] for site in self.outer])):
            return []
        classes = (type(slot.transform) for slot in Copy(dataset, set()).slots)
        return [f"{cls.__module__}.{cls.__qualname__}" for cls in classes]

    def uses(self, transform: Any) -> int:
        """Return in how many places the dataset keeps a transform."""
        return sum(slot.transform is transform for slot in self.working().slots)

    def with_proxies(self) -> Any:
        """Return the working copy, to inspect and not to read. Only plain transforms have proxies."""
        self._swap(self.working(), sure=True, doubtful=False)
        self._swapped = None
        return self.working().root

    def answering_to(self, handler: Handler | None) -> Any:
        """Return the working copy, with proxies that report to `handler`, or with none."""
        working, self.handler = self.working(), handler
        if self._swapped is not (wanted := handler is not None):
            self._swap(working, wanted, wanted and self.wide)
            self._swapped = wanted
        return working.root

    def _swap(self, copy: Copy, sure: bool, doubtful: bool) -> None:
        for put, _, transform, is_doubtful in copy.slots:
            site = self._numbers.get(id(transform))
            wanted = site is not None and (doubtful if is_doubtful and site not in self.outer else sure)
            put(TransformProxy(self, site) if wanted else transform)  # type: ignore[arg-type]

    @property
    def holders(self) -> list[Any]:
        """The working copies of the dataset, of the datasets inside it, and of what is traced into."""
        return [clone for site in (None, *self.traced_into) for _, clone in self.working(site).pairs]

    @property
    def parts(self) -> list[Any]:
        """The dataset, the datasets inside it and the transforms. A search from each gets further."""
        inner = (holder for holder, _ in self.working().pairs if holder is not self.dataset)
        return [self.dataset, *inner, *self.transforms]

    def release(self) -> None:
        """Drop the working copy and what it has opened, which a forked process must not inherit."""
        if None in self._copies:
            self._copies[None].forget()
        self._copies, self.handler, self.counters = {}, None, None
        self._swapped = False

    def working(self, site: int | None = None) -> Copy:
        """Return the working copy of the dataset or, with proxies in place, of a site's inside."""
        if site not in self._copies:
            root, held = (self.dataset, self._held) if site is None else self.insides[site]
            shared = {id(thing) for number in held for thing in reachable(self.transforms[number])}
            self._copies[site] = Copy(root, shared, traced=site is not None)
            if site is not None:
                self._swap(self._copies[site], sure=True, doubtful=True)
        return self._copies[site]


class TransformProxy:
    """An object that looks like a transform, but reports to the handler."""

    def __init__(self, sites: Sites, site: int) -> None:
        object.__setattr__(self, "_cachedata", (sites, site))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sites, site = self._cachedata
        if sites.handler is None:
            return sites.transforms[site](*args, **kwargs)
        if site in sites.traced_into:
            return sites.handler.trace_into(site, sites.working(site).root, Arguments(args, kwargs))
        return sites.handler.called(site, Arguments(args, kwargs))

    def __getattribute__(self, name: str) -> Any:
        if name in ("_cachedata", "__call__"):
            return object.__getattribute__(self, name)
        sites, site = self._cachedata
        value = getattr(sites.transforms[site], name)
        if name != "__class__":
            _touch(self, harmless=value is None or isinstance(value, int | float | str | tuple))
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_touch(self), name, value)

    def __iter__(self) -> Any:
        return iter(_touch(self))

    def __getitem__(self, key: Any) -> Any:
        return _touch(self)[key]

    def __len__(self) -> int:
        return len(self._cachedata[0].transforms[self._cachedata[1]])

    def __bool__(self) -> bool:
        return bool(self._cachedata[0].transforms[self._cachedata[1]])


def _touch(proxy: TransformProxy, harmless: bool = False) -> Any:
    sites, site = proxy._cachedata
    if sites.handler is not None:
        sites.handler.touched(site, harmless)
    return sites.transforms[site]
