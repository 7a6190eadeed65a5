"""The in-place ops that only OpenCV has."""

from dataclasses import dataclass

from .inplace_ops import InPlaceOp
from .primitives import Border


@dataclass(frozen=True)
class WarpAffine(InPlaceOp):
    """`cv2.warpAffine` to the image's own size.

    `numbers` is a 2x3 matrix row by row. It takes a result pixel's (x, y, 1) to a position in the source,
    whose first pixel has its centre at 0.
    """

    #: For bytes only. Otherwise it takes the nearest pixel.
    bilinear: bool
    border: Border
    #: One value for each channel.
    fill: tuple[float, ...]
    #: Whether a position's two terms are rounded to 1/1024, and a bilinear one's sum to 1/32, as in OpenCV 4.
    fixed_point: bool


@dataclass(frozen=True)
class ShiftHSV(InPlaceOp):
    """Adds whole `numbers` to OpenCV's hue, saturation and value of RGB bytes. Grey gains no saturation.

    The hue's is from 0 to 179. On the way back the colours are truncated, as OpenCV's vector code does it.
    """
