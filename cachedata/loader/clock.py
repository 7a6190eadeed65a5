"""Timing of an epoch's stages. It reads the host's clock only, so it never waits for a device."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from types import SimpleNamespace
from typing import Any

from torch.utils.data import default_collate

from ..kernels.buffers import BufferPool
from ..kernels.runner import Runner

LOOP = "loop"
STAGES = ("start", "sampler", "dataset", "steps", "kernels", "collate_fn", "device")


class Clock:
    """A stopwatch that gives every moment from `start` to `stop` to one stage, or to the training loop."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys((LOOP, *STAGES), 0.0)
        self.samples = self.batches = 0
        self.completed = False
        #: The stage that gets the time in `next()` which no other claims.
        self.default_stage = "kernels"
        self._stage: str | None = None
        self._since = self._longest_step = 0.0

    def start(self, default_stage: str) -> None:
        self.default_stage = default_stage
        self._switch(default_stage)

    def wait(self) -> None:
        """Note that the loop asks for a batch."""
        before = self.seconds[LOOP]
        if self.completed:
            self.stop()
        self._switch(self.default_stage)
        self._longest_step = max(self._longest_step, self.seconds[LOOP] - before)

    def deliver(self, samples: int, last: bool) -> None:
        self.samples += samples
        self.batches += 1
        self.completed = last
        self._switch(LOOP)

    def stop(self) -> None:
        if self._stage == LOOP and self.batches > 1:
            # Frameworks come back to an iterator only after validating, which is no part of its last step.
            self._since = max(self._since, perf_counter() - self._longest_step)
        self._switch(None)

    def timed(self, stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._stage is None:
            return function(*arguments)
        outer = self._switch(stage)
        try:
            return function(*arguments)
        finally:
            self._switch(outer)

    def _switch(self, stage: str | None) -> str | None:
        now, before = perf_counter(), self._stage
        if before is not None:
            self.seconds[before] += now - self._since
        self._stage, self._since = stage, now
        return before


def timed_collate(collate: Callable[..., Any], clock: Clock) -> Callable[..., Any]:
    """Time `collate`, unless it is `default_collate`, which batches recognize and do their own way."""
    return collate if collate is default_collate else partial(clock.timed, "collate_fn", collate)


class TimedRunner(Runner):
    """A runner that times the waits for kernels apart from the Python steps between them."""

    def __init__(self, clock: Clock, buffers: BufferPool, cores: int, defers: bool) -> None:
        super().__init__(buffers, cores, defers)
        self._clock = clock

    def share(self, work: Callable[[int, int], None], count: int, parts: int) -> list[Any]:
        jobs = super().share(work, count, parts)
        if self._clock.default_stage != "steps":
            return jobs
        return [SimpleNamespace(wait=partial(self._clock.timed, "kernels", job.wait)) for job in jobs]
