"""Proves a plan: under equal seeds, each probe's record must replay to the dataset's own sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..introspect.randomness import RNGMonitor
from ..introspect.values import digest
from ..records.layout import Record
from ..transforms.adapters import WrappedStep
from ..transforms.steps import Arguments, Chain, Step
from .plan import Plan, Unsplittable, replay_record
from .sites import Sites
from .tracer import Trace, Tracer, trial_seed

_WITHOUT_SPIES = 2


@dataclass
class Proof:
    sites: Sites
    monitor: RNGMonitor
    tracer: Tracer
    plan: Plan

    def check(self, trials: dict[int, tuple[Trace, Trace]], records: dict[int, Record], wary: bool) -> None:
        """Raises Unsplittable."""
        calls = [call for _, traced in trials.values() for call in traced.calls]
        marked = any(step.mark == "stochastic" for step in self.plan.live)
        repeatable = not (marked or wary or any(any(call.used_entropy) for call in calls))
        for index, pair in trials.items():
            for run, trial in enumerate(pair):
                seed, record = trial_seed(index, run), records[index]
                if self._outcome(seed, partial(replay_record, record, self.plan)) == (
                    trial.digest,
                    trial.ending,
                ):
                    continue
                if repeatable and self.tracer.trial(index, seed).digest == trial.digest:
                    raise _differs(index)
                # Seeds do not settle the live steps' results. Given those, the rest must still be right.
                repeatable = False
                if not _fits_results(record, self.plan, trial):
                    raise _differs(index)
        # So far the truth has come from reads with spies in them.
        harmless = [index for index, (trial, _) in trials.items() if not trial.edited_in_place]
        # Without them, a step that we reseed draws from its own generators.
        repeatable &= not any(isinstance(s.function, WrappedStep) for s in self.plan.live)
        for index in harmless[-_WITHOUT_SPIES:] if repeatable else ():
            read = partial(self._outcome, trial_seed(index, 0), partial(self.sites.read, index, None))
            if (truth := read()[0]) != trials[index][0].digest and truth == read()[0]:
                raise _differs(index)

    def _outcome(self, seed: int, make: Callable[[], Any]) -> tuple[Any, bytes | None]:
        with self.monitor.fork_rng(seed):
            try:
                return digest(make()), self.monitor.snapshot()
            except Exception:
                return None, None


class _Recorded(Chain):
    """Answers each call with what it gave in a trial, and checks that it is asked the same."""

    def __init__(self, plan: Plan, trial: Trace) -> None:
        super().__init__()
        self._calls = iter([(call, plan[call.site].at) for call in trial.calls if plan[call.site].live])

    def run(self, steps: Sequence[Step], arguments: Arguments) -> Any:
        call, at = next(self._calls)
        if call.values[at].digest not in (
            None,
            digest(tuple(arguments) if call.joint else arguments.args[0]),
        ):
            raise LookupError
        return call.result


def _fits_results(record: Record, plan: Plan, trial: Trace) -> bool:
    try:
        return digest(replay_record(record, plan, _Recorded(plan, trial))) == digest(trial.sample)
    except (LookupError, StopIteration, TypeError, ValueError):
        return False


def _differs(index: int) -> Unsplittable:
    return Unsplittable(
        f"sample {index} differs from one read to the next, or when its transform runs later",
        "Make the dataset's own code depend on the index alone, and keep all that varies in one transform.",
    )
