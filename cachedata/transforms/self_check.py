"""On a torchvision that is newer than the rules, compares a rule with its step before the first use.

Both run many times on one made-up image, under fixed seeds. If the step has only a few outcomes, the rule
must give each of them. Either way, sizes and pixels must have the same distributions.
"""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision import tv_tensors

from ..kernels.primitives import Images
from ..kernels.runner import run_torch_ops
from ..kernels.stages import pixels_of, stages
from ..runtime import rng
from ..runtime.log import ignoring_errors
from .batch_rng import BatchRNG, sample_keys
from .lowering import Lowering
from .rule import Action, NoRule
from .specs import CLASSES, PIL_MODES, InputSpec

#: The latest release against which the rules are tested.
TESTED = 0, 29
RELEASE = tuple(int(part) for part in torchvision.__version__.split(".")[:2])
IS_NEWER = RELEASE > TESTED

_DRAWS, _AT_ONCE = 384, 32
#: Two such samples of one distribution have a larger Kolmogorov distance once in 60,000 times.
_LARGEST_DISTANCE = 0.175
_FEW_OUTCOMES = 8
#: In grey levels, what a pixel may be off by; and the share of pixels that a warp may take from a neighbour.
_LEVELS, _STRAYS = 2.01, 0.01
_PICKS = np.random.default_rng(0).random((24, 3))
_MOST_KEPT = 1024

_verdicts: dict[tuple[Any, ...], bool] = {}


def require_agreement(step: Any, spec: InputSpec, action: Action) -> None:
    """Raise NoRule unless `action` does what the step does."""
    key = type(step), spec, repr(vars(step))
    if (agrees := _verdicts.get(key)) is None:
        agrees = False
        with ignoring_errors("comparing a rule with its step"), torch.device("cpu"):
            agrees = spec.type not in ("boxes", "keypoints") and _agrees(step, spec, action)
        if len(_verdicts) >= _MOST_KEPT:
            _verdicts.clear()
        _verdicts[key] = agrees
    if not agrees:
        raise NoRule(f"its rule is not shown to match torchvision {torchvision.__version__}")


def _agrees(step: Any, spec: InputSpec, action: Action) -> bool:
    image = _image_for(step, spec)
    theirs, ours = _Outcomes(), _Outcomes()
    with rng.fork_rng(0):
        before = torch.get_rng_state(), random.getstate()
        theirs.add(*_described(step(_as_input(image, spec))))
        draws = not torch.equal(before[0], torch.get_rng_state()) or before[1] != random.getstate()
        for _ in range(_DRAWS - 1 if draws else 0):
            theirs.add(*_described(step(_as_input(image, spec))))
    for kind, pixels in _by_rule(image, spec, action, len(theirs.features)):
        ours.add(kind, pixels)
    level = 1.0 if not theirs.few[0].is_floating_point() else theirs.spread / 255
    return ours.kinds == theirs.kinds and theirs.are_like(ours, _LEVELS * level)


class _Outcomes:
    def __init__(self) -> None:
        self.kinds: set[tuple[str, torch.dtype]] = set()
        self.features: list[list[float]] = []
        #: The distinct images, up to one too many.
        self.few: list[torch.Tensor] = []
        self.spread = 0.0

    def add(self, kind: str, pixels: torch.Tensor) -> None:
        self.kinds.add((kind, pixels.dtype))
        if len(self.few) <= _FEW_OUTCOMES and not any(torch.equal(pixels, other) for other in self.few):
            self.few.append(pixels.clone())
        values = pixels.float().numpy()
        self.spread = max(self.spread, float(np.ptp(values)))
        picked = values[tuple((_PICKS * values.shape).astype(int).T)]
        roughness = abs(np.diff(values)).mean() if values.shape[2] > 1 else 0
        self.features.append([*values.shape, values.mean(), values.std(), roughness, *picked])

    def are_like(self, others: "_Outcomes", tolerance: float) -> bool:
        if len(self.few) <= _FEW_OUTCOMES and len(others.few) <= _FEW_OUTCOMES:
            for images, candidates in (self.few, others.few), (others.few, self.few):
                if not all(any(_is_close(a, b, tolerance) for b in candidates) for a in images):
                    return False
        if len(self.features) == 1:
            return True
        first, second = (np.sort(each.features, axis=0).T for each in (self, others))
        margins = [0] * 3 + [tolerance] * (len(first) - 3)
        return all(
            max(_excess(a, b, margin), _excess(b, a, margin)) <= _LARGEST_DISTANCE
            for a, b, margin in zip(first, second, margins, strict=True)
        )


def _excess(a: np.ndarray, b: np.ndarray, margin: float) -> float:
    """Return how far the distribution function of `a` gets above that of `b`, shifted by the margin."""
    return float((a.searchsorted(a, "right") - b.searchsorted(a + margin, "right")).max()) / len(a)


def _is_close(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> bool:
    return (
        a.shape == b.shape
        and 1 - float(((a.float() - b.float()).abs() <= tolerance).float().mean()) <= _STRAYS
    )


def _image_for(step: Any, spec: InputSpec) -> torch.Tensor:
    """Return noise on a slope, as CHW. It is larger than the step's crop, and not square."""
    side = max(int(np.max(getattr(step, "size", None) or 0)), 32)
    height, width = side + side // 4, side + side // 2 + 1
    noise = np.random.default_rng(0).integers(0, 96, (spec.channels, height, width))
    sloped = noise + 16 + np.linspace(0, 64, height)[:, None] + np.linspace(0, 64, width)
    levels = torch.from_numpy(sloped.astype(np.uint8))
    if spec.dtype == torch.bool:
        return levels > 128
    return (levels / 255 if spec.dtype.is_floating_point else levels).to(spec.dtype)


def _as_input(image: torch.Tensor, spec: InputSpec) -> Any:
    if spec.type not in ("pil", "array"):
        return image.clone().as_subclass(CLASSES[spec.type])
    array = image.permute(1, 2, 0).contiguous().numpy().copy()
    size = array.shape[1::-1]
    return array if spec.type == "array" else Image.frombytes(PIL_MODES[spec.channels], size, array.tobytes())


def _described(result: Any) -> tuple[str, torch.Tensor]:
    if isinstance(result, Image.Image | np.ndarray):
        pixels = torch.from_numpy(np.atleast_3d(np.array(result))).permute(2, 0, 1)
        return "array" if isinstance(result, np.ndarray) else "pil", pixels
    kinds = {torch.Tensor: "tensor", tv_tensors.Image: "image", tv_tensors.Mask: "mask"}
    return kinds[type(result)], result.as_subclass(torch.Tensor)


def _by_rule(
    image: torch.Tensor, spec: InputSpec, action: Action, count: int
) -> Iterator[tuple[str, torch.Tensor]]:
    planar = spec.type not in ("pil", "array")
    data = (image if planar else image.permute(1, 2, 0)).flatten()
    for start in range(0, count, _AT_ONCE):
        zeros = np.zeros(min(_AT_ONCE, count - start), np.int64)
        sizes = np.array(image.shape[1:])[:, None] + zeros
        batch = Lowering(spec, sizes, planar)
        action(batch, BatchRNG(sample_keys(0, start, zeros), 0))
        source = Images(data, zeros, sizes, spec.channels, planar)
        held, out = stages(source, batch.passes(), lambda count, dtype: torch.empty(count, dtype=dtype))
        for stage in held:
            run_torch_ops(stage)
        for index in range(len(out)):
            yield "tensor" if batch.spec.type == "plain" else batch.spec.type, pixels_of(out, index)
