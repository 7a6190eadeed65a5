"""The stand-in for the pixels of a PIL image.

An image that is put off is an ordinary `Image` of its ordinary class, whose `im` is a `DeferredCore`. So all
of PIL's Python code runs as ever, with its checks, its `info` and its palettes, and only the calls into C are
recorded. Only the functions that are known to do no more than call its methods are given the stand-in: any
other code that asks for `im` gets the real pixels.
"""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..introspect.hooks import Hook
from ..kernels.inplace_ops import Op
from ..kernels.primitives import Filter
from . import steps
from .context import Recording, current, unrecorded
from .nodes import CHANNELS, Core, Node, Palette, palette_of
from .steps import Step

_new_core, _filled_core = Image.core.new, Image.core.fill
_FILTERS = {
    Image.Resampling.NEAREST: Filter.NEAREST_PIL,
    Image.Resampling.BILINEAR: Filter.BILINEAR,
    Image.Resampling.BICUBIC: Filter.BICUBIC,
    Image.Resampling.LANCZOS: Filter.LANCZOS,
    Image.Resampling.BOX: Filter.BOX,
    Image.Resampling.HAMMING: Filter.HAMMING,
}
_WARPS = {0: "nearest", 2: "bilinear", 3: "bicubic"}
_FLIPS = {Image.Transpose.FLIP_LEFT_RIGHT: (1,), Image.Transpose.FLIP_TOP_BOTTOM: (0,), 3: (0, 1)}
#: For the other transpositions: whether the source's x runs backwards, and whether its y does.
_TURNS = {
    Image.Transpose.ROTATE_90: (True, False),
    Image.Transpose.ROTATE_270: (False, True),
    Image.Transpose.TRANSPOSE: (False, False),
    Image.Transpose.TRANSVERSE: (True, True),
}
#: Methods without a kernel, whose results can be cached if they recur.
_PURE = frozenset(
    {"reduce", "filter", "expand", "rankfilter", "modefilter", "unsharp_mask", "convert_matrix"}
)
#: The kernels keep positions in float32, and PIL has limits of its own.
_LONGEST_SIDE = 1 << 14


