"""What `CachedDataset.explain()` returns."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .machine import format_bytes
from .split.plan import Plan
from .split.sites import Sites
from .split.steps import steps_of


class Line(NamedTuple):
    transform: str
    step: str
    runs: Literal["cached", "batched", "per sample"]
    reason: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """How each step runs, and why. It prints as a table."""

    _lines: tuple[Line, ...]
    _count: int
    #: The size of the cache.
    nbytes: int
    _declined: str | None = None

    @property
    def cached(self) -> list[str]:
        """The names of the steps whose result is stored."""
        return [line.step for line in self._lines if line.runs == "cached"]

    @property
    def live(self) -> list[str]:
        """The names of the steps that run in each epoch."""
        return [line.step for line in self._lines if line.runs != "cached"]

    def __repr__(self) -> str:
        loading = ("per sample", "") if self._declined else ("cached", "reading and decoding")
        rows = [("Transform", "Step", "Runs", "Why"), ("", "(the dataset)", *loading), *self._lines]
        widths = [max(len(row[column]) for row in rows) for column in range(4)]
        table = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        if self._declined:
            return f"{table}\n{self._count:,} samples, not cached: {self._declined}"
        return f"{table}\n{self._count:,} samples, {format_bytes(self.nbytes)} in memory"


def explain_plan(plan: Plan, count: int, nbytes: int) -> Explanation:
    lines = []
    for cut in plan.values():
        for place, (step, reason, obstacle) in enumerate(
            zip(cut.steps, cut.reasons, cut.obstacles, strict=True)
        ):
            if place < cut.at:
                lines.append(Line(cut.name, step.name, "cached", reason))
            elif obstacle:
                lines.append(Line(cut.name, step.name, "per sample", f"{reason}; {obstacle}"))
            else:
                lines.append(Line(cut.name, step.name, "batched", reason))
    return Explanation(tuple(lines), count, nbytes)


def explain_declined(dataset: Any, cause: str) -> Explanation:
    sites = Sites(dataset)
    lines = [
        Line(name, step.name, "per sample", "the dataset is not split")
        for name, transform in zip(sites.names, sites.transforms, strict=True)
        for step in steps_of(transform)
    ]
    return Explanation(tuple(lines), len(dataset), 0, cause)
