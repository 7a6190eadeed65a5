"""Rules for the steps of open_clip's own that `image_transform` returns."""

from typing import Any

import torch
from torchvision import transforms as v1

from ..registry import bind
from ..rule import Action, NoRule, never, nothing, register, ruled_class
from ..rules.conversions import to_tensor
from ..rules.settings import number_range
from ..specs import PIL_MODES, InputSpec
from . import Adapter, require_tested

#: The checksum of each class's `__call__`, in release 4.3.0.
_TESTED = {
    "MaybeConvertMode": 0xA0C4A982,
    "MaybeToTensor": 0xDD1F3F96,
    "color_jitter": 0x1F7C1D54,
    "gray_scale": 0x1F7C1D54,
}


def _require_tested(step: Any) -> None:
    require_tested([type(step).__call__], [_TESTED[ruled_class(step).__name__]])


@register("open_clip.transform.MaybeConvertMode")
def _convert_mode(step: Any, spec: InputSpec) -> Action:
    _require_tested(step)
    if spec.type == "pil" and step.mode != PIL_MODES[spec.channels]:
        raise NoRule("it changes the image's mode")
    return nothing


@register("open_clip.transform.MaybeToTensor", free=True, keeps_spec=never)
def _maybe_to_tensor(step: Any, spec: InputSpec) -> Action:
    _require_tested(step)
    if not spec.is_tensor:
        return to_tensor(step, spec)
    return nothing if spec.dtype.is_floating_point else bind(v1.ConvertImageDtype(torch.float32), spec)


@register("open_clip.transform.color_jitter", "open_clip.transform.gray_scale", holds="transf")
def _sometimes(step: Any, spec: InputSpec) -> Action:
    _require_tested(step)
    return bind(v1.RandomApply([step.transf], number_range([step.p] * 2)[0]), spec)


ADAPTER = Adapter()
