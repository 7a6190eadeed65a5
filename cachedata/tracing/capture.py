"""Makes a sample's record: runs the dataset with proxies that stop at the cut."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

from torch.utils.data import get_worker_info

from ..introspect.bytecode import code_names
from ..introspect.code_checks import READING, running
from ..introspect.hooks import HookSet
from ..introspect.randomness import RNGMonitor
from ..introspect.values import Undo, pieces
from ..records.approximate import ApproximateRecord
from ..records.conversions import FUNCTIONS
from ..records.encode import ChangedSince, Encoder, Unstorable
from ..records.layout import Pick, Record, ResultRef, Schema, make_schema
from ..transforms.registry import is_trusted
from ..transforms.steps import Arguments, Chain, Step
from .batched_steps import BatchedCalls, Waiting, cached_batched_steps
from .downscale import downscaled
from .lossy import degraded
from .placeholder import HOOKS, Placeholders, ResultUsed
from .plan import UNSTORED, Plan
from .sites import FileWatcher, Sites

KEEPS_RESULTS = "it keeps a transform's result from one read to the next"
_POISON = (Pick("an argument's item, after the call"),)


class CutFails(Exception):
    """The plan does not fit this sample. `site` is set if the dataset needs that transform's result."""

    def __init__(self, cause: str, site: int | None = None) -> None:
        super().__init__(cause)
        self.site = site
        #: The site that was being traced into when this came up.
        self.inside: int | None = None


class Uncut(CutFails):
    """The sample calls the transform at `called` in a way that the plan has no cut for."""

    def __init__(self, called: int) -> None:
        super().__init__("it calls a transform in a way that other samples do not")
        self.called = called

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.called,)


