"""The codec against libjpeg, as PIL and OpenCV have it."""

import io

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from cachedata.errors import Damaged
from cachedata.jpeg import codec
from cachedata.kernels.primitives import Window
from tests.support.common import run_python
from tests.support.jpegs import KINDS, file_of_kind, jpeg_of, photo, pixels_of

SIZES = (1, 1), (2, 3), (5, 4), (7, 5), (16, 16), (17, 33), (31, 130), (70, 147)


def decoded_boxes(payload, shape, boxes, planar=False):
    """`boxes` are [top, left, height, width; box]. The payload ends its buffer, as it may end a store."""
    count, channels = boxes.shape[1], shape[2]
    data, sizes = torch.frombuffer(bytearray(payload), dtype=torch.uint8), np.repeat([shape[:2]], count, 0).T
    source = codec.Payloads(data, np.zeros(count, int), sizes, channels, planar, np.full(count, len(payload)))
    window = Window.copy_of(boxes[2:], torch.uint8)
    window.geometry[0] = boxes[:2]
    images, window, kernel = source.decoded(window, lambda nbytes: torch.zeros(nbytes, dtype=torch.uint8))
    assert not window.geometry[0].any()
    for number in reversed(range(count)):  # So that a box which is overrun by the one before stays so.
        kernel(number, number + 1)
    spans = zip(images.offsets, *images.sizes, strict=True)
    flat = [(images.data[at : at + h * w * channels].numpy(), h, w) for at, h, w in spans]
    return [
        box.reshape(-1, h, w).transpose(1, 2, 0) if planar else box.reshape(h, w, -1) for box, h, w in flat
    ]


def random_boxes(random, shape, count):
    corners = random.integers(0, shape[:2], (count, 2))
    return np.hstack([corners, random.integers(1, shape[:2] - corners + 1)]).T


def assert_kept(file, pixels):
    pixels, payload = np.atleast_3d(pixels), codec.encode(file, pixels)
    assert payload is not None, pixels.shape
    np.testing.assert_array_equal(codec.decode(payload), pixels, strict=True)
    boxes = random_boxes(np.random.default_rng(len(file)), pixels.shape, 60)
    for planar in (False, True):
        for (y, x, h, w), box in zip(
            boxes.T, decoded_boxes(payload, pixels.shape, boxes, planar), strict=True
        ):
            assert np.array_equal(box, pixels[y : y + h, x : x + w]), (pixels.shape, y, x, h, w)


@pytest.mark.parametrize("kind", KINDS)
def test_any_box_has_pils_pixels(kind):
    for size in SIZES:
        file = file_of_kind(kind, *size)
        assert_kept(file, pixels_of(file))
        if "grey" in kind:
            assert_kept(file, pixels_of(file, "L"))


@pytest.mark.parametrize("sampling", ["411", "440", "420"])
def test_opencvs_files_and_pixels(sampling):
    options = cv2.IMWRITE_JPEG_SAMPLING_FACTOR, getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")
    for size in SIZES:
        file = cv2.imencode(".jpg", np.asarray(photo(*size)), options)[1]
        for flag in (cv2.IMREAD_COLOR, cv2.IMREAD_GRAYSCALE):
            assert_kept(file.tobytes(), cv2.imdecode(file, flag))


def test_a_payload_is_about_as_small_as_its_file():
    file = jpeg_of(photo(375, 500), quality=90, optimize=True)
    assert len(codec.encode(file, pixels_of(file))) < 1.08 * len(file)
    flat = jpeg_of(Image.new("L", (2000, 2000)))
    assert codec.encode(flat, pixels_of(flat)) is not None


def test_other_pixels_get_no_payload():
    pixels = pixels_of(file := jpeg_of(photo(40, 50))).copy()
    assert codec.encode(file, pixels.astype(np.int16)) is None
    assert codec.encode(file, pixels[:-1]) is None
    pixels[-1, -1, 1] ^= 1
    assert codec.encode(file, pixels) is None
    cmyk = jpeg_of(photo(40, 50).convert("CMYK"))
    assert codec.encode(cmyk, pixels_of(cmyk)) is None
    photo(40, 50).save(png := io.BytesIO(), "PNG")
    assert codec.encode(png.getvalue(), pixels_of(png.getvalue())) is None


def test_pils_limit_on_pixels_holds(monkeypatch):
    pixels = pixels_of(file := jpeg_of(photo(40, 50)))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert codec.encode(file, pixels) is not None
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 999)
    with pytest.raises(Image.DecompressionBombError):
        pixels_of(file)
    assert codec.encode(file, pixels) is None


def test_a_payload_that_is_cut_short_or_claims_too_much_is_damaged():
    payload = codec.encode(file := jpeg_of(photo(40, 50)), pixels_of(file))
    for damaged in (
        *(payload[:end] for end in range(len(payload))),
        payload + b"\0",
        b"\xff" * 4 + payload[4:],
    ):
        with pytest.raises(Damaged):
            codec.decode(damaged)


def mutated(random, data):
    """Half of the edits go where the headers and tables are."""
    data = bytearray(data)
    for _ in range(random.integers(1, 5)):
        near = min(random.integers(700), len(data) - 1) * random.choice([1, -1])
        at, count = random.choice([random.integers(len(data)), near]) % len(data), random.integers(1, 40)
        match random.integers(6):
            case 0:
                data[at] ^= 1 << random.integers(8)
            case 1:
                data[at : at + count] = random.bytes(len(data[at : at + count]))
            case 2:
                data[at : at + count] = bytes([random.choice([0, 255])]) * count
            case 3:
                data[at : at + count] = data[at : at + 1]
            case _:
                data[at] = random.choice([0, 1, 2, 3, 4, 15, 17, 34, 63, 68, 255])
    return bytes(data)


def fuzz(rounds):
    """Return how many files were kept and refused, and how many payloads decoded and were damaged."""
    random, counts = np.random.default_rng(0), np.zeros(4, int)
    for kind in KINDS:
        pixels = pixels_of(file := file_of_kind(kind, 27, 75))
        assert_kept(file, pixels)
        payload = codec.encode(file, pixels)
        for _ in range(rounds):
            made = codec.encode(mutated(random, file), pixels)
            assert made is None or np.array_equal(codec.decode(made), pixels)
            counts[int(made is None)] += 1
            try:
                decoded_boxes(mutated(random, payload), pixels.shape, random_boxes(random, pixels.shape, 3))
                counts[2] += 1
            except Damaged:
                counts[3] += 1
    return counts


def test_mutated_files_and_payloads():
    assert fuzz(60).all()


@pytest.mark.slow
def test_mutations_with_bounds_checks(tmp_path):
    script = """
        import numpy, numba, pytest
        from cachedata.jpeg.vectors import little_endian
        from tests.jpeg.test_codec import fuzz

        with pytest.raises(IndexError):
            numba.njit(lambda data: little_endian(data, 1))(numpy.zeros(8, numpy.uint8))
        assert fuzz(200).all()
    """
    result = run_python("-c", script, NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stderr