class DeferredCore:
    """It is one of three: `node` describes it; it is all of one `colour`; or it has become `real`."""

    __slots__ = "colour", "mode", "node", "palette", "real", "recording", "size"
    readonly = 0
    colour: Any
    palette: Palette | None

    def __init__(self, node: Node) -> None:
        self.node: Node | None = node
        self.recording, self.mode, self.size = node.recording, node.mode, node.size
        self.real: Core = None

    @classmethod
    def filled(cls, recording: Recording, mode: str, size: tuple[int, int], pixel: Core) -> "DeferredCore":
        """`pixel` is a core of one pixel, with the colour and the palette."""
        core = cls.__new__(cls)
        core.recording, core.mode, core.size, core.node, core.real = recording, mode, size, None, None
        core.colour, core.palette = pixel.getpixel((0, 0)), palette_of(pixel) if mode == "P" else None
        return core

    def image_like(self, model: Any) -> Image.Image:
        """Return its image, with the palette and the `info` of `model`."""
        return model._new(self)

    def force(self) -> Core:
        if self.real is None:
            if self.node is None:
                self.real = _filled(self.mode, self.size, self.colour, self.palette)
            else:
                self.real, self.node = self.recording.forcing(self.node.compute), None
        return self.real

    def __getattr__(self, name: str) -> Any:
        if name in _PURE and self.node is not None:
            return lambda *arguments: self._call(name, arguments, None)
        return getattr(self.force(), name)

    def _call(
        self, name: str, arguments: tuple[Any, ...], lowered: Any, telling: int | None = None, **more: Any
    ) -> Core:
        """If the first `telling` arguments imply the others, those alone name the call."""
        replay = methodcaller(name, *(tuple(each) if type(each) is list else each for each in arguments))
        node = self.node and self.node.derive(name, arguments[:telling], replay, lowered, **more)
        return DeferredCore(node) if node else replay(self.force())

    @property
    def bands(self) -> int:
        return Image.getmodebands(self.mode)

    @property
    def _is_blank(self) -> bool:
        return self.node is None and self.real is None

    def pixel_access(self, readonly: int = 0) -> Any:
        return _PixelAccess(self, readonly) if self.real is None else self.real.pixel_access(readonly)

    def copy(self) -> Core:
        return DeferredCore(self.node) if self.node else self.force().copy()

    def crop(self, box: tuple[int, int, int, int]) -> Core:
        size = box[2] - box[0], box[3] - box[1]
        lowered = steps.placing(self.size, box, (0,)) if _fits(size) else None
        return self._call("crop", (box,), lowered, size=size, is_cheap=True)

    def resize(self, size: Any, resample: Any, box: Any) -> Core:
        if not _fits(size):
            return self.force().resize(size, resample, box)
        size, lowered, is_whole = (int(size[0]), int(size[1])), None, tuple(box) == (0, 0, *self.size)
        if resample in _FILTERS and is_whole:
            lowered = (Step((steps.resize, _FILTERS[resample]), size[::-1]),)
        return self._call("resize", (size, resample, tuple(box)), lowered, 2 if is_whole else 3, size=size)

    def transpose(self, method: Any) -> Core:
        if method in _FLIPS:
            lowered = tuple(Step((steps.flip, axis)) for axis in _FLIPS[method])
            return self._call("transpose", (method,), lowered, is_cheap=True)
        if method not in _TURNS:
            return self.force().transpose(method)
        (width, height), (x_back, y_back) = self.size, _TURNS[method]
        matrix = 0, 1 - 2 * x_back, width * x_back, 1 - 2 * y_back, 0, height * y_back
        turn = Step((steps.warp, "nearest", (0,) * self.bands, True), (width, height, *matrix))
        return self._call("transpose", (method,), (turn,) if _fits(self.size) else None, size=(height, width))

    def convert(self, mode: str, *more: Any) -> Core:
        lowered: tuple[Step, ...] | None = None
        if (self.mode, mode) == ("RGB", "L"):
            lowered = steps.colouring(Op.GREY), Step((steps.pick, (0,)))
        elif (self.mode, mode) == ("L", "RGB"):
            lowered = (Step((steps.pick, (0, 0, 0))),)
        elif mode in ("P", "PA"):  # It would bring a palette of its own.
            return self.force().convert(mode, *more)
        # Files of an odd mode are too rare for a survey, and all of them are converted.
        is_loaded = self.node is not None and self.node.key == self.node.base().key and mode == "RGB"
        core = self._call("convert", (mode, *more), lowered, mode=mode, always_recurs=is_loaded)
        if type(core) is DeferredCore and core.node and self.node and self.node.steps and mode == "RGB":
            _fold_grey(core.node, self.node)
        return core

    def getband(self, band: int) -> Core:
        if self.mode != "RGB" or band not in range(3):
            return self.force().getband(band)
        return self._call("getband", (band,), (Step((steps.pick, (band,))),), mode="L", is_cheap=True)

    def point(self, table: Any, mode: str | None) -> Core:
        lowered = None
        if self.mode in ("L", "RGB") and mode in (None, self.mode) and len(table) == 256 * self.bands:
            levels = np.array(table)
            if levels.dtype == np.int64 and levels.min() >= -(2**31) and levels.max() < 2**31:
                lowered = (Step((steps.lookup,), levels.clip(0, 255).astype(np.uint8)),)
        return self._call("point", (table, mode), lowered, is_cheap=lowered is not None)

    def gaussian_blur(self, radii: Any) -> Core:
        return self._blur("gaussian_blur", radii)

    def box_blur(self, radii: Any) -> Core:
        return self._blur("box_blur", radii)

    def _blur(self, name: str, radii: Any) -> Core:
        lowered = None
        if self.mode != "P" and _are_numbers(radii, 2) and 0 <= min(radii) <= max(radii) < _LONGEST_SIDE:
            lowered = (Step((steps.box_blur, name == "gaussian_blur"), (float(radii[1]), float(radii[0]))),)
        return self._call(name, (radii,), lowered)

    def _with_palette(self) -> Core:
        """Return a core that has this one's palette, without computing any pixel."""
        if self.real is not None or self.mode != "P":
            return (
                self.force() if self.mode not in CHANNELS or self.real is not None else _new_core("L", (1, 1))
            )
        return _filled("P", (1, 1), 0, self.node.palette if self.node else self.palette)

    def getpalettemode(self) -> str:
        return self._with_palette().getpalettemode()

    def getpalette(self, *modes: str) -> bytes:
        return self._with_palette().getpalette(*modes)

    def putpalette(self, *arguments: Any) -> None:
        if self.real is not None or self.mode != "P":
            self.force().putpalette(*arguments)
            self.mode = self.real.mode
            return
        (pixel := _new_core("P", (1, 1))).putpalette(*arguments)
        if self.node is None:
            self.palette = palette_of(pixel)
        elif (palette := palette_of(pixel)) != self.node.palette:
            old, self.node = self.node, Node(self.recording, self.node, None, "P", self.size)
            self.node.replay = partial(_repaletted, palette)
            self.node.steps = () if old.chain() else None
            self.node.palette, self.node.key = palette, old.key
            self.node.origin, self.node.sites = old.origin, old.sites

    def paste(self, source: Any, box: Any, *mask: Any) -> None:
        if self._is_blank and not mask and (node := _node_of(source)) and node.mode == self.mode:
            colour, palette, size = self.colour, self.palette, self.size
            fits = _are_whole(box, 4) and (box[2] - box[0], box[3] - box[1]) == node.size
            view = fits and (-box[0], -box[1], size[0] - box[0], size[1] - box[1])
            if view and (lowered := steps.placing(node.size, tuple(map(int, view)), _channels(colour))):
                replay = partial(_pasted, size, colour, palette, tuple(box))
                made = node.derive("paste", (size, colour, box), replay, lowered, size, is_cheap=True)
                if made:
                    self.node, made.palette = made, palette
                    return
        self.force().paste(real(source), box, *map(real, mask))

    def transform(self, box: Any, source: Any, method: Any, data: Any, resample: Any, fill: Any) -> None:
        if self._is_blank and (node := _node_of(source)) and tuple(box) == (0, 0, *self.size):
            count = {Image.Transform.AFFINE: 6, Image.Transform.PERSPECTIVE: 8}.get(method)
            if count and _are_numbers(data, count) and node.mode == self.mode:
                size, data = self.size, tuple(map(float, data))
                colour = 0 if fill else self.colour
                lowered = _warping(node, size, data, _WARPS[resample], _channels(colour))
                arguments = size, colour, method, data, resample, fill
                if made := node.derive("transform", arguments, partial(_warped, *arguments), lowered, size):
                    self.node = made
                    return
        self.force().transform(box, real(source), method, data, resample, fill)


