"""An image as the calls that make it. Nodes never change what they stand for, so stand-ins can share them.

A *base* is a node whose pixels the library itself computes, and which the cache may hold: a decoded file, or
the end of work that recurs. The kernels start from a base. Which nodes are bases depends on the program
alone, and never on what the cache holds, so batches are the same under any budget.
"""

import math
from collections.abc import Callable
from typing import Any

from PIL import Image

from .context import Recording, call_site, current, unrecorded
from .results import Jpeg, Pixels, key_of
from .steps import Step
from .survey import CallSite

#: PIL's `ImagingCore`: the pixels of an `Image`, and their palette.
Core = Any
Palette = tuple[str, bytes]
#: The modes that the kernels take.
CHANNELS = {"L": 1, "P": 1, "RGB": 3}


class Node:
    __slots__ = (
        *("recording", "parent", "replay", "steps", "mode", "size", "palette"),
        *("key", "is_base", "is_kept", "origin", "sites", "tag", "jpeg", "_core", "_pixels"),
    )

    def __init__(
        self,
        recording: Recording,
        parent: "Node | None",
        replay: Callable[[Core], Core] | None,
        mode: str,
        size: tuple[int, int],
    ) -> None:
        """`replay` makes a new core from the parent's, which it leaves alone."""
        self.recording, self.parent, self.replay, self.mode, self.size = recording, parent, replay, mode, size
        #: What the kernels do for it. None if they cannot.
        self.steps: tuple[Step, ...] | None = None
        self.palette: Palette | None = parent.palette if parent and mode in ("P", "PA") else None
        #: A hash of all that its pixels depend on, as long as that recurs.
        self.key: bytes | None = None
        self.is_base = False
        #: Whether the cache is to hold a base's pixels.
        self.is_kept = False
        #: For a survey: the key of the load, and the sites since.
        self.origin, self.sites = b"", tuple[CallSite, ...]()
        #: For the degenerate image of an ImageEnhance, which one's.
        self.tag: Any = None
        #: What returns the JPEG file whose pixels it may have.
        self.jpeg: Jpeg | None = None
        self._core: Core = None
        self._pixels: Pixels | None = None

    @classmethod
    def of_pixels(cls, recording: Recording, pixels: Pixels, mode: str, size: tuple[int, int]) -> "Node":
        node = cls(recording, None, None, mode, size)
        node.is_base, node._pixels = True, pixels
        return node

    def become_base(self, key: bytes, core: Core, is_kept: bool) -> None:
        """`core` has its pixels, if they have just been computed."""
        self.key, self.is_base, self.is_kept, self._core = key, True, is_kept, core
        if core is not None and self.mode in ("P", "PA"):
            self.palette = palette_of(core)

    def derive(
        self,
        name: str,
        arguments: tuple[Any, ...],
        replay: Callable[[Core], Core],
        steps: tuple[Step, ...] | None,
        size: tuple[int, int] | None = None,
        mode: str | None = None,
        is_cheap: bool = False,
        always_recurs: bool = False,
    ) -> "Node | None":
        """Return the result of a pure call, or None if it has to be made now.

        Without `steps`, the call need not be valid, nor its `size` and `mode` known.
        """
        steps = steps if self.mode in CHANNELS and (self.is_base or self.steps is not None) else None
        node = Node(self.recording, self, replay, mode or self.mode, size or self.size)
        node.steps = steps
        if self.key is not None and self._recurs(node, name, arguments, is_cheap, always_recurs):
            node.key = key_of(self.key, self.palette, name, _plain(arguments))
            if steps is None or not is_cheap:
                node._make_base(node.key)
                return node
        return None if steps is None else node

    def _recurs(self, node: "Node", name: str, arguments: Any, is_cheap: bool, always: bool) -> bool:
        recording = self.recording
        node.origin, node.sites = self.origin, self.sites
        if always or current() is not recording:
            return always
        site = call_site()
        if recording.recurring is not None:
            return site in recording.recurring
        survey = recording.survey
        assert survey is not None
        survey.note_call(
            site, (self.mode, self.size), repr((name, _plain(arguments))), self.origin, self.sites
        )
        survey.note_pixels(site, math.prod(self.size), math.prod(node.size))
        if not is_cheap:
            survey.names[site] = name
        node.sites = (*self.sites, site)
        return True

    def _make_base(self, key: bytes) -> None:
        """Find out from the cache what the call gives, or else by making it, which raises its errors now."""
        results, parent = self.recording.results, self.parent
        assert results is not None and parent is not None
        is_kept = parent.base().is_kept
        if parent.mode == "L":  # The codec can give a grey file three channels.
            self.jpeg = parent.jpeg
        if header := results.get(key):
            self.mode, self.size = header[0], header[1:]
            self.become_base(key, None, is_kept)
            return
        core = unrecorded(self._fresh)
        self.mode, self.size = core.mode, core.size
        self.become_base(key, core, is_kept)
        if is_kept:
            results.put(key, (core.mode, *core.size))

    def base(self) -> "Node":
        node = self
        while not node.is_base:
            assert node.parent is not None
            node = node.parent
        return node

    def chain(self) -> tuple["Node", tuple[Step, ...]] | None:
        """Return the base and the steps from there, or None if the kernels cannot make this image."""
        node, steps = self, tuple[Step, ...]()
        while not node.is_base:
            if (own := node.steps) is None or node.parent is None:
                return None
            node, steps = node.parent, own + steps
        return (node, steps) if node.mode in CHANNELS and min(node.size) > 0 else None

    def pixels(self) -> Pixels:
        """Return a base's pixels, and have the cache hold them from now on."""
        if self._find() is None:
            self._pixels = Pixels.of(data := unrecorded(lambda: _bytes_of(self._computed())))
            self._keep(data)
        assert self._pixels is not None
        self.parent = self.replay = self.jpeg = None  # With them goes the open file.
        return self._pixels

    def raw_pixels(self) -> Pixels:
        """Return `pixels`, which are decoded at most once however often they are looked at."""
        self._pixels = self.pixels().raw()
        return self._pixels

    def compute(self) -> Core:
        """Return a core that belongs to the caller, as the library makes it. The thread must not record."""
        base = self.base()
        if base._find() is None and base.is_kept:
            base._computed()
            if (results := self.recording.results) and results.has_room(
                base.size[0] * base.size[1], base.jpeg
            ):
                base._keep(_bytes_of(base._core))
        return self._fresh() if self._core is None else self._core.copy()

    def _computed(self) -> Core:
        if self._core is None:
            self._core = self._fresh()
        return self._core

    def _fresh(self) -> Core:
        if self.is_base and self._find() is not None:
            core = Image.frombytes(self.mode, self.size, self.raw_pixels().data.data).im
            if self.palette:
                core.putpalette(self.palette[0], *self.palette)
            return core
        assert self.replay is not None
        return self.replay(self.parent and self.parent._computed())

    def _find(self) -> Pixels | None:
        if self._pixels is None and self.key is not None and (results := self.recording.results):
            self._pixels = results.pixels(self.key[::-1])
        return self._pixels

    def _keep(self, data: bytes) -> None:
        if self.is_kept and self.key is not None and (results := self.recording.results):
            jpeg = self.jpeg if self.mode in ("L", "RGB") and min(self.size) else None
            results.put_pixels(self.key[::-1], data, (*self.size[::-1], -1), jpeg)
            self._pixels = results.pixels(self.key[::-1]) or self._pixels


def _plain(value: Any) -> Any:
    """Return arguments in a form whose `repr` is whole. That of a long array is not."""
    if isinstance(value, tuple | list):
        return value if len(value) > 16 and type(value[0]) is int else tuple(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def palette_of(core: Core) -> Palette:
    mode = core.getpalettemode()
    return mode, core.getpalette(mode, mode)


def image_of(core: Core) -> Image.Image:
    """Wrap a core, for the calls that take an image."""
    return Image.Image()._new(core)


def _bytes_of(core: Core) -> bytes:
    image = Image.Image()
    image.im, image._mode, image._size = core, core.mode, core.size
    return image.tobytes()
