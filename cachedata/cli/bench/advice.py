"""Where a cached epoch's time goes, and what to change about it."""

from collections.abc import Sequence

from ...dataset.explanation import Explanation
from ...loader.clock import STAGES
from ...loader.stats import EpochRecord
from ..shared import listed

#: A stage that takes less is not worth a change.
_WORTHWHILE = 0.15
NAMES = {
    "start": "starting workers",
    "sampler": "the sampler",
    "dataset": "the dataset's own code",
    "steps": "per-sample steps",
    "kernels": "reading the cache and batched steps",
    "collate_fn": "collate_fn",
    "device": "the way to the device",
}


def shares(records: Sequence[EpochRecord]) -> dict[str, float]:
    """Return each stage's part of the time that the epochs spent waiting, the largest first."""
    seconds = {stage: sum(record.stages[stage] for record in records) for stage in STAGES}
    total = sum(seconds.values()) or 1
    return {stage: seconds[stage] / total for stage in sorted(seconds, key=lambda stage: -seconds[stage])}


def advice(parts: dict[str, float], explanation: Explanation) -> list[str]:
    """Return a change for each stage that takes much of the time. The worker count is the best already."""
    found = (_change(stage, explanation) for stage, part in parts.items() if part >= _WORTHWHILE)
    return list(dict.fromkeys(filter(None, found)))


def _change(stage: str, explanation: Explanation) -> str | None:
    if stage in ("dataset", "steps") and explanation.route == "plain":
        return f"Nothing is cached: {explanation._declined}."
    if stage in ("dataset", "steps") and explanation.route == "recorded":
        if lines := [f"{line} ({share:.0%})" for line, share in explanation._forcing if share >= _WORTHWHILE]:
            return (
                f"These lines need the pixels, so their work is not batched: {listed(lines)}. Use PIL's or "
                "torchvision's calls there, or do that work on the batch."
            )
        return (
            f"The dataset's __getitem__ runs for each sample, since {explanation._unsplit}. Move that into a "
            "transform that it holds, or use more cores."
        )
    if stage == "dataset" and explanation.computed:
        return (
            f"{explanation.computed:,} samples are not stored, and are computed in each epoch. "
            "Raise --max-bytes, pass --path, or make them smaller with --short-side."
        )
    slow = [f"{line.step} ({line.reason})" for line in explanation._lines if line.runs == "per sample"]
    if stage == "steps" and slow:
        return (
            f"These run sample by sample: {listed(slow)}. Use torchvision's own steps in their place, or "
            "move the deterministic ones before the first random step, where they are cached."
        )
    if stage == "kernels" and explanation.encoded and not explanation.compression:
        return f"To fit, {explanation.encoded:,} samples are kept as JPEG. Give the cache more room."
    if stage == "kernels" and explanation.compression:
        option = "--quality" if explanation.quality else "--compression"
        return f"Each read decodes {explanation.compression}. If there is room, leave {option} out."
    return {
        "kernels": "The batched steps gain from more cores or a GPU, and a resize from --short-side.",
        "collate_fn": "Leave collate_fn out if you can: the default lets a batch be made in one piece.",
        "device": "Give the loader resident=True, or a smaller dtype=, to send less to the device.",
    }.get(stage)
