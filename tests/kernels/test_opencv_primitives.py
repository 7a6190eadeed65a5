"""The primitives that follow OpenCV, against OpenCV."""

import cv2
import numpy as np
import pytest

from cachedata.kernels.opencv_ops import ShiftHSV, WarpAffine
from cachedata.kernels.primitives import Border, Filter
from tests.kernels import test_pil_primitives
from tests.kernels.test_pil_primitives import noise

pytestmark = pytest.mark.usefixtures("one_thread")
lowered, sets = test_pil_primitives.lowered, test_pil_primitives.sets

BORDERS = {0: Border.CONSTANT, 1: Border.EDGE, 2: Border.SYMMETRIC, 4: Border.REFLECT}


def errors(ours, theirs):
    assert [np.shape(one) for one in ours] == [one.shape for one in theirs]
    return np.concatenate([abs(np.array(a, int) - b).ravel() for a, b in zip(ours, theirs, strict=True)])


@pytest.mark.parametrize(("name", "levels"), [("NEAREST", 0), ("LINEAR", 1), ("CUBIC", 1), ("AREA", 1)])
def test_resizing_between_flips(lowered, name, levels):
    before, after = np.random.default_rng(0).integers(1, 40, (2, 100, 2))
    before[0], after[0], flips = (375, 500), (64, 96), np.arange(100) % 3
    items = noise(before)

    def lower(batch):
        batch.flip(1, flips == 1)
        batch.resample(after.T, Filter[f"OPENCV_{name}"])
        batch.flip(0, flips == 2)

    def by_opencv(item, size, flip):
        array = np.array(item)[:, :: -1 if flip == 1 else 1]
        array = cv2.resize(array, size[::-1], interpolation=getattr(cv2, f"INTER_{name}"))
        return array[:: -1 if flip == 2 else 1]

    for ours in lowered(items, lower):
        assert errors(ours, [*map(by_opencv, items, after.tolist(), flips)]).max() <= levels


@pytest.mark.parametrize("mode", BORDERS)
@pytest.mark.parametrize("bilinear", [False, True])
@pytest.mark.parametrize("channels", [2, 3])
def test_warps(lowered, mode, bilinear, channels):
    """OpenCV 5 still warps two channels in fixed point."""
    items, fill = (
        noise([(1, 1), (1, 9), (2, 2), (40, 31), (17, 90), (64, 64)], channels),
        (9, 99, 200)[:channels],
    )
    matrices = np.eye(2, 3) + np.random.default_rng(0).uniform(-1, 1, (6, 2, 3)) * (1, 1, 20)
    options = {"flags": bilinear | cv2.WARP_INVERSE_MAP, "borderMode": mode, "borderValue": fill}
    expected = [
        cv2.warpAffine(np.array(i), m, i.size, **options) for i, m in zip(items, matrices, strict=True)
    ]
    fixed_point = channels == 2 or cv2.__version__ < "4.12"
    op = WarpAffine(np.ones(6, bool), matrices.reshape(6, 6), bilinear, BORDERS[mode], fill, fixed_point)
    for ours in lowered(items, lambda batch: batch.add_inplace(op)):
        assert (errors(ours, expected) > bilinear).mean() <= (0 if bilinear else 0.005)


def test_shifts_of_hue_saturation_and_value(lowered):
    items, shifts = (
        noise([(100, 131)] * 4),
        np.array([(0, 0, 0), (179, 30, -20), (17, -30, 20), (90, 255, 255)]),
    )

    def by_opencv(item, shift):
        hsv = cv2.cvtColor(np.array(item), cv2.COLOR_RGB2HSV)
        hue, saturation, value = (hsv + shift).transpose(2, 0, 1)
        hsv = np.stack((hue % 180, saturation * (hsv[..., 1] > 0), value), axis=2).clip(0, 255)
        return cv2.cvtColor(hsv.astype(np.uint8), cv2.COLOR_HSV2RGB)

    op = ShiftHSV(np.ones(4, bool), shifts.astype(float))
    first, *others = lowered(items, lambda batch: batch.add_inplace(op))
    assert errors(first, [*map(by_opencv, items, shifts)]).max() <= 1
    assert others == [first] * len(others)
