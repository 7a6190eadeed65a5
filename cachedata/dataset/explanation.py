"""What `CachedDataset.explain()` returns."""

import html
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..batching.partial import PartialStore
from ..batching.shared_pipeline import SharedPipeline
from ..builder.mix import Forecast
from ..builder.options import BuildResult, Options, Skipped
from ..builder.recorded import Recorded
from ..errors import printable
from ..records.layout import Store
from ..runtime.sizes import format_bytes
from ..storage.disk import DiskStore
from ..storage.manifest import Manifest
from ..tracing.plan import Plan
from ..tracing.sites import Sites
from ..transforms.steps import steps_of

_SKIPPED_SHOWN = 10
#: Translucent, to suit light and dark themes.
_TINTS = {"cached": "#2e9e5b26", "batched": "#3b82f626", "per sample": "#e8a31726"}
_NOT_ALL_FITS = "Not all fits, so the rest is loaded in each epoch, with the same results"
FOR_LABELS = "apply it to the labels yourself"


class Line(NamedTuple):
    transform: str
    step: str
    runs: Literal["cached", "batched", "per sample", "not stored"]
    reason: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """How each step runs, and why. It prints as a table."""

    _lines: tuple[Line, ...]
    _count: int
    #: The size of the cache.
    nbytes: int
    _declined: str | None = None
    #: "memory", "lmdb" or "zarr". None if nothing is cached.
    backend: str | None = None
    #: The cache's own folder, if it is on disk.
    path: Path | None = None
    compression: str | None = None
    #: The samples that `on_error="skip"` left out: each has `index` (in the source), `file` and `error`.
    skipped: tuple[Skipped, ...] = ()
    #: Whether just one method is cached.
    _only: bool = False
    max_bytes: int | None = None
    #: What the stored images are downscaled to.
    short_side: int | None = None
    #: The samples that are beyond `max_bytes`, and are computed in each epoch. With `only`, calls.
    computed: int = 0
    #: The samples whose images are stored as JPEG, and are decoded in each epoch. If recorded, the images.
    encoded: int = 0
    #: What the stored photographs were re-encoded at.
    quality: int | None = None
    #: On the recorded route, why the dataset is not split.
    _unsplit: str | None = None
    #: There too: the lines of the user's code that need pixels, each with its share of a sample's time.
    _forcing: tuple[tuple[str, float], ...] = ()
    #: What the user should know about the cache's speed.
    _notes: tuple[str, ...] = ()

    @property
    def route(self) -> Literal["split", "recorded", "plain"]:
        """How samples are made: from stored samples, by the dataset's code on stored files, or uncached."""
        return "plain" if self._declined else "recorded" if self._unsplit else "split"

    @property
    def cached(self) -> list[str]:
        """The names of the steps whose result is stored."""
        return [line.step for line in self._lines if line.runs == "cached"]

    @property
    def live(self) -> list[str]:
        """The names of the steps that run in each epoch."""
        return [line.step for line in self._lines if line.runs in ("batched", "per sample")]

    @property
    def not_stored(self) -> list[str]:
        """For an opened cache, the names of the steps that followed the stored ones when it was built."""
        return [line.step for line in self._lines if line.runs == "not stored"]

    def as_dict(self) -> dict[str, Any]:
        """Return the explanation as plain values, ready for JSON."""
        return {
            "route": self.route,
            "samples": self._count,
            "nbytes": self.nbytes,
            "max_bytes": self.max_bytes,
            "computed": self.computed,
            "short_side": self.short_side,
            "encoded": self.encoded,
            "quality": self.quality,
            "backend": self.backend,
            "compression": self.compression,
            "path": self.path and str(self.path),
            "uncached_because": self._declined,
            "unsplit_because": self._unsplit,
            "forcing": [{"line": line, "share": share} for line, share in self._forcing],
            "cached": self.cached,
            "live": self.live,
            "not_stored": self.not_stored,
            "steps": [line._asdict() for line in self._lines],
            "skipped": [entry._asdict() for entry in self.skipped],
        }

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(len(row[column]) for row in rows) for column in range(4)]
        table = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return f"{table}\n{self._summary()}"

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            tint = _TINTS.get(cells[2], "none")
            text = "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells)
            return f'<tr style="background: {tint}">{text}</tr>'

        head, *rows = self._rows()
        body = "".join(row(cells, "td") for cells in rows)
        summary = html.escape(self._summary()).replace("\n", "<br/>")
        return f"<table><thead>{row(head, 'th')}</thead><tbody>{body}</tbody></table><p>{summary}</p>"

    def _rows(self) -> list[tuple[str, ...]]:
        own = ("per sample", "") if self._declined else ("cached", "reading and decoding")
        first = [] if self._only or self._unsplit else [("", "(the dataset)", *own)]
        rows = ("Transform", "Step", "Runs", "Why"), *first, *self._lines
        return [tuple(map(printable, row)) for row in rows]

    def _summary(self) -> str:
        if self._declined:
            return f"{self._count:,} samples, not cached: {printable(self._declined)}\nRoute: plain"
        about, where = ("about ", "once built") if self.backend is None else ("", f"in {self.backend}")
        summary = f"{self._count:,} samples, {about}{format_bytes(self.nbytes)} {where}"
        if self.compression:
            summary += f" ({printable(self.compression)})"
        if self.path:
            summary += f" at {printable(self.path)}"
        if self.encoded and not self.quality:
            what = "loaded images" if self._unsplit else "of them"
            summary += f"\n{about}{self.encoded:,} {what} are kept as JPEG, with the same pixels"
        if self.computed:
            rest = "calls are made" if self._only else "samples are computed"
            summary += (
                f"\nmax_bytes is {format_bytes(self.max_bytes or 0)}, so {about}"
                f"{self.computed:,} {rest} in each epoch, with the same results"
            )
        if self.short_side:
            summary += (
                f"\nshort_side={self.short_side}: larger images are stored downscaled. That changes what a "
                "crop sees, so samples differ from the dataset's"
            )
        if self.quality:
            summary += (
                f"\nquality={self.quality}: photographs are stored re-encoded as JPEG, which is lossy, so "
                "samples differ from the dataset's"
            )
        summary += f"\nRoute: {self.route}" + (f", since {printable(self._unsplit)}" if self._unsplit else "")
        summary += "".join(f"\n{printable(note)}" for note in self._notes)
        return f"{summary}\n{printable(*list_skipped(self.skipped))}" if self.skipped else summary