class _PixelAccess:
    """What `load` returns, which most callers drop."""

    def __init__(self, core: DeferredCore, readonly: int) -> None:
        self._core, self._readonly = core, readonly
        self._access: Any = None

    def _real(self) -> Any:
        if self._access is None:
            self._access = self._core.force().pixel_access(self._readonly)
        return self._access

    def __getitem__(self, position: Any) -> Any:
        return self._real()[position]

    def __setitem__(self, position: Any, colour: Any) -> None:
        self._real()[position] = colour


def real(core: Any) -> Any:
    return core.force() if type(core) is DeferredCore else core


def _node_of(core: Any) -> Node | None:
    return core.node if type(core) is DeferredCore else None


def node_of(image: Any) -> Node | None:
    """Return what describes an image, if it is put off. A file that can be is loaded for that."""
    if not isinstance(image, Image.Image):
        return None
    image.load()
    node = _node_of(image._im)
    return node if node and (node.mode, node.size) == (image.mode, image.size) else None


def settle_images(recording: Recording) -> None:
    """Give its pixels to every image that is still in use, so that it needs no hook any more."""
    for reference in recording.images:
        if (image := reference()) is not None and type(image._im) is DeferredCore:
            image._im = image._im.force()
    recording.images.clear()


def _fits(size: Any) -> bool:
    return _are_whole(size, 2) and 0 < min(size) <= max(size) <= _LONGEST_SIDE


def _are_whole(values: Any, count: int) -> bool:
    return len(values) == count and all(isinstance(value, int | np.integer) for value in values)


def _are_numbers(values: Any, count: int) -> bool:
    kinds: Any = int, float, np.integer, np.floating
    fits = isinstance(values, tuple | list | np.ndarray) and len(values) == count
    return fits and all(isinstance(value, kinds) and abs(value) < 2**30 for value in values)


def _channels(colour: Any) -> tuple[float, ...]:
    return colour if type(colour) is tuple else (colour,)


