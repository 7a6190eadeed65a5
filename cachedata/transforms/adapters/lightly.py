"""Rules for the steps of lightly's own that its view transforms hold, as SimCLR's and DINO's do."""

from typing import Any

from torchvision import transforms as v1
from torchvision.transforms import v2

from ..batch_rng import BatchRNG
from ..lowering import Lowering
from ..registry import bind
from ..rule import Action, NoRule, never, nothing, register, ruled_class, sometimes
from ..rules.settings import number_range
from ..rules.stencils import pil_blur
from ..specs import InputSpec
from ..steps import steps_of
from . import Adapter, require_tested

#: The checksum of each class's `__call__`, in release 1.6.0.
_TESTED = {
    "GaussianBlur": 0x12D91E56,
    "RandomRotate": 0xE37BE094,
    "RandomRotateDegrees": 0xFE1BE0D3,
    "RandomSolarization": 0x64691CF3,
    "ToTensor": 0x868EDDE7,
}


def _require_tested(step: Any) -> None:
    require_tested([type(step).__call__], [_TESTED[ruled_class(step).__name__]])


def _require_pil(spec: InputSpec) -> None:
    if spec.type != "pil" or spec.channels not in (1, 3):
        raise NoRule("its input is not a PIL image without alpha")


def _chance(step: Any) -> float:
    return number_range([step.prob] * 2)[0]


@register("lightly.transforms.gaussian_blur.GaussianBlur")
def _blur(step: Any, spec: InputSpec) -> Action:
    _require_tested(step)
    _require_pil(spec)
    low, high = number_range(step.sigmas, 0, 1e6)

    def blur(batch: Lowering, rng: BatchRNG) -> None:
        pil_blur(batch, rng.between(low, high), gaussian=True)

    return sometimes(_chance(step), blur)


@register("lightly.transforms.solarize.RandomSolarization")
def _solarize(step: Any, spec: InputSpec) -> Action:
    _require_tested(step)
    _require_pil(spec)
    return bind(v1.RandomSolarize(step.threshold, _chance(step)), spec)


@register("lightly.transforms.rotation.RandomRotate")
def _rotate(step: Any, spec: InputSpec) -> Action:
    _require_tested(step)
    if _chance(step) <= 0:
        return nothing
    return sometimes(_chance(step), bind(v2.RandomRotation(number_range([step.angle] * 2)), spec))


@register("lightly.transforms.rotation.RandomRotateDegrees", holds="transform")
def _rotate_degrees(step: Any, spec: InputSpec) -> Action:
    _require_tested(step)
    return bind(v2.Compose([step.transform]), spec)


@register(
    "lightly.transforms.torchvision_v2_compatibility.ToTensor", free=True, keeps_spec=never, holds="transform"
)
def _to_tensor(step: Any, spec: InputSpec) -> Action:
    _require_tested(step)
    held = [each.function for each in steps_of(step.transform)]
    if [*map(type, held)] != [v2.ToImage, v2.ToDtype]:
        raise NoRule("it holds other steps than ToImage and ToDtype")
    wrap, scale = bind(held[0], spec), bind(held[1], spec._replace(type="image"))

    def convert(batch: Lowering, rng: BatchRNG) -> None:
        wrap(batch, rng)
        scale(batch, rng)

    return convert


ADAPTER = Adapter()
