"""Watches the whole pipeline run on one sample, step by step."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from ..augment.kinds import Kind, kind_of
from ..naming import sample_error
from ..store.encode import ChangedSince, Encoder, Unstorable
from .detect import Watch
from .entropy import EntropyTrace
from .marks import mark_of
from .plan import Unsplittable
from .sites import Sites
from .steps import Arguments, Chain, Step, steps_of
from .values import Undo, digest, is_unread


@dataclass
class Seen:
    """A value, before or after a step."""

    #: None if it could not be looked at.
    digest: Any
    kind: Kind | None
    #: What storing it would take; None if it cannot be stored.
    nbytes: int | None


@dataclass
class Call:
    site: int
    joint: bool
    #: The site whose result was this call's argument.
    follows: int | None
    #: The input, then each step's output. The other lists have an entry for each step.
    values: list[Seen]
    drew: list[bool] = field(default_factory=list)
    used_entropy: list[bool] = field(default_factory=list)
    result: Any = None


@dataclass
class Trial:
    calls: list[Call] = field(default_factory=list)
    sample: Any = None
    digest: Any = None
    #: The generators' states at the end.
    ending: bytes = b""
    #: Whether the dataset's own code, outside the transforms, drew or reseeded.
    inline_draws: bool = False
    edited_in_place: bool = False


class Survey(Chain):
    def __init__(self, sites: Sites, watch: Watch) -> None:
        super().__init__()
        self._sites = sites
        self._watch = watch
        self._undo = Undo()
        self._entropy = EntropyTrace()
        self._touched: set[int] = set()

    def steps(self, site: int, joint: bool) -> tuple[Step, ...]:
        transform = self._sites.transforms[site]
        return (Step(transform, mark_of(transform)),) if joint else tuple(steps_of(transform))

    def trial(self, index: int, seed: int, trace: bool = False) -> Trial:
        """`trace` also looks for entropy. Leave it off in a first run, where lazy imports ask for some."""
        self._trial = trial = Trial()
        self._touched.clear()  # Between reads it is we who look.
        with self._watch.borrowed(seed):
            self._state = self._watch.snapshot(), self._entropy.count
            try:
                with self._entropy if trace else nullcontext():
                    trial.sample = self._sites.read(index, self)
                trial.digest = digest(trial.sample)
            except Exception as error:
                step = self.blame(error)
                if step is None and not trial.calls and self._loads_without_spies(index):
                    cause = f"it fails when a stand-in takes its transform's place ({error})"
                    raise Unsplittable(cause, "Make the dataset only call its transform.") from None
                raise sample_error(self._sites.dataset, index, step, error, skippable=step is None) from error
            finally:
                trial.edited_in_place = self._undo.restore()
            trial.inline_draws |= any(self._since())
            trial.ending = self._state[0]
        self._sites.touched |= self._touched
        return trial

    def _loads_without_spies(self, index: int) -> bool:
        try:
            self._sites.read(index, None)
        except Exception:
            return False
        return bool(self._sites.transforms)

    def call(self, step: Step, arguments: Arguments) -> Any:
        opens = self._sites.opens or SimpleNamespace()
        opens.owner = self._call.site, len(self._call.drew)  # If it stays live, its files are no sources.
        try:
            result = super().call(step, arguments)
        finally:
            opens.owner = None
        drew, used_entropy = self._since()
        self._call.drew.append(drew)
        self._call.used_entropy.append(used_entropy)
        self._call.values.append(_see(result))
        return result

    def touched(self, site: int, harmless: bool) -> None:
        """The real steps are running, so the dataset may do as it likes with them."""
        self._touched.add(site)

    def called(self, site: int, arguments: Arguments) -> Any:
        trial = self._trial
        trial.inline_draws |= any(self._since())
        value = tuple(arguments) if arguments.joint else arguments.args[0]
        follows = [call.site for call in trial.calls if call.result is value and kind_of(value)]
        self._undo.keep(arguments)
        self._call = call = Call(site, arguments.joint, follows[-1] if follows else None, [_see(value)])
        call.result = self.run(self.steps(site, arguments.joint), arguments)
        trial.calls.append(call)
        return call.result

    def _since(self) -> tuple[bool, bool]:
        """Whether a generator moved, and whether entropy was asked for, since this was last called."""
        before, self._state = self._state, (self._watch.snapshot(), self._entropy.count)
        return before[0] != self._state[0], before[1] != self._state[1]


def _see(value: Any) -> Seen:
    if is_unread(value):
        return Seen(None, kind_of(value), value.width * value.height * len(value.getbands()))
    encoder = Encoder()
    try:
        nbytes = len(encoder.finish([encoder.add(value)]).data)
    except (Unstorable, ChangedSince):
        nbytes = None
    return Seen(digest(value), kind_of(value), nbytes)


def trial_seed(index: int, run: int) -> int:
    return 3 * index + run