def list_skipped(skipped: tuple[Skipped, ...]) -> list[str]:
    noun = "samples" if len(skipped) > 1 else "sample"
    lines = [f'on_error="skip" left out {len(skipped):,} unreadable {noun}:']
    for index, file, error in skipped[:_SKIPPED_SHOWN]:
        lines.append(f"  sample {index}{f' ({file})' if file else ''}: {error}")
    if len(skipped) > _SKIPPED_SHOWN:
        lines.append(f"  and {len(skipped) - _SKIPPED_SHOWN:,} more, which explain().skipped lists")
    return lines


def explain_cache(plan: Plan, count: int, store: Store, skipped: list[Skipped]) -> Explanation:
    explanation = Explanation(_lines(plan), count, store.nbytes, backend="memory", skipped=tuple(skipped))
    if isinstance(store, PartialStore):
        explanation, store = replace(explanation, computed=count - store.count), store.stored
    if not isinstance(store, DiskStore):
        return explanation
    manifest = store.manifest
    return replace(explanation, backend=manifest.backend, path=store.folder, compression=manifest.compression)


def with_options(
    explanation: Explanation, options: Options, built: BuildResult, side: int | None
) -> Explanation:
    return replace(
        explanation,
        compression=explanation.compression if explanation.path else options.compression,
        max_bytes=options.max_bytes if built.fitted is None else built.fitted,
        short_side=side,
        encoded=built.encoded,
        quality=options.quality,
    )


def explain_opened(plan: Plan, store: Store | None) -> Explanation:
    """Explain a cache without its source. `plan` has the transform that was passed to `open`, if any."""
    assert isinstance(store, DiskStore)
    manifest, lines = store.manifest, []
    for transform in manifest.transforms:
        lines += [Line(transform["name"], step, "cached", "deterministic") for step in transform["cached"]]
        advice = FOR_LABELS if re.search("target|label", transform["name"]) else "belongs in transform="
        lines += [Line(transform["name"], step, "not stored", advice) for step in transform["live"]]
    skipped = list(map(Skipped._make, manifest.all_skipped))
    explanation = explain_cache(plan, manifest.total - len(skipped), store, skipped)
    return replace(
        explanation,
        _lines=(*lines, *explanation._lines),
        max_bytes=manifest.budget,
        encoded=manifest.encoded or 0,
        quality=manifest.quality,
        short_side=manifest.short_side,
        computed=explanation._count - manifest.length,
    )


def explain_shared(owner: Explanation, pipeline: SharedPipeline) -> Explanation:
    """Explain a dataset on the store of another, which `owner` explains."""
    lines = () if pipeline.cut is None else _lines(Plan({0: pipeline.cut}))
    count, computed = pipeline.length, pipeline.computed
    return replace(owner, _lines=owner._lines + lines, _count=count, skipped=(), computed=computed)


