"""A field's kernels, running or put off."""

from ..kernels.primitives import Images, PendingImages
from ..kernels.runner import Runner
from ..kernels.threads import Job


class KernelLaunch:
    """One launch. With `defer` it starts only at `output`, and collation hands on `deferred` instead."""

    def __init__(self, pending: PendingImages, runner: Runner, defer: bool) -> None:
        self._pending, self._runner = pending, runner
        self._started: tuple[Images, list[Job]] | None = None
        if not defer:
            self._started = runner.launch(pending.source, pending.passes)

    @property
    def deferred(self) -> PendingImages | None:
        return None if self._started else self._pending

    def output(self) -> Images:
        """Start the kernels if they were deferred, wait for them, and return the images."""
        self._started = self._started or self._runner.launch(self._pending.source, self._pending.passes)
        images, jobs = self._started
        while jobs:
            jobs[-1].wait()
            jobs.pop()
        return images
