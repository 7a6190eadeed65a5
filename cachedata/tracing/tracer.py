"""Watches the whole pipeline run on one sample, step by step."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from ..introspect.code_checks import is_guarded
from ..introspect.naming import name_sample, sample_error
from ..introspect.randomness import EntropyTrace, RNGMonitor, TorchDraws
from ..introspect.values import Undo, digest, is_unread, pieces
from ..records.encode import ChangedSince, Encoder, Unstorable
from ..runtime.log import ignoring_errors
from ..transforms.batched import BadBatchedStep, Batched, as_batched, refusing_training_mode
from ..transforms.registry import is_trusted
from ..transforms.specs import Spec, keyword_spec, spec_of
from ..transforms.steps import Arguments, Chain, Step, steps_of
from .batched_steps import mixes_samples
from .plan import Unsplittable, UnstorableSample
from .shortfalls import MAKE_STORABLE, cannot_store
from .sites import FileWatcher, Sites

_ONLY_CALL = "Make the dataset only call its transform."


class _Nested(BaseException):
    """A step was handed the working copy, and called a proxy."""


class _Opaque(Exception):
    """A sample can be neither compared nor stored."""


@dataclass
class Seen:
    """A value, before or after a step."""

    #: None if it could not be looked at.
    digest: Any
    spec: Spec | None
    #: What storing it would take; None if it cannot be stored.
    nbytes: int | None
    #: The field that cannot be stored, and what it is.
    unstorable: tuple[str, str] | None = None


@dataclass
class Call:
    site: int
    joint: bool
    #: The sites whose results, or parts of them, were among this call's arguments.
    follows: set[int]
    #: The input, then each step's output. The other lists have an entry for each step.
    values: list[Seen]
    drew: list[bool] = field(default_factory=list)
    used_entropy: list[bool] = field(default_factory=list)
    #: What `TorchDraws` noted.
    torch_draws: list[list[int]] = field(default_factory=list)
    result: Any = None
    #: The positions of the batched steps whose result for one sample depends on the others.
    mixing: set[int] = field(default_factory=set)
    #: Whether it has come to a step that draws or is marked stochastic, or takes the result of one.
    is_random: bool = False
    is_guarded: bool = False


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)
    sample: Any = None
    digest: Any = None
    #: The generators' states at the end.
    ending: bytes = b""
    #: Whose own code drew or reseeded, outside the transforms: the dataset's (None), or a site's inside.
    inline_draws: list[int | None] = field(default_factory=list)
    #: What `TorchDraws` noted outside the transforms.
    torch_draws: list[int] = field(default_factory=list)
    edited_in_place: bool = False


class _ThreadState(threading.local):
    """The slow detectors, while they are on. Only the thread that switched them on can switch them off."""

    def __init__(self) -> None:
        self.detectors = ExitStack()
        self.closely = False


class Tracer(Chain):
    def __init__(self, sites: Sites, monitor: RNGMonitor) -> None:
        super().__init__()
        self.files: FileWatcher | None = None
        self._sites = sites
        self._monitor = monitor
        self._undo = Undo()
        self._entropy = EntropyTrace()
        self._torch = TorchDraws()
        self._touched: set[int] = set()
        self._thread = _ThreadState()
        #: By id: the batched steps that have been tried, and whether each mixes samples.
        self._mixing: dict[int, bool] = {}

    def trace(self, index: int, seed: int, entropy: bool = False) -> Trace:
        """Trace one read. Leave `entropy` off in a first run, where lazy imports ask for some."""
        self._trace = trace = Trace()
        self._finds_entropy = entropy
        self._inside: int | None = None
        self._in_step = False
        self._torch.take()
        self._touched.clear()  # Between reads it is we who look.
        with self._monitor.fork_rng(seed):
            self._state = self._monitor.snapshot(), self._entropy.count
            try:
                with self._watching(closely=True):
                    trace.sample = self._sites.read(index, self, self.files)
                trace.digest = self._digest(index, trace.sample)
            except _Opaque as error:
                raise UnstorableSample(str(error), MAKE_STORABLE) from None
            except BadBatchedStep:
                raise
            except _Nested:
                raise Unsplittable("one of its transforms calls another", _ONLY_CALL, self._inside) from None
            except Exception as error:
                step = self.blame(error)
                suspect = self._sites.traced_into or self._sites.wide or (step is None and not trace.calls)
                if suspect and self._loads_without_proxies(index):
                    cause = f"it fails when a proxy takes its transform's place ({error})"
                    raise Unsplittable(cause, _ONLY_CALL, self._inside) from None
                raise sample_error(self._sites.dataset, index, step, error, skippable=step is None) from error
            finally:
                trace.edited_in_place = self._undo.restore()
            self._note_inline_draws()
            trace.ending = self._state[0]
        self._sites.touched |= self._touched
        return trace

    def _digest(self, index: int, sample: Any) -> Any:
        try:
            return digest(sample)
        except Exception:
            try:
                Encoder().add(sample)
            except Unstorable as error:
                error.field = f"{error.field} of the sample" if error.field else "the sample"
                raise _Opaque(cannot_store(error, name_sample(self._sites.dataset, index))) from None
            raise

    @contextmanager
    def _watching(self, closely: bool) -> Iterator[None]:
        """Switch the slow detectors on for the user's code. On ours they would double a probe's cost."""
        before = self._thread.closely
        self._switch(closely)
        try:
            yield
        finally:
            self._switch(before)

    def _switch(self, closely: bool) -> None:
        self._thread.detectors.close()
        self._thread.closely = closely
        if closely:
            self._thread.detectors.enter_context(self._torch)
            if self._finds_entropy:
                self._thread.detectors.enter_context(self._entropy)

    def _loads_without_proxies(self, index: int) -> bool:
        with ignoring_errors("reading a failed sample without proxies"):
            self._sites.read(index, None)
            return bool(self._sites.in_use)
        return False

    def call(self, step: Step, arguments: Arguments) -> Any:
        if self.files:
            self.files.owner = self._call.site, len(self._call.drew)  # A live step's files are not sources.
        self._in_step = True
        self._call.is_random |= step.mark == "stochastic"
        whole = None if self._call.is_random else as_batched(step.function)
        try:
            with (
                refusing_training_mode(whole) if whole else nullcontext(),
                self._watching(closely=not is_trusted(step.function)),
            ):
                result = super().call(step, arguments)
        finally:
            self._in_step = False
            if self.files:
                self.files.owner = None
        drew, used_entropy = self._since()
        if whole and not (drew or used_entropy) and self._mixes(step, whole, arguments):
            self._call.mixing.add(len(self._call.drew))
        self._call.drew.append(drew)
        self._call.used_entropy.append(used_entropy)
        self._call.torch_draws.append(self._torch.take())
        self._live |= drew and step.mark != "deterministic"
        self._call.is_random |= self._live or used_entropy
        if self._live:  # It will not be stored.
            spec = _joint_spec(step.hands_on(result)) if step.passes else spec_of(result)
            self._call.values.append(Seen(None, spec, None))
        else:
            see, value = (_see_joint, step.hands_on(result)) if step.passes else (_see, result)
            self._call.values.append(see(value, self._sites.in_memory))
        return result

    def _mixes(self, step: Step, whole: Batched, arguments: Arguments) -> bool:
        if id(step.function) not in self._mixing:
            with self._monitor.fork_rng(0):
                self._mixing[id(step.function)] = mixes_samples(whole, arguments)
        return self._mixing[id(step.function)]

    def touched(self, site: int, harmless: bool) -> None:
        """Note the site. The real steps are running, so the dataset may do as it likes with them."""
        self._touched.add(site)

    def trace_into(self, site: int, inside: Any, arguments: Arguments) -> Any:
        self._note_inline_draws()
        if self._sites.wide and not set(map(id, arguments.args)).isdisjoint(map(id, self._sites.holders)):
            raise _Nested  # It is a method of the dataset in all but name.
        self._undo.keep(arguments)
        outer, self._inside = self._inside, site
        result = inside(*arguments.args, **arguments.kwargs)
        self._note_inline_draws()
        self._inside = outer
        return result

    def called(self, site: int, arguments: Arguments) -> Any:
        with self._watching(closely=False):
            return self._called(site, arguments)

    def _called(self, site: int, arguments: Arguments) -> Any:
        trace = self._trace
        self._note_inline_draws()
        given = {id(piece) for piece in pieces(arguments, 4) if not _is_interned(piece)}
        follows = {call.site for call in trace.calls if not given.isdisjoint(map(id, pieces(call.result)))}
        self._undo.keep(arguments)
        in_memory = self._sites.in_memory
        seen = _see_joint(arguments, in_memory) if arguments.joint else _see(arguments.args[0], in_memory)
        self._live = False
        self._call = call = Call(site, arguments.joint, follows, [seen])
        call.is_guarded = is_guarded(sys._getframe(), Sites.read.__code__)
        call.is_random = any(other.is_random for other in trace.calls if other.site in follows)
        call.result = self.run(steps_of(self._sites.transforms[site], arguments.joint), arguments)
        trace.calls.append(call)
        return call.result

    def _note_inline_draws(self) -> None:
        if self._in_step:
            raise _Nested
        self._trace.torch_draws += self._torch.take()
        if any(self._since()):
            self._trace.inline_draws.append(self._inside)

    def _since(self) -> tuple[bool, bool]:
        """Return whether a generator moved, and whether entropy was asked for, since the last call."""
        before, self._state = self._state, (self._monitor.snapshot(), self._entropy.count)
        return before[0] != self._state[0], before[1] != self._state[1]


def _is_interned(value: Any) -> bool:
    """Return whether equal values of this sort are one object, wherever they come from."""
    return isinstance(value, int | Enum | None) or (type(value) is tuple and not value)


def _see_joint(arguments: Arguments, in_memory: bool) -> Seen:
    return replace(_see(tuple(arguments), in_memory), spec=_joint_spec(arguments))


def _joint_spec(arguments: Arguments) -> Spec | None:
    if arguments.kwargs:
        return None if arguments.args else keyword_spec(arguments.kwargs)
    return spec_of(arguments.args)


def _see(value: Any, in_memory: bool) -> Seen:
    if unread := [piece for piece in pieces(value) if is_unread(piece)]:
        return Seen(None, spec_of(value), sum(i.width * i.height * len(i.getbands()) for i in unread))
    encoder = Encoder(in_memory=in_memory)
    try:
        nbytes = len(encoder.finish([encoder.add(value)]).data)
    except ChangedSince:
        nbytes = None
    except Unstorable as error:
        field = f"{error.field} of the result" if error.field else "the result"
        seen = Seen(None, None, None, (field, error.what))
        with ignoring_errors("looking at a value that cannot be stored"):
            seen.digest, seen.spec = digest(value), spec_of(value)
        return seen
    return Seen(digest(value), spec_of(value), nbytes)


def trace_seed(index: int, run: int) -> int:
    return 3 * index + run
