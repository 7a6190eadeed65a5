"""Records the PIL calls of a live step that has no rule, so that its pixel work is batched all the same."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image

from ..kernels.boxes import EncodedImages
from ..kernels.primitives import Images, PendingImages, Window
from ..kernels.runner import Runner
from ..recording.context import Recording
from ..recording.hooks import HookSet
from ..recording.lower import Piece, lower, run
from ..recording.nodes import Node
from ..recording.pil_core import DeferredCore, settle_images
from ..recording.recorder import IMAGE_HOOKS
from ..recording.results import Pixels
from ..transforms.specs import PIL_MODES, InputSpec
from .kernel_launch import KernelLaunch

_HOOKS = HookSet(IMAGE_HOOKS)
#: With fewer pixels than this, PIL computes a call in the time that it takes to record it.
_FEWEST_PIXELS = 96 * 96


@contextmanager
def recording_steps(runner: Runner) -> Iterator[Recording]:
    """Yield a recording. Images that are still put off when it ends get their pixels from PIL."""
    recording = Recording(None, runner=runner)
    with _HOOKS.installed():
        try:
            yield recording
        finally:
            settle_images(recording)


def is_worth_recording(images: Images, spec: InputSpec) -> bool:
    is_large = images.sizes[0] @ images.sizes[1] >= _FEWEST_PIXELS * len(images)
    return spec.type == "pil" and spec.channels in (1, 3) and is_large and bool(images.sizes.all())


def stand_ins(recording: Recording, images: Images, infos: Sequence[dict[Any, Any]]) -> list[Any]:
    if isinstance(images, EncodedImages):
        assert recording.runner is not None
        whole = PendingImages(images, [Window.copy_of(images.sizes, torch.uint8)._replace(planar=False)])
        images = KernelLaunch(whole, recording.runner, defer=False).output()
    buffer, mode, pictures = images.data.numpy(), PIL_MODES[images.channels], []
    for offset, height, width in zip(images.offsets.tolist(), *images.sizes.tolist(), strict=True):
        pixels = Pixels(buffer, offset, height * width * images.channels)
        pictures.append(
            Image.Image()._new(DeferredCore(Node.of_pixels(recording, pixels, mode, (width, height))))
        )
    for picture, info in zip(pictures, infos, strict=False):
        picture.info = info
    return pictures


def computed(values: Sequence[Any], spec: InputSpec, runner: Runner) -> Images | None:
    """Run what was recorded of images with one spec. Return None if they are to be packed as they are."""
    if spec.type != "pil" or not any(type(value._im) is DeferredCore for value in values):
        return None
    pieces = [Piece.of_image(value) for value in values]
    if None in pieces or len({piece and piece.group for piece in pieces}) > 1:
        return None
    return run(lower(list(filter(None, pieces)), planar=False), runner)
