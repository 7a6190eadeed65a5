"""Proves a plan: under equal seeds, each probe's record must replay to the dataset's own sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..introspect.randomness import RNGMonitor
from ..introspect.values import digest
from ..records.layout import Record
from ..runtime.log import ignoring_errors
from ..transforms.adapters import PipelineStep, WrappedStep
from ..transforms.steps import Arguments, Chain, Step
from .plan import Plan, Unsplittable, replay_record
from .sites import Sites
from .tracer import Trace, Tracer, trace_seed

#: How many probes are read once more, with the real transforms in place of proxies.
_WITHOUT_PROXIES = 2


@dataclass
class Proof:
    sites: Sites
    monitor: RNGMonitor
    tracer: Tracer
    plan: Plan

    def check(self, traces: dict[int, tuple[Trace, Trace]], records: dict[int, Record], wary: bool) -> None:
        """Raise Unsplittable unless each record replays to the sample of both of its traces."""
        calls = [call for _, traced in traces.values() for call in traced.calls]
        marked = any(step.mark == "stochastic" for step in self.plan.live)
        marked |= any(isinstance(s.function, PipelineStep) and s.function.is_random for s in self.plan.live)
        repeatable = not (marked or wary or any(any(call.used_entropy) for call in calls))
        repeatable &= not self.monitor.contended
        for index, pair in traces.items():
            for run, trace in enumerate(pair):
                seed, record = trace_seed(index, run), records[index]
                replayed = self._outcome(seed, partial(replay_record, record, self.plan))
                if replayed == (trace.digest, trace.ending):
                    continue
                if repeatable and self.tracer.trace(index, seed).digest == trace.digest:
                    raise _differs(index)
                # Seeds do not settle the live steps' results. Given those, the rest must still be right.
                repeatable = False
                if not _fits_results(record, self.plan, trace):
                    raise _differs(index)
        # So far the truth has come from reads with proxies in them.
        harmless = [index for index, (trace, _) in traces.items() if not trace.edited_in_place]
        # Without them, a step that we reseed draws from its own generators.
        if not repeatable or any(isinstance(step.function, WrappedStep) for step in self.plan.live):
            return
        for index in harmless[-_WITHOUT_PROXIES:]:
            read = partial(self._outcome, trace_seed(index, 0), partial(self.sites.read, index, None))
            if (truth := read()[0]) != traces[index][0].digest and truth == read()[0]:
                raise _differs(index)

    def _outcome(self, seed: int, make: Callable[[], Any]) -> tuple[Any, bytes | None]:
        with ignoring_errors("proving the plan"), self.monitor.fork_rng(seed):
            return digest(make()), self.monitor.snapshot()
        return None, None


class _Recorded(Chain):
    """A chain that answers each call with what it gave in a trace, and checks that it is asked the same."""

    def __init__(self, plan: Plan, trace: Trace) -> None:
        super().__init__()
        self._calls = iter([(call, plan[call.site].at) for call in trace.calls if plan[call.site].live])

    def run(self, steps: Sequence[Step], arguments: Arguments) -> Any:
        call, at = next(self._calls)
        given = digest(tuple(arguments) if call.joint else arguments.args[0])
        if call.values[at].digest not in (None, given):
            raise LookupError
        return call.result


def _fits_results(record: Record, plan: Plan, trace: Trace) -> bool:
    try:
        return digest(replay_record(record, plan, _Recorded(plan, trace))) == digest(trace.sample)
    except (LookupError, StopIteration, TypeError, ValueError):
        return False


def _differs(index: int) -> Unsplittable:
    return Unsplittable(
        f"sample {index} differs from one read to the next, or when its transform runs later",
        "Make the dataset's own code depend on the index alone, and keep all that varies in one transform.",
    )