def explain_shared_loads(owner: Explanation, recorded: Recorded, count: int) -> Explanation:
    """Do the same on the recorded route."""
    lines, forcing = _recorded_lines(recorded), recorded.report.forcing
    return replace(owner, _lines=lines, _forcing=forcing, _count=count, skipped=())


def explain_only(method: str, results: Explanation, count: int) -> Explanation:
    """Explain a dataset under `only=`. `results` explains the cache of the method's calls."""
    first = Line("", method, "cached", "named in only=")
    last = Line("", "__getitem__", "per sample", "all the rest runs as written")
    return replace(results, _lines=(first, *results._lines, last), _count=count, _only=True)


def explain_unbuilt(
    plan: Plan, count: int, sizes: Forecast, options: Options, side: int | None
) -> Explanation:
    """Explain a cache that is yet to be built."""
    asked = {name: getattr(options, name) for name in ("compression", "max_bytes", "quality")}
    return Explanation(_lines(plan), count, short_side=side, **asked, **sizes._asdict())


def _lines(plan: Plan) -> tuple[Line, ...]:
    lines = []
    for cut in plan.values():
        steps = zip(cut.steps, cut.reasons, cut.fallback_reasons, strict=True)
        for index, (step, reason, fallback) in enumerate(steps):
            if index < cut.at:
                lines.append(Line(cut.name, step.name, "cached", reason))
            elif fallback:
                lines.append(Line(cut.name, step.name, "per sample", f"{reason}; {fallback}"))
            else:
                lines.append(Line(cut.name, step.name, "batched", reason))
    return tuple(lines)


def _recorded_lines(recorded: Recorded) -> tuple[Line, ...]:
    report = recorded.report
    lines = [Line("", name, "cached", "a load") for name in report.loaders]
    lines += [Line("", name, "cached", "the same under every seed") for name in report.recurring]
    lines.append(Line("", "__getitem__", "per sample", "runs as written"))
    if recorded.recorder.level != "loads":
        lines.append(Line("", "its pixel calls", "batched", "recorded, and run in the kernels"))
    for line, share in report.forcing:
        lines.append(Line("", line, "per sample", f"needs the pixels: {share:.0%} of a sample's time"))
    return tuple(lines)


def explain_recorded(recorded: Recorded, count: int, cause: str, options: Options) -> Explanation:
    max_bytes = options.max_bytes
    report, loads, store = recorded.report, recorded.loads, recorded.loads.results.store
    explanation = Explanation(
        _recorded_lines(recorded),
        count,
        store.nbytes,
        _unsplit=cause,
        _forcing=report.forcing,
        backend="memory",
        compression=options.compression if options.compression == "jpeg" else None,
        encoded=store.encoded,
        max_bytes=max_bytes,
        skipped=tuple(loads.skipped),
        _notes=(_NOT_ALL_FITS,) if store.refused or (max_bytes is not None and not store.count) else (),
    )
    return (
        _in_folder(explanation, loads.folder, loads.manifest)
        if loads.folder and loads.manifest
        else explanation
    )


def explain_loads(folder: Path, manifest: Manifest) -> Explanation:
    """Explain a cache of the recorded route without its dataset."""
    assert manifest.loads is not None
    lines = [Line("", name, "cached", "keyed by content") for name in manifest.loads["functions"]]
    lines.append(Line("", "__getitem__", "not stored", "runs in each epoch, so this cache needs the dataset"))
    explanation = Explanation(tuple(lines), manifest.loads["samples"], 0, _unsplit="the dataset is not split")
    return _in_folder(explanation, folder, manifest)


def _in_folder(explanation: Explanation, folder: Path, manifest: Manifest) -> Explanation:
    return replace(
        explanation,
        nbytes=manifest.nbytes,
        backend=manifest.backend,
        path=folder,
        compression=manifest.compression,
        max_bytes=explanation.max_bytes if manifest.budget is None else manifest.budget,
        encoded=manifest.encoded or 0,
        _notes=() if manifest.budget is None or manifest.recipe.get("whole") else (_NOT_ALL_FITS,),
    )


def explain_declined(dataset: Any, cause: str) -> Explanation:
    sites = Sites(dataset)
    lines = [
        Line(sites.names[site], step.name, "per sample", "the dataset is not split")
        for site in sites.outer
        for step in steps_of(sites.transforms[site])
    ]
    return Explanation(tuple(lines), len(dataset), 0, cause)
