"""Records, as one call each, the functions on PIL images that would otherwise look at their pixels."""

from collections.abc import Callable
from functools import partial
from typing import Any

from PIL import Image, ImageEnhance, ImageFilter, ImageStat

from ..introspect.hooks import Hook
from ..kernels.inplace_ops import Op
from ..kernels.primitives import Border
from . import steps
from .context import current
from .lower import Piece, array_of
from .nodes import CHANNELS, Core, Node, image_of
from .pil_core import DeferredCore, node_of
from .results import Pixels
from .steps import Step

_BORDERS = {"edge": Border.EDGE, "reflect": Border.REFLECT, "symmetric": Border.SYMMETRIC}
#: Gives a function's steps for the image's node and the other arguments, or None if it has none.
_Describer = Callable[..., tuple[Step, ...] | None]


def _as_one_call(name: str, describe: _Describer, keeps_info: bool = False, is_cheap: bool = True) -> Hook:
    def handler(original: Callable[..., Any], image: Any, *arguments: Any, **keywords: Any) -> Any:
        node = node_of(image) if current() and not keywords else None
        if node and node.mode in ("L", "RGB") and (lowered := describe(node, *arguments)):
            arguments = tuple(list(each) if type(each) is list else each for each in arguments)
            size, margins = node.size, lowered[0].numbers
            if lowered[0].kind[0] is steps.pad:
                size = size[0] + margins[1] + margins[3], size[1] + margins[0] + margins[2]
            replay = partial(_replay, original, arguments)
            if made := node.derive(
                name.partition(":")[2], arguments, replay, lowered, size, is_cheap=is_cheap
            ):
                return DeferredCore(made).image_like(image if keeps_info else Image.Image())
        return original(image, *arguments, **keywords)

    return Hook(name, handler)


def _replay(function: Callable[..., Any], arguments: tuple[Any, ...], core: Core) -> Core:
    result = function(image_of(core), *arguments)
    # One that came from an array may still read that array's memory.
    return result.im.copy() if result.readonly else result.im


def _hue(node: Node, factor: Any) -> tuple[Step, ...] | None:
    fits = node.mode == "RGB" and isinstance(factor, int | float) and -0.5 <= factor <= 0.5
    return (steps.colouring(Op.HUE, float(factor)),) if fits else None


def _grey(node: Node, channels: Any) -> tuple[Step, ...] | None:
    return (steps.colouring(Op.GREY),) if node.mode == "RGB" and channels == 3 else None


def _pad(node: Node, padding: Any, fill: Any, mode: Any) -> tuple[Step, ...] | None:
    sides = [padding] if type(padding) is int else padding
    if mode not in _BORDERS or type(fill) is not int or type(sides) not in (list, tuple):
        return None
    if len(sides) not in (1, 2, 4) or not all(
        type(side) is int and 0 <= side < min(node.size) for side in sides
    ):
        return None
    left, top, right, bottom = (sides * 4)[:4]
    return (Step((steps.pad, _BORDERS[mode], (0,)), (top, left, bottom, right)),)


