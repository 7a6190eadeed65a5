"""Runs cached `batched` steps on whole batches, though a dataset gives one sample at a time.

A read that comes to such a step leaves its arguments here and ends. When a batch of those has been through
the step, each sample is read again and finds its result. So the dataset's code runs as it is written.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from ..introspect.randomness import RNGMonitor
from ..introspect.tree import Tree
from ..introspect.values import digest
from ..runtime.log import ignoring_errors, log_ignored
from ..transforms.batched import CPU, BadBatchedStep, Batched, as_batched
from ..transforms.stacking import copied
from ..transforms.steps import Arguments, Step
from .plan import Plan

BATCH_SIZE = 32
_FAILED = object()


class Waiting(BaseException):
    """A read has ended at a batched step, and is to be repeated after `BatchedCalls.run`."""


class _Call(NamedTuple):
    sample: int
    step: Step
    arguments: Arguments
    digest: Any


def cached_batched_steps(plan: Plan) -> list[Step]:
    return [step for cut in plan.values() for step in cut.cached if as_batched(step.function)]


def build_device() -> torch.device:
    """Return where cached batched steps run. A forked worker cannot use its parent's GPU."""
    if get_worker_info() is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return CPU


class BatchedCalls:
    """The calls that one batch of samples makes to cached batched steps, and their results."""

    def __init__(self, plan: Plan, monitor: RNGMonitor) -> None:
        self._monitor = monitor
        self._frozen = {id(cut.steps[position]) for cut in plan.values() for position in cut.frozen}
        self._waiting: list[_Call] = []
        #: By sample: the calls that have been run, each with its result.
        self._answered: dict[int, list[tuple[_Call, Any]]] = {}
        #: A sample that gave a step other arguments when it was read again.
        self.unrepeatable: int | None = None

    def result(
        self, index: int, number: int, step: Step, arguments: Arguments, alone: Callable[[], Any]
    ) -> Any:
        """Return the result of a read's `number`th call, or raise Waiting. `alone` runs a batch of one."""
        answered = self._answered.get(index, [])
        if number >= len(answered):
            if all(call.sample != index for call in self._waiting):  # A bare `except:` may have gone on.
                self._waiting.append(_Call(index, step, copied(arguments), digest(arguments)))
            raise Waiting
        call, result = answered[number]
        if call.step is not step or call.digest != digest(arguments):
            self.unrepeatable = index
            return alone()
        return alone() if result is _FAILED else copied(result)

    def run(self) -> None:
        waiting, self._waiting = self._waiting, []
        for key in dict.fromkeys(id(call.step) for call in waiting):
            calls = [call for call in waiting if id(call.step) == key]
            with self._monitor.fork_rng(calls[0].sample) if key in self._frozen else nullcontext():
                results = _results(calls)
            for call, result in zip(calls, results, strict=True):
                self._answered.setdefault(call.sample, []).append((call, result))


def _results(calls: list[_Call]) -> list[Any]:
    """Halve a batch that fails: it may not fit in memory, or hold a sample that has an error to report."""
    step = as_batched(calls[0].step.function)
    assert step is not None
    try:
        return step.each([copied(call.arguments) for call in calls], build_device())
    except BadBatchedStep:
        raise
    except Exception:
        log_ignored(f"running {calls[0].step.name} on a batch of {len(calls)}")
    half = len(calls) // 2
    return _results(calls[:half]) + _results(calls[half:]) if half else [_FAILED]


def mixes_samples(step: Batched, arguments: Arguments) -> bool:
    """Return whether a sample's result depends on its neighbour. Batches of one shape round alike."""
    parts = Tree(arguments, lambda leaf: hasattr(leaf, "dtype") and hasattr(leaf, "shape"))
    with ignoring_errors("giving a batched step another sample beside a probe"):
        other = parts.unflatten(map(_altered, parts.leaves))
        firsts = [step.each([copied(arguments), copied(second)], CPU)[0] for second in (arguments, other)]
        return digest(firsts[0]) != digest(firsts[1])
    return False


def _altered(array: Any) -> Any:
    """Return other values of the same type. Whole numbers stay in range, since they may be indices."""
    if "bool" in str(array.dtype):
        return array
    return array // 2 if "int" in str(array.dtype) else array * 2 + 1
