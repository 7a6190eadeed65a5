"""Rules for the steps that go by boxes, or change nothing else."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from ..batch_rng import BatchRNG
from ..lowering import Lowering
from ..points import Points
from ..rule import Action, NoRule, nothing, register
from ..specs import InputSpec
from .settings import number_range, require_image

#: Since torchvision 0.23.
_NEWER = [getattr(v2, name) for name in ("SetClampingMode", "ClampKeyPoints") if hasattr(v2, name)]


@register(v2.ClampBoundingBoxes, v2.ConvertBoundingBoxFormat, *_NEWER, targets=True)
def _clean_up(step: Any, spec: InputSpec) -> Action:
    def change(batch: Any, rng: BatchRNG) -> None:
        batch.call(step)

    return change if spec.type in ("boxes", "keypoints") else nothing


class _Crops(NamedTuple):
    #: The samples that are not left as they are.
    chosen: np.ndarray
    corner: np.ndarray
    size: np.ndarray


@register(v2.RandomIoUCrop, targets=True, needs_boxes=True, frames=False)
def _iou_crop(step: Any, spec: InputSpec) -> Action:
    require_image(spec)
    scales, trials = number_range((step.min_scale, step.max_scale), 0, 1), step.trials
    ratios, options = number_range((step.min_aspect_ratio, step.max_aspect_ratio)), np.array(step.options)
    if type(trials) is not int or trials < 1 or options.ndim != 1 or not (options >= 1).any():
        raise NoRule("it has no trials, or no option that leaves an image as it is")

    def draw(batch: Points, rng: BatchRNG) -> _Crops:
        crops = _Crops(batch.among(False), 0 * batch.size, batch.size.copy())
        rows, turn = np.flatnonzero(batch.among()), 0
        boxes = dict(zip(rows.tolist(), batch.map(_corners), strict=True))
        while len(rows):
            own = BatchRNG(rng.keys[rows], rng.stream).of(turn)
            least = options[own.of("option").below(len(options))]
            corners, sizes, fits = _trials(batch.size[:, rows], scales, ratios, own.uniform(4 * trials))
            for n in np.flatnonzero(least < 1).tolist():
                row, corner, size = rows[n], corners[..., n], sizes[..., n]
                if (good := fits[:, n] & (_best_overlaps(boxes[row], corner, size) >= least[n])).any():
                    crops.chosen[row], first = True, good.argmax()
                    crops.corner[:, row], crops.size[:, row] = corner[:, first], size[:, first]
            rows, turn = rows[(least < 1) & ~crops.chosen[rows]], turn + 1
        return crops

    def crop(batch: Lowering, rng: BatchRNG) -> None:
        # RandomOrder calls a step several times, for other samples.
        key = rng.stream, batch.among().tobytes()
        if isinstance(batch, Points) and spec.type == "boxes":
            batch.shared[key] = draw(batch, rng)
        chosen, corner, size = batch.shared[key]
        with batch.only(chosen):
            if isinstance(batch, Points) and spec.type == "boxes":
                batch.call(_cropped, corner=corner, size=size)
            else:
                batch.crop(corner, size)

    return crop


def _trials(sides: np.ndarray, scales: Any, ratios: Any, numbers: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return corners and sizes as [2, trial, batch], in float32 arithmetic, and which have a fit shape."""
    shares, places = numbers.astype(np.float32).reshape(2, 2, -1, sides.shape[1])
    whole = sides[:, None].astype(np.float32)
    sizes = np.trunc(whole * (scales[0] + (scales[1] - scales[0]) * shares))
    ratio = sizes[1].astype(np.float64) / sizes[0].clip(1)
    fits = sizes.all(axis=0) & (ratios[0] <= ratio) & (ratio <= ratios[1])
    return ((whole - sizes) * places).astype(np.int64), sizes.astype(np.int64), fits


def _corners(boxes: Any) -> np.ndarray:
    """Return [(first corner, last corner, centre), (y, x), box, 1]."""
    xyxy = F.convert_bounding_box_format(boxes.as_subclass(torch.Tensor), boxes.format, "XYXY")
    first, last = xyxy.T.split(2)
    return np.array([each.double().numpy() for each in (first, last, 0.5 * (first + last))])[:, ::-1, :, None]


def _holds_centres(boxes: np.ndarray, corner: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return [box, crop], for crops that are [2, crop]."""
    return ((corner[:, None] < boxes[2]) & (boxes[2] < (corner + size)[:, None])).all(axis=0)


def _best_overlaps(boxes: np.ndarray, corner: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return each crop's highest IoU with a box whose centre it holds, or NaN if there is none."""
    first, last, _ = boxes
    shared = (np.minimum(last, (corner + size)[:, None]) - np.maximum(first, corner[:, None])).clip(0).prod(0)
    with np.errstate(invalid="ignore"):
        overlaps = shared / ((last - first).prod(axis=0) + size.prod(axis=0) - shared)
    return np.fmax.reduce(overlaps, initial=np.nan, where=_holds_centres(boxes, corner, size))


def _cropped(boxes: Any, corner: list[int], size: list[int]) -> Any:
    """Crop boxes. Those whose centre is lost become zeros, for SanitizeBoundingBoxes to drop."""
    held = _holds_centres(_corners(boxes), np.array(corner)[:, None], np.array(size)[:, None])
    result = F.crop(boxes, *corner, *size)
    result[torch.from_numpy(~held[:, 0])] = 0
    return result
