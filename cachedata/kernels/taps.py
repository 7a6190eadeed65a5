"""Which source pixels a filter takes, where a library's rounding errors in float64 decide that.

The host works them out for every kernel set, since a device would round in another way.
"""

import numpy as np

from .primitives import Filter, Window


def neighbours(window: Window) -> np.ndarray:
    """Return the pixel of the box that each scaled one takes, or one past it, as [2, batch, pixel]."""
    extent, scaled = window.geometry[1:3, :, :, None]
    if window.filter == Filter.OPENCV_NEAREST:
        return (np.arange(scaled.max()) * (1 / (scaled / extent))).astype(np.int64)
    ratios = np.repeat(extent / scaled, scaled.max(), axis=2)
    ratios[:, :, 0] /= 2
    return ratios.cumsum(axis=2).astype(np.int64)  # PIL adds the ratio up.


def tabulated(window: Window) -> np.ndarray:
    """Return float32 [2, batch, output, 2 + tap]: the first pixel of the box, how many, and their weights.

    Smaller outputs are padded with their last pixel's.
    """
    _, extent, scaled, origin, step, size = window.geometry[..., None]
    at = origin + step * np.minimum(np.arange(size.max()), size - 1)
    first, count, weights = _TAPS[window.filter](at, extent, scaled)
    table = np.empty((*at.shape, 2 + len(weights)), np.float32)
    for column, values in enumerate((first, count, *weights)):
        table[..., column] = values
    return table


#: The first pixel, the number of pixels, and a weight for each tap. Those past the number are zero.
_Taps = tuple[np.ndarray, np.ndarray, list[np.ndarray]]


def _box(at: np.ndarray, extent: np.ndarray, scaled: np.ndarray) -> _Taps:
    centres, stretch = (at + 0.5) * (extent / scaled), np.maximum(extent / scaled, 1)
    low = (centres - stretch / 2 + 0.5).astype(np.int64).clip(0)
    high = np.minimum((centres + stretch / 2 + 0.5).astype(np.int64), extent)
    low += (low - centres + 0.5) * (1 / stretch) <= -0.5
    high -= (high - 1 - centres + 0.5) * (1 / stretch) > 0.5
    count = high - low
    return low, count, [(tap < count) / count for tap in range(count.max())]


def _between(first: np.ndarray, share: np.ndarray, extent: np.ndarray) -> _Taps:
    share = share * (both := first < extent - 1)
    return np.minimum(first, extent - 1), 1 + both, [1 - share, share]


def _linear(at: np.ndarray, extent: np.ndarray, scaled: np.ndarray) -> _Taps:
    position = ((at + 0.5) * (extent / scaled) - 0.5).clip(0)
    return _between(first := np.floor(position), position - first, extent)


def _cubic(at: np.ndarray, extent: np.ndarray, scaled: np.ndarray) -> _Taps:
    """Return cubic convolution with a = -0.75. The edge's pixel takes the weights of those beyond it."""
    position = (at + 0.5) * (extent / scaled) - 0.5
    before = np.floor(position)
    share, rest = position - before, before + 1 - position
    near, far = ((1.25 * x - 2.25) * x * x + 1 for x in (share, rest))
    weights = -0.75 * share * rest * rest, near, far, -0.75 * share * share * rest
    pixels = [(before + tap).clip(0, extent - 1) for tap in range(-1, 3)]
    places = [pixel - pixels[0] for pixel in pixels]
    folded = [np.sum([w * (p == tap) for w, p in zip(weights, places, strict=True)], 0) for tap in range(4)]
    return pixels[0], places[3] + 1, folded


def _area(at: np.ndarray, extent: np.ndarray, scaled: np.ndarray) -> _Taps:
    """Return each pixel's share of the area. If either side grows, OpenCV takes two pixels on both."""
    low, high = at * extent // scaled, -(-(at + 1) * extent // scaled)
    shares = [
        (
            np.minimum((low + tap + 1) * scaled, (at + 1) * extent)
            - np.maximum((low + tap) * scaled, at * extent)
        )
        for tap in range(max((high - low).max(), 2))
    ]
    zoom, grows = scaled / extent, (scaled > extent).any(axis=0)
    first = np.floor(at * (1 / zoom))
    first, count, two = _between(first, (at + 1 - (first + 1) * zoom).astype(np.float32).clip(0) % 1, extent)
    weights = [np.where(grows, two[n] if n < 2 else 0, s.clip(0) / extent) for n, s in enumerate(shares)]
    return np.where(grows, first, low), np.where(grows, count, high - low), weights


_TAPS = {
    Filter.BOX: _box,
    Filter.OPENCV_LINEAR: _linear,
    Filter.OPENCV_CUBIC: _cubic,
    Filter.OPENCV_AREA: _area,
}
#: The filters that `neighbours` is for, and those that `tabulated` is for.
LISTED, TABULATED = (Filter.NEAREST_PIL, Filter.OPENCV_NEAREST), tuple(_TAPS)
