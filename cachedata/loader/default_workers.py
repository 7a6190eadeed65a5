"""How many workers run the user's code when `num_workers` is not given. Batches do not depend on it."""

import time
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from ..batching.pipeline import Pipeline
from ..builder.fingerprint.state_walk import take_snapshot
from ..composition.composition import Composition
from ..introspect.bytecode import code_names
from ..introspect.code_checks import READING, keeps_state, library_functions, running
from ..introspect.handles import first_handle
from ..introspect.objects import MOST_ITEMS, reachable
from ..introspect.randomness import has_generators, reads_worker_seed
from ..introspect.values import digest
from ..runtime import machine, rng
from ..runtime.log import ignoring_errors
from ..runtime.processes import can_fork
from ..transforms.adapters import adapters_for

#: An epoch whose Python takes fewer seconds than this would spend longer on starting workers.
_WORTH_WORKERS = 0.25
_MOST_WORKERS = 16
_CALLING = "__call__", "forward"

#: The seconds that the user's code takes for a sample, or 0 if it has to run in this process.
_seconds: WeakKeyDictionary[Pipeline, float] = WeakKeyDictionary()
_states: "WeakKeyDictionary[Pipeline, _State]" = WeakKeyDictionary()


class _State:
    """What the user's code reads, as forked workers have it. Large containers count only as a whole."""

    def __init__(self, pipeline: Pipeline, collate_fn: Any) -> None:
        roots = [*drawers(pipeline), collate_fn]
        self.collate_fn, libraries = collate_fn, [f for root in roots for f in library_functions(root)]
        held = list(reachable(roots, libraries))
        unseeded = [g for obj in held for adapter in adapters_for(type(obj)) for g in adapter.unseeded(obj)]
        #: Whether the code keeps nothing that workers would lose or reseed, and cannot tell them apart.
        self.suits_workers = not (
            any(keeps_state(root, (*READING, *_CALLING)) for root in roots)
            or any("get_worker_info" in code_names(code) for code in running(roots, (*READING, *_CALLING)))
            or any(hasattr(type(obj), "__next__") for obj in held)
            or has_generators(roots, unseeded)
        )
        roots += [pipeline.source] if isinstance(pipeline, Composition) else []
        containers = (obj for obj in reachable(roots) if issubclass(type(obj), list | tuple | dict | set))
        large = [container for container in containers if len(container) > MOST_ITEMS]
        self._snapshot = take_snapshot([("dataset", root) for root in roots], large)

    def has_changed(self) -> bool:
        snapshot = self._snapshot
        return snapshot.quick_check() or any(each.get() is not each.value for each in snapshot.stopped)


def default_workers(pipeline: Pipeline, samples: int, collate_fn: Any) -> int:
    if not pipeline.runs_python or (cores := machine.cores()) < 2 or not can_fork():
        return 0
    seconds = _seconds_a_sample(pipeline) * samples
    if seconds < _WORTH_WORKERS:
        return 0
    with ignoring_errors("noting what the user's code reads"):
        state = _states.get(pipeline)
        if state is None or state.collate_fn is not collate_fn or state.has_changed():
            state = _states[pipeline] = _State(pipeline, collate_fn)
        return min(cores, _MOST_WORKERS, 1 + int(seconds / _WORTH_WORKERS)) if state.suits_workers else 0
    return 0


def change_check(pipeline: Pipeline) -> Callable[[], bool]:
    """Return a test of whether the program has changed something since `default_workers` was last asked."""
    return _states[pipeline].has_changed


def drawers(pipeline: Pipeline) -> list[Any]:
    """Return what may draw in an epoch."""
    if isinstance(pipeline, Composition):
        return [drawer for member in pipeline.pipelines for drawer in drawers(member)]
    # A sample beyond a budget may have to run as written. A frozen step must draw as it did in the build.
    as_written = pipeline.partial and not pipeline.plan.freezes_randomness
    steps = [step.function for step in pipeline.plan.live]
    return [pipeline.source] if as_written or not pipeline.store else steps


def forbid_workers(pipeline: Pipeline) -> None:
    _seconds[pipeline] = 0


def _seconds_a_sample(pipeline: Pipeline) -> float:
    if pipeline not in _seconds:
        _seconds[pipeline] = 0
        with ignoring_errors("timing the user's code"):
            _seconds[pipeline] = _measure(pipeline)
    return _seconds[pipeline]


def _measure(pipeline: Pipeline) -> float:
    if isinstance(pipeline, Composition):
        if not pipeline.is_recorded or pipeline.may_write:
            return 0
        around = running([pipeline.source], READING, pipeline.members)
        is_free = not reads_worker_seed(around) and (pipeline.only_selects or _is_repeatable(pipeline))
        return min(map(_seconds_a_sample, pipeline.pipelines)) if is_free else 0
    if recorder := pipeline.recorder:
        return recorder.seconds if recorder.may_use_workers else 0
    steps = [step.function for step in pipeline.plan.live]
    if pipeline.store is None or pipeline.partial or pipeline.has_batched_steps or first_handle(steps):
        return 0
    if keeps_state(steps, _CALLING) or reads_worker_seed(running(steps, _CALLING)):
        return 0
    start = time.perf_counter()
    if not _is_repeatable(pipeline, steps):
        return 0
    return (time.perf_counter() - start) / 8  # That was two samples, most of whose work goes to the kernels.


def _is_repeatable(pipeline: Pipeline, steps: list[Any] | None = None) -> bool:
    """Return whether the global generators settle a sample. Workers would reseed any other."""
    if has_generators(steps or [pipeline.source]):
        return False
    digests = []
    for _ in range(2):
        with rng.fork_rng(0):
            digests.append(digest(pipeline.sample(0)))
    return digests[0] == digests[1]
