"""A field's kernels, running or put off."""

from ..kernels.primitives import Images, PendingImages
from ..kernels.runner import Runner
from ..kernels.threads import Job


class Run:
    """With `defer`, they start only if `output` is asked for. Collation hands on the recipe instead."""

    def __init__(self, recipe: PendingImages, runner: Runner, defer: bool) -> None:
        self._recipe, self._runner = recipe, runner
        self._started: tuple[Images, list[Job]] | None = None
        if not defer:
            self._started = runner.launch(recipe.source, recipe.passes)

    @property
    def deferred(self) -> PendingImages | None:
        return None if self._started else self._recipe

    def output(self) -> Images:
        """Waited for."""
        self._started = self._started or self._runner.launch(self._recipe.source, self._recipe.passes)
        images, jobs = self._started
        while jobs:
            jobs[-1].wait()
            jobs.pop()
        return images
