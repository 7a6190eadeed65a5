"""A field's kernels, running or put off."""

from ..kernels.primitives import Images, Recipe
from ..kernels.runner import Runner
from ..kernels.threads import Job


class Run:
    """With `last`, the passes end in a stack of tensors, and a runner that defers leaves them as a Recipe."""

    def __init__(self, recipe: Recipe, runner: Runner, last: bool) -> None:
        self._recipe, self._runner = recipe, runner
        self._started: tuple[Images, list[Job]] | None = None
        if not (last and runner.defers):
            self._started = runner.launch(recipe.source, recipe.passes)

    @property
    def deferred(self) -> Recipe | None:
        return None if self._started else self._recipe

    def output(self) -> Images:
        """Waited for."""
        self._started = self._started or self._runner.launch(self._recipe.source, self._recipe.passes)
        images, jobs = self._started
        while jobs:
            jobs[-1].wait()
            jobs.pop()
        return images