class Capture(Chain):
    """A handler that makes records. With `careful`, it undoes what cached steps change in place."""

    def __init__(self, sites: Sites, plan: Plan, monitor: RNGMonitor, careful: bool) -> None:
        super().__init__()
        self._plan = plan
        self._monitor = monitor
        self._undo = Undo() if careful else None  # A forked worker has no need of it.
        self._sites = sites
        self._poisoning = False
        self._frozen = {id(cut.steps[position]) for cut in plan.values() for position in cut.frozen}
        self._batched = set(map(id, cached_batched_steps(plan)))
        self._batch: BatchedCalls | None = None
        #: The sites whose live steps may look at an image's other frames. Torchvision's never do.
        self._may_seek = {n for n, cut in plan.items() if not all(is_trusted(s.function) for s in cut.live)}
        self._placeholders = Placeholders()
        names = (name for code in running([sites.dataset], READING) for name in code_names(code))
        self._hooked: Any = HookSet(HOOKS).installed if set(FUNCTIONS).intersection(names) else nullcontext
        self._complete: set[Schema] = set()
        self._owners: dict[int, list[int]] = {}

    @contextmanager
    def batching(self, batch: BatchedCalls) -> Iterator[None]:
        """Within the block, cached batched steps run through `batch`, and a read may raise Waiting."""
        self._batch = batch
        try:
            yield
        finally:
            self._batch = None

    def record(self, index: int, files: FileWatcher | None, strict: bool = False) -> Record:
        """Return the record to store. Raises CutFails, Unstorable, Unscalable, or the dataset's error."""
        try:
            return self.scaled(self.exact(index, files, strict), index)
        except Unstorable:
            if not self._sites.leaves_out:
                raise
        return UNSTORED

    def scaled(self, record: Record, index: int) -> Record:
        """Apply `short_side` and `quality`."""
        side, quality = self._sites.short_side, self._sites.quality
        record = record if side is None else downscaled(record, self._plan, side, index)
        record = record if quality is None else degraded(record, self._plan, quality)
        return ApproximateRecord(*record) if self._batched else record

    def exact(self, index: int, files: FileWatcher | None, strict: bool = False) -> Record:
        """Return the record at full size, which replays to the dataset's own sample.

        With `strict`, the cut fails if the dataset reads a live transform's settings and no probe did.
        """
        record = self._read(index, files, strict)
        if objects := {id(obj): obj for obj in self._encoder.known_by_identity}:
            self._read(index, files, strict)
            for kept in (obj for obj in self._encoder.known_by_identity if id(obj) in objects):
                raise Unstorable(f"a {type(kept).__name__} that the dataset keeps, and that no copy equals")
        return record

    def _read(self, index: int, files: FileWatcher | None, strict: bool) -> Record:
        self._index, self._strict = index, strict
        self._calls: list[Schema] = []
        self._problem: BaseException | None = None
        self._batched_calls = 0
        self._inside: int | None = None
        self._placeholders.clear()
        self._encoder = Encoder(self._placeholders.refs, self._sites.in_memory)
        try:
            with self._hooked():
                sample = self._add(self._sites.read(index, self, files), None)
        except (Exception, ResultUsed) as error:
            if not self._problem and not self._placeholders.used:
                if isinstance(error, ResultUsed):  # A placeholder from an earlier capture.
                    raise CutFails(KEEPS_RESULTS) from None
                raise
        finally:
            if self._undo:
                self._undo.restore()
        # Asked even after a clean return, since a bare `except:` swallows anything.
        if used := self._placeholders.used:
            self._problem = self._problem or self.uses_result(used[0], f" ({used[1]})")
        for call in self._placeholders.asked:
            self._problem = self._problem or self.uses_result(call)
        if isinstance(self._problem, CutFails):
            self._problem.inside = self._inside
        if self._problem:
            raise self._problem
        return self._checked(self._encoder.finish([*self._calls, sample]))

    def check_arguments_unread(self, index: int, files: FileWatcher | None) -> None:
        """Raise CutFails if the dataset looks again into a dict or list that a live step may edit."""
        self._poisoning = True
        try:
            nodes = self.exact(index, files).schema.walk()
            read = any(node.tag == "hole" and node.meta.path == _POISON for node in nodes)
        except CutFails as failure:
            read = failure.site is not None  # Otherwise it returns the container itself, which is replayed.
        finally:
            self._poisoning = False
        if read:
            raise CutFails("it reads an argument again after passing it to a transform that edits it")

    @property
    def deferred(self) -> int:
        """How many calls the latest sample deferred."""
        return len(self._calls)

    def uses_result(self, call: int, where: str = "") -> CutFails:
        if call >= len(self._calls):
            return CutFails(KEEPS_RESULTS)
        site = self._calls[call].meta
        return CutFails(f"it goes on to use the result of `{self._plan[site].name}`{where}", site)

    def call(self, step: Step, arguments: Arguments) -> Any:
        if self._batch is None or id(step) not in self._batched:
            return self._call_alone(step, arguments)
        number, self._batched_calls = self._batched_calls, self._batched_calls + 1
        alone = partial(self._call_alone, step, arguments)
        try:
            return self._batch.result(self._index, number, step, arguments, alone)
        except Waiting as waiting:
            self._stop(waiting)

    def _call_alone(self, step: Step, arguments: Arguments) -> Any:
        if id(step) not in self._frozen:
            return super().call(step, arguments)
        with self._monitor.fork_rng(self._index):
            return super().call(step, arguments)

    def touched(self, site: int, harmless: bool) -> None:
        """Fail the cut: what is set there would not hold in an epoch, and a deferred call sets nothing."""
        if site in self._sites.traced_into and (not harmless or site not in self._sites.touched):
            self._inside = site
            self._stop(CutFails(f"it reaches into `{self._sites.names[site]}`"))
        name, transform = self._sites.names[site], self._sites.transforms[site]
        for owner in self._live_in(site):
            # A call leaves nothing in a step that has a rule.
            was_called = any(call.meta == owner for call in self._calls)
            left = was_called and (owner == site or not is_trusted(transform))
            if not harmless or left:
                self._stop(CutFails(f"it sets or reads the state of `{name}`", owner))
            if self._strict and site not in self._sites.touched:
                self._stop(CutFails(f"it reads the settings of `{name}` for some samples only"))

    def _live_in(self, site: int) -> list[int]:
        """Return the sites whose live steps run this one: itself, and those of which it is a step."""
        if site not in self._owners:
            transform = self._sites.transforms[site]
            self._owners[site] = [
                owner
                for owner, cut in self._plan.items()
                if any(owner == site or _runs(step.function, transform) for step in cut.live)
            ]
        return self._owners[site]

    def trace_into(self, site: int, inside: Any, arguments: Arguments) -> Any:
        outer, self._inside = self._inside, site
        if self._first_placeholder(arguments):  # Nothing in it could be cached.
            self._stop(CutFails(f"`{self._sites.names[site]}` follows a live step"))
        if self._undo:
            self._undo.keep(arguments)
        result = inside(*arguments.args, **arguments.kwargs)
        self._inside = outer
        return result

    def _first_placeholder(self, arguments: Arguments) -> ResultRef | None:
        refs = self._placeholders.refs
        return next((refs[id(p)] for p in pieces(arguments, 4) if id(p) in refs), None) if refs else None

    def called(self, site: int, arguments: Arguments) -> Any:
        cut = self._plan.get(site)
        if cut is None or (arguments.joint and not cut.joint):
            self._stop(Uncut(site))
        if cut.at:
            if ref := self._first_placeholder(arguments):
                self._placeholders.refuse(ref.call)
            if self._undo:
                self._undo.keep(arguments)
        if cut.at == len(cut.steps):
            return self.run(cut.cached, arguments)
        if (
            self._placeholders.converted is not None
        ):  # It is replayed after this call, which may edit its input.
            self._placeholders.refuse(self._placeholders.converted)
        if cut.at:
            arguments = cut.cached[-1].hands_on(self.run(cut.cached, arguments))
        value = tuple(arguments) if cut.joint else arguments.args[0]
        self._encoder.keeps_frames = site in self._may_seek
        self._calls.append(make_schema(("call", site, (self._add(value, cut.steps[cut.at]),), 0)))
        self._encoder.keeps_frames = True
        if self._poisoning and self._undo:
            for container in (*arguments.args, *arguments.kwargs.values()):
                if type(container) in (dict, list):
                    self._undo.keep(container)
                    for key in container if type(container) is dict else range(len(container)):
                        container[key] = self._placeholders.make(ResultRef(len(self._calls) - 1, _POISON))
        return self._placeholders.make(ResultRef(len(self._calls) - 1), cut.length, cut.keys)

    def _add(self, value: Any, taker: Step | None) -> Schema:
        try:
            return self._encoder.add(value)
        except Unstorable as error:
            role = f"the input of {taker.name}" if taker else "the sample"
            error.field = f"{error.field} of {role}" if error.field else role
            self._stop(error)
        except ChangedSince as error:
            self._stop(CutFails(f"it changes a {error} after passing it to a transform, and uses it again"))

    def _stop(self, problem: BaseException) -> NoReturn:
        self._problem = self._problem or problem
        raise ResultUsed

    def _checked(self, record: Record) -> Record:
        """Require each result in the sample. One that is not was probably tested, or lost to an `except`."""
        if record.schema not in self._complete:
            landed = {node.meta.call for node in record.schema.walk() if node.tag == "hole"}
            if lost := set(range(len(self._calls))) - landed:
                raise self.uses_result(next(iter(lost)))
            if self._sites.in_memory and get_worker_info():  # It has to send the schema.
                try:
                    pickle.dumps(record.schema)
                except (pickle.PicklingError, AttributeError, TypeError):
                    raise CutFails("it holds a class that no probe does, and that has no name") from None
            self._complete.add(record.schema)
        return record


def _runs(step: Any, transform: Any) -> bool:
    """Return whether a step is `transform`, or a container such as RandomApply with that in it."""
    held = getattr(step, "transforms", None) if is_trusted(step) else None
    return step is transform or any(_runs(child, transform) for child in held or ())
