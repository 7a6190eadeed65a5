"""`loader.stats`: how long epochs take, and whether training waits for data."""

import weakref
from collections.abc import Callable
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from ..batching.pipeline import Pipeline
from ..errors import printable
from .clock import LOOP, STAGES, Clock
from .state import LoaderState

#: If waiting takes less than this share of an epoch, a faster loader would hardly show.
_WAITING = 0.1
_ROWS = 10
_CAUSES = {
    "start": ("starting the workers", "Pass persistent_workers=True."),
    "sampler": ("the sampler", "It runs inside next(), so draw its whole order at once."),
    "dataset": ("the dataset's own code", "Cache it if it is not, or raise num_workers from {workers}."),
    "steps": (
        "the per-sample steps",
        "Raise num_workers from {workers}, or see explain() for why they run so.",
    ),
    "kernels": (
        "the batched kernels",
        "They read the cache and augment, and would gain from more cores or a GPU.",
    ),
    "collate_fn": ("collate_fn", "Raise num_workers from {workers}, or use the default collation."),
    "device": ("the way to the device", "Try resident=True, or a larger prefetch_factor."),
}


@dataclass(frozen=True)
class EpochRecord:
    epoch: int
    #: From the first `next()` to the end of the loop's last step.
    seconds: float
    samples: int
    batches: int
    #: The part of `seconds` that the loop spent waiting for data, and that again by stage.
    wait_seconds: float
    stages: dict[str, float]
    #: False if it was cut short, or is still under way.
    completed: bool
    #: Whether it began in the middle, from a loaded state.
    resumed: bool


class Stats:
    """A loader's timings, as a table and a verdict. Reading them resets nothing and waits for no device."""

    def __init__(self) -> None:
        #: What it took to build or find the cache. No epoch includes that.
        self.build_seconds = 0.0
        self._clocks: list[tuple[Clock, int, bool]] = []
        self._steps: list[str] = []
        self._workers, self._partial = 0, False
        # Weak, so that keeping the figures does not keep the cache.
        self._loader_state: Callable[[], LoaderState | None] | None = None

    @property
    def epochs(self) -> list[EpochRecord]:
        """One record for each epoch that has begun."""
        return [_record(*entry) for entry in self._clocks]

    @property
    def mean_epoch_seconds(self) -> float | None:
        """The mean of the completed epochs, or None. A resumed one counts only until there is a whole one."""
        whole = _whole(self.epochs)
        return fmean(record.seconds for record in whole) if whole else None

    def as_dict(self, epochs: bool = False) -> dict[str, Any]:
        """Return flat numbers, as loggers want them. With `epochs`, add the records as "records"."""
        records = self.epochs
        numbers: dict[str, Any] = {
            "epochs": len(records),
            "completed_epochs": sum(record.completed for record in records),
            "build_seconds": self.build_seconds,
        }
        for name in ("samples", "seconds", "wait_seconds"):
            numbers[name] = sum(getattr(record, name) for record in records)
        numbers |= {f"wait_seconds_{stage}": sum(r.stages[stage] for r in records) for stage in STAGES}
        if records:
            numbers["last_epoch_seconds"] = records[-1].seconds
            numbers["last_epoch_wait_seconds"] = records[-1].wait_seconds
        if (mean := self.mean_epoch_seconds) is not None:
            numbers["mean_epoch_seconds"] = mean
        return {**numbers, "records": list(map(asdict, records))} if epochs else numbers

    def __repr__(self) -> str:
        records, build = self.epochs, f"The cache took {self.build_seconds:.2f} s to build or find."
        lines = [build] if self.build_seconds else []
        if not records:
            note = "No epoch has run on this loader. One that accelerate puts in its place reports nothing."
            return "\n".join([note, *lines])
        table = [f"{'Epoch':>5}  {'Seconds':>8}  {'Samples':>10}  {'Waiting':>7}"]
        if len(records) > _ROWS:
            table.append(f"  ... {len(records) - _ROWS:,} earlier")
        for r in records[-_ROWS:]:
            notes = ("  resumed" if r.resumed else "") + ("" if r.completed else "  cut short, or under way")
            table.append(f"{r.epoch:5}  {r.seconds:8.2f}  {r.samples:10,}  {_share([r]):7.0%}{notes}")
        if (mean := self.mean_epoch_seconds) is not None:
            lines.insert(0, f"A completed epoch takes {mean:.2f} s on average.")
        # The first epoch loads the kernels.
        return "\n".join([*table, *lines, self._verdict(_whole(records[1:]) or records)])

    def _verdict(self, records: list[EpochRecord]) -> str:
        share = _share(records)
        if share < _WAITING:
            return f"Training is not waiting on data: loading takes {share:.0%} of its time."
        stage = max(STAGES, key=lambda stage: sum(record.stages[stage] for record in records))
        cause, advice = _CAUSES[stage]
        if stage == "dataset" and self._partial:
            cause, advice = "the samples beyond max_bytes", "Raise max_bytes, or see if short_side suits."
        if stage == "steps" and self._steps:
            cause += f" ({printable(', '.join(self._steps))})"
        advice = advice.format(workers=self._workers)
        return f"Training is waiting on data for {share:.0%} of its time, mostly on {cause}.\n{advice}"

    def _add(self, clock: Clock, epoch: int, resumed: bool) -> None:
        if not clock.batches and (clock, epoch, resumed) not in self._clocks[-1:]:  # Again after Ctrl-C.
            self._clocks.append((clock, epoch, resumed))

    def _describe(self, pipeline: Pipeline | None, workers: int) -> None:
        cuts = pipeline.plan.values() if pipeline else ()
        live = (pair for cut in cuts for pair in zip(cut.live, cut.fallback_reasons[cut.at :], strict=True))
        self._steps, self._workers = [step.name for step, reason in live if reason], workers
        self._partial = bool(pipeline and pipeline.partial)

    def _loader_state_for(self, dataset: Any) -> LoaderState:
        """Return the state to share, so that a loader that is rebuilt from another goes on from its epoch."""
        loader_state = self._loader_state and self._loader_state()
        if loader_state is None:
            self._follow(loader_state := LoaderState(dataset))
        return loader_state if loader_state.dataset is dataset else LoaderState(dataset)

    def _follow(self, loader_state: LoaderState) -> None:
        self._loader_state = weakref.ref(loader_state)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loader_state": None}


def _record(clock: Clock, epoch: int, resumed: bool) -> EpochRecord:
    stages = {stage: clock.seconds[stage] for stage in STAGES}
    wait = sum(stages.values())
    seconds = wait + clock.seconds[LOOP]
    return EpochRecord(epoch, seconds, clock.samples, clock.batches, wait, stages, clock.completed, resumed)


def _whole(records: list[EpochRecord]) -> list[EpochRecord]:
    completed = [record for record in records if record.completed]
    return [record for record in completed if not record.resumed] or completed


def _share(records: list[EpochRecord]) -> float:
    return sum(record.wait_seconds for record in records) / (sum(record.seconds for record in records) or 1)
