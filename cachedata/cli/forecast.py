"""What a build would make of a dataset, from a few of its samples."""

from dataclasses import replace
from typing import Any

from torch.utils.data import Subset

from ..builder import mix
from ..builder.build import planning
from ..builder.options import Options
from ..builder.probing import probe, spread
from ..builder.recorded import build_recorded
from ..dataset.explanation import Explanation, explain_declined, explain_recorded, explain_unbuilt
from ..tracing.plan import Unsplittable

_SAMPLES_RECORDED = 32


def forecast(dataset: Any, options: Options) -> Explanation:
    try:
        with planning(dataset, options.short_side, in_memory=True, quality=options.quality) as planner:
            probe(planner, skip=True)  # A broken file is for the build to report.
            plan = planner.plan()
            sizes = mix.forecast(planner, plan, options)
    except Unsplittable as reason:
        return forecast_unsplit(dataset, reason, options)
    return explain_unbuilt(plan, len(dataset), sizes, options, planner.sites.short_side)


def forecast_unsplit(dataset: Any, reason: Unsplittable, options: Options) -> Explanation:
    """Explain the recorded route, or the plain one. If samples share files, the size is too high."""
    some = Subset(dataset, spread(len(dataset), _SAMPLES_RECORDED))
    recorded = build_recorded(some, replace(options, max_bytes=None, num_workers=0))
    if recorded is None:
        return explain_declined(dataset, f"{reason}. {reason.fix}")
    explanation = explain_recorded(recorded, len(dataset), str(reason), options)
    nbytes, encoded = (
        number * len(dataset) // len(some) for number in (explanation.nbytes, explanation.encoded)
    )
    nbytes = nbytes if options.max_bytes is None else min(nbytes, options.max_bytes)
    return replace(explanation, backend=None, nbytes=nbytes, encoded=encoded)