def _warping(node: Node, size: Any, data: Any, name: str, fill: Any) -> tuple[Step, ...] | None:
    if not (_fits(size) and _fits(node.size)) or (len(data) == 8 and size != node.size):
        return None
    # There PIL adds the scale up, and its rounding errors decide between neighbours.
    if name == "nearest" and len(data) == 6 and not (data[1] or data[3]) and (data[0], data[4]) != (1, 1):
        return None
    fill = fill * (Image.getmodebands(node.mode) // len(fill))
    return (Step((steps.warp, name, fill, size != node.size), (size[1], size[0], *data)),)


def _fold_grey(coloured: Node, grey: Node) -> None:
    """Keep three channels through `convert("L").convert("RGB")`, so that other samples may skip it."""
    if not coloured.is_base and not grey.is_base and grey.steps and grey.steps[0] == steps.colouring(Op.GREY):
        replay, first = coloured.replay, grey.replay
        coloured.parent, coloured.steps = grey.parent, grey.steps[:1]
        coloured.replay = lambda core: replay(first(core))  # type: ignore[misc]


def _filled(mode: str, size: tuple[int, int], colour: Any, palette: Palette | None) -> Core:
    core = _filled_core(mode, size, colour)
    if palette:
        core.putpalette(palette[0], *palette)
    return core


def _repaletted(palette: Palette, core: Core) -> Core:
    (core := core.copy()).putpalette(palette[0], *palette)
    return core


def _pasted(size: tuple[int, int], colour: Any, palette: Palette | None, box: Any, core: Core) -> Core:
    (canvas := _filled(core.mode, size, colour, palette)).paste(core, box)
    return canvas


def _warped(size: Any, colour: Any, method: Any, data: Any, resample: Any, fill: Any, core: Core) -> Core:
    (canvas := _filled_core(core.mode, size, colour)).transform(
        (0, 0, *size), core, method, data, resample, fill
    )
    return canvas


def _codes(owner: Any, names: str) -> frozenset[Any]:
    return frozenset(getattr(owner, name).__code__ for name in names.split())


_METHODS = "load convert copy _copy crop filter getpalette putpalette point resize reduce getchannel"
_KNOWN = _codes(Image.Image, f"{_METHODS} thumbnail transpose") | _codes(ImageOps, "exif_transpose")
_KNOWN |= _codes(Image, "blend")
#: These pass one image's core to a method of another's, which has to be a stand-in too.
_WITH_TWO = _codes(Image.Image, "paste _Image__transformer")


def _get_core(original: Callable[..., Any], image: Any) -> Core:
    if type(core := image._im) is not DeferredCore:
        return original(image)
    if core.real is None:
        caller = sys._getframe(2)
        if caller.f_code in _KNOWN:
            return core
        target = caller.f_locals["self"]._im if caller.f_code in _WITH_TWO else None
        if type(target) is DeferredCore and target.real is None:
            return core
    image._im = core.force()
    return image._im


def _set_core(original: Callable[..., Any], image: Any, core: Core) -> None:
    if type(core) is DeferredCore:
        core.recording.images.append(weakref.ref(image))
    original(image, core)


def _blank(original: Callable[..., Any], mode: Any, size: Any, *colour: Any) -> Core:
    recording = current()
    is_new = recording and sys._getframe(2).f_code is _NEW
    # Even a small one may be the canvas for a part of a large image.
    if recording and is_new and recording.defers_images and mode in CHANNELS and _fits(size):
        pixel = _filled_core(mode, (1, 1), *colour or (0,))
        return DeferredCore.filled(recording, mode, (int(size[0]), int(size[1])), pixel)
    return original(mode, size, *colour)


_NEW = Image.new.__code__


def _blend(original: Callable[..., Any], first: Any, second: Any, alpha: Any) -> Core:
    """Record a blend with an ImageEnhance's degenerate image, or with one colour."""
    under, node = _node_of(first), _node_of(second)
    if node and node.mode in ("L", "RGB") and _are_numbers((alpha,), 1):
        made, alpha = None, float(alpha)
        if under and under.tag and under.parent is node and (degenerate := under.replay):
            step = Step((steps.sharpen,), (alpha,)) if under.tag == "sharpen" else None
            lowered = (step or steps.colouring(under.tag, alpha),)
            replay = partial(_blended, original, degenerate, alpha)
            made = node.derive("enhance", (under.tag, alpha), replay, lowered, is_cheap=not step)
        elif (
            type(first) is DeferredCore
            and first._is_blank
            and (first.mode, first.size) == (node.mode, node.size)
        ):
            made = _blend_with_colour(original, node, first.colour, alpha)
        if made:
            return DeferredCore(made)
    return original(real(first), real(second), alpha)


def _blended(blend: Callable[..., Any], degenerate: Callable[[Core], Core], alpha: float, core: Core) -> Core:
    return blend(degenerate(core), core, alpha)


def _blend_with_colour(blend: Callable[..., Any], node: Node, colour: Any, alpha: float) -> Node | None:
    replay = partial(_blended, blend, lambda core: _filled_core(core.mode, core.size, colour), alpha)
    step = steps.colouring(Op.BRIGHTNESS, alpha)
    if any(_channels(colour)):
        ramp = unrecorded(lambda: Image.frombytes("L", (256, 1), bytes(range(256))).convert(node.mode))
        table = np.asarray(ramp._new(replay(ramp.im))).reshape(256, -1).T.ravel()
        step = Step((steps.lookup,), table)
    return node.derive("blend", (colour, alpha), replay, (step,), is_cheap=True)


HOOKS = [
    Hook("PIL.Image:Image.im.fget", _get_core),
    Hook("PIL.Image:Image.im.fset", _set_core),
    Hook("PIL.Image:core.fill", _blank),
    Hook("PIL.Image:core.new", _blank),
    Hook("PIL.Image:core.blend", _blend),
]
