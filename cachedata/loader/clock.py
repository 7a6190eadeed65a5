"""Shares an epoch's time out among the training loop and the stages that it waits for.

It reads the host's clock only, so it never waits for a device.
"""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from torch.utils.data import default_collate

from ..kernels.runner import Runner

LOOP = "loop"
STAGES = ("start", "sampler", "dataset", "steps", "kernels", "collate_fn", "device")


class Clock:
    """Every moment from `start` to `stop` belongs to one stage, or to the loop."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys((LOOP, *STAGES), 0.0)
        self.samples = self.batches = 0
        self.completed = False
        #: The stage that gets the time in `next()` which no other claims.
        self.making = "kernels"
        self._stage: str | None = None
        self._since = self._longest_step = 0.0

    def start(self, making: str) -> None:
        self.making = making
        self._switch(making)

    def wait(self) -> None:
        """The loop asks for a batch."""
        before = self.seconds[LOOP]
        if self.completed:
            self.stop()
        self._switch(self.making)
        self._longest_step = max(self._longest_step, self.seconds[LOOP] - before)

    def hand_over(self, samples: int, last: bool) -> None:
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
    """Batches recognize `default_collate`, and do its work their own way."""
    return collate if collate is default_collate else partial(clock.timed, "collate_fn", collate)


class TimedRunner(Runner):
    """Tells the waits for kernels from the Python steps between them."""

    def __init__(self, clock: Clock, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._clock = clock

    def share(self, *arguments: Any, **options: Any) -> list[Any]:
        jobs = super().share(*arguments, **options)
        return [_TimedJob(job, self._clock) for job in jobs] if self._clock.making == "steps" else jobs


class _TimedJob:
    def __init__(self, job: Any, clock: Clock) -> None:
        self.wait = partial(clock.timed, "kernels", job.wait)