def _blur(node: Node, sides: Any, sigmas: Any) -> tuple[Step, ...] | None:
    if not all(type(pair) in (list, tuple) and len(pair) == 2 for pair in (sides, sigmas)):
        return None
    for side, sigma, length in zip(sides, sigmas, node.size, strict=True):
        if type(side) is not int or side % 2 == 0 or not 0 <= side // 2 < length:
            return None
        if type(sigma) not in (int, float) or not sigma > 1e-30:
            return None
    return (Step((steps.blur, (sides[1] // 2, sides[0] // 2)), (float(sigmas[1]), float(sigmas[0]))),)


def _autocontrast(
    node: Node, cutoff: Any, ignore: Any, mask: Any, keeps_tone: Any
) -> tuple[Step, ...] | None:
    is_plain = not cutoff and ignore is None and mask is None and not keeps_tone
    return (steps.colouring(Op.AUTOCONTRAST),) if is_plain else None


def _equalize(node: Node, mask: Any) -> tuple[Step, ...] | None:
    return (steps.colouring(Op.EQUALIZE),) if mask is None else None


def _grey_of(core: Core) -> Core:
    return core.convert("L").convert(core.mode)


def _mean_of(core: Core) -> Core:
    mean = int(ImageStat.Stat(image_of(core.convert("L"))).mean[0] + 0.5)
    return Image.core.fill("L", core.size, mean).convert(core.mode)


def _smoothed(core: Core) -> Core:
    return core.filter(*ImageFilter.SMOOTH.filterargs)


def _enhancer(cls: type, tag: Any, degenerate: Callable[[Core], Core], modes: tuple[str, ...]) -> Hook:
    """Put off an ImageEnhance's degenerate image. A blend with it then is one step."""

    def handler(original: Callable[..., None], enhancer: Any, image: Any) -> None:
        node = node_of(image) if current() else None
        if node is None or node.mode not in modes or min(node.size) < 3 or "transparency" in image.info:
            return original(enhancer, image)
        made = Node(node.recording, node, degenerate, node.mode, node.size)
        made.tag = tag
        enhancer.image = image
        enhancer.degenerate = DeferredCore(made).image_like(Image.Image() if tag == Op.CONTRAST else image)
        if tag == Op.SATURATION:
            enhancer.intermediate_mode = "L"

    return Hook(f"PIL.ImageEnhance:{cls.__name__}.__init__", handler)


def _as_array(original: Callable[..., Any], image: Any) -> Any:
    """Serve numpy without PIL: from the cache if that has the pixels, and else by the kernels if they may.

    They may be a level off only for colours. One channel may hold labels.
    """
    recording = current()
    node = node_of(image) if recording else None
    if recording is None or node is None or (chain := node.chain()) is None:
        return original(image)
    base, lowered = chain
    if all(step.kind[0] is steps.crop for step in lowered):
        array = recording.forcing(base.raw_pixels).data.reshape(*base.size[::-1], -1)
        for _, (top, left, height, width) in lowered:
            array = array[top : top + height, left : left + width]
        data = recording.forcing(array.tobytes)
    elif recording.runner is not None and (node.mode == "RGB" or all(map(steps.is_exact, lowered))):
        data = recording.forcing(array_of, Piece.of(node), recording.runner).tobytes()
        image._im.node = Node.of_pixels(recording, Pixels.of(data), node.mode, node.size)
        image._im.node.palette = node.palette
    else:
        return original(image)
    shape = (*node.size[::-1], 3) if CHANNELS[node.mode] == 3 else node.size[::-1]
    return {"version": 3, "data": data, "shape": shape, "typestr": "|u1"}


_TORCHVISION = "torchvision.transforms._functional_pil"
HOOKS = [
    _as_one_call(f"{_TORCHVISION}:adjust_hue", _hue),
    _as_one_call(f"{_TORCHVISION}:to_grayscale", _grey),
    _as_one_call(f"{_TORCHVISION}:pad", _pad),
    _as_one_call("torchvision.transforms.functional:gaussian_blur", _blur, is_cheap=False),
    _as_one_call(
        "torchvision.transforms.v2.functional._misc:_gaussian_blur_image_pil", _blur, is_cheap=False
    ),
    _as_one_call("PIL.ImageOps:autocontrast", _autocontrast, keeps_info=True),
    _as_one_call("PIL.ImageOps:equalize", _equalize, keeps_info=True),
    _enhancer(ImageEnhance.Color, Op.SATURATION, _grey_of, ("RGB",)),
    _enhancer(ImageEnhance.Contrast, Op.CONTRAST, _mean_of, ("L", "RGB")),
    _enhancer(ImageEnhance.Sharpness, "sharpen", _smoothed, ("L", "RGB")),
    Hook("PIL.Image:Image.__array_interface__.fget", _as_array),
]
