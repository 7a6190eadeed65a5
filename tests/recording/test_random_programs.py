"""Random programs of the recorded calls, against their plain runs."""

import copy
import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torchvision.transforms import functional as F
from torchvision.transforms.v2 import functional as F2

from cachedata.kernels.buffers import BufferPool
from cachedata.kernels.runner import Runner
from cachedata.recording.recorder import Recorder, read
from cachedata.recording.results import Results
from cachedata.recording.survey import Survey
from cachedata.storage.keyed import KeyedStore
from tests.support.common import assert_same
from tests.support.recorded import smooth

FILES = [
    *(("RGB", suffix) for suffix in ("jpg", "png", "bmp", "ppm", "webp", "tif")),
    *(("L", suffix) for suffix in ("jpg", "png", "pgm")),
    *((mode, "png") for mode in ("P", "1", "LA", "RGBA", "I;16")),
    *((mode, "tif") for mode in ("F", "I", "P", "YCbCr")),
    ("CMYK", "jpg"),
    ("P", "bmp"),
    ("P", "gif"),
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, paths = tmp_path_factory.mktemp("modes"), []
    for number, (mode, suffix) in enumerate(FILES):
        image = Image.fromarray(smooth(21 + number, 45 - number, 4, number))
        image = image.convert("RGB").convert("L" if mode == "I;16" else mode) if "A" not in mode else image
        paths.append(folder / f"{number}.{suffix}")
        image.convert(mode).save(paths[-1])
    paths.append(folder / "transparent.png")
    Image.fromarray(smooth(20, 30, 3)).convert("P").save(paths[-1], transparency=3)
    return paths


def box(image, r, spill=0):
    left, top = r.randint(-spill, image.width // 2), r.randint(-spill, image.height // 2)
    return left, top, r.randint(left + 1, image.width + spill), r.randint(top + 1, image.height + spill)


def size(r):
    return r.randint(5, 40), r.randint(5, 40)


def colour(image, r):
    bands = len(image.getbands())
    return tuple(r.randrange(256) for _ in range(bands)) if bands > 1 else r.randrange(2)


def pasted(image, r):
    canvas = Image.new(image.mode, size(r), colour(image, r))
    canvas.paste(image, (r.randint(-4, 8), r.randint(-4, 8)))
    return canvas


def edited(image, r):
    before = image.copy()
    image.paste(colour(image, r), box(image, r))
    return r.choice([before, image])


def poked(image, r):
    access, before = image.load(), image.transpose(Image.FLIP_TOP_BOTTOM)
    access[0, 0] = access[image.width - 1, image.height - 1]
    return r.choice([before, image])


def shrunk(image, r):
    image.thumbnail(size(r), Image.NEAREST)
    return image


#: The kernels give just PIL's bytes for these.
EXACT = [
    lambda im, r: im.crop(box(im, r, r.choice([0, 5]))),
    lambda im, r: im.transpose(r.randrange(7)),
    lambda im, r: im.resize(size(r), Image.NEAREST),
    lambda im, r: im.convert(r.choice(["RGB", "RGB", "L", "RGBA", "P"])),
    lambda im, r: im.convert("L").convert("RGB"),
    lambda im, r: im.point(partial(lambda factor, level: level * factor % 300, r.randint(2, 9))),
    lambda im, r: im.getchannel(r.randrange(len(im.getbands()))),
    lambda im, r: im.filter(ImageFilter.GaussianBlur(r.uniform(0, 3))),
    lambda im, r: im.filter(ImageFilter.BoxBlur((r.uniform(0, 3), 1))),
    lambda im, r: im.filter(r.choice([ImageFilter.MedianFilter, ImageFilter.EDGE_ENHANCE])),
    lambda im, r: im.reduce(2),
    lambda im, r: im.rotate(r.choice([90, 180, 270]), expand=True),
    lambda im, r: im.transform(
        im.size, Image.AFFINE, (1, 0, r.randint(-5, 5), 0, 1, 2), fillcolor=colour(im, r)
    ),
    lambda im, r: ImageOps.expand(im, (r.randrange(4), 2, 0, 3), colour(im, r)),
    lambda im, r: ImageOps.solarize(im, r.randrange(256)),
    lambda im, r: ImageOps.posterize(im, r.randint(1, 8)),
    lambda im, r: r.choice([ImageOps.mirror, ImageOps.invert, ImageOps.equalize, ImageOps.exif_transpose])(
        im
    ),
    lambda im, r: Image.blend(Image.new(im.mode, im.size, colour(im, r)), im, r.uniform(0, 1.5)),
    lambda im, r: Image.blend(im, ImageOps.flip(im), r.random()),
    lambda im, r: F.pad(im, [r.randrange(3), 1], 0, r.choice(["constant", "edge", "reflect", "symmetric"])),
    lambda im, r: F2.center_crop(im, size(r)),
    lambda im, r: r.choice([copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])(im),
    lambda im, r: Image.fromarray(np.array(im)),
    pasted,
    edited,
    poked,
    shrunk,
]
#: And for these, bytes within so many levels, but for a share of the pixels.
CLOSE = [
    (1, 0, lambda im, r: im.resize(size(r), r.choice([Image.BILINEAR, Image.BOX, Image.HAMMING]))),
    (2, 0, lambda im, r: im.resize(size(r), r.choice([Image.BICUBIC, Image.LANCZOS]))),
    (2, 0, lambda im, r: ImageOps.fit(im, size(r))),
    (1, 0, lambda im, r: F2.resized_crop(im, 1, 0, im.height, im.width, list(size(r)))),
    (0, 0.005, lambda im, r: im.rotate(r.uniform(-40, 40), expand=r.random() < 0.5, fillcolor=colour(im, r))),
    (1, 0.002, lambda im, r: im.rotate(r.uniform(-40, 40), Image.BILINEAR, expand=r.random() < 0.5)),
    (2, 0.002, lambda im, r: im.transform(size(r), Image.AFFINE, (1, r.random(), 0, 0, 1, 0), Image.BICUBIC)),
    (
        1,
        0.002,
        lambda im, r: im.transform(im.size, 2, (1, 0.1, 0, 0, 1, 1, r.random() / 99, 0), Image.BILINEAR),
    ),
    (1, 0, lambda im, r: ImageOps.autocontrast(im)),
    (1, 0, lambda im, r: ImageEnhance.Brightness(im).enhance(r.uniform(0, 2))),
    (1, 0, lambda im, r: ImageEnhance.Color(im).enhance(r.uniform(0, 2))),
    (1, 0, lambda im, r: ImageEnhance.Contrast(im).enhance(r.uniform(0, 2))),
    (1, 0, lambda im, r: ImageEnhance.Sharpness(im).enhance(r.uniform(0, 2))),
    (1, 0, lambda im, r: F.adjust_hue(im, r.uniform(-0.5, 0.5))),
    (1, 0, lambda im, r: F.rgb_to_grayscale(im, 3)),
    (1, 0, lambda im, r: r.choice([F, F2]).gaussian_blur(im, [3, 5], [r.uniform(0.1, 2), 1.0])),
    (0, 0, lambda im, r: im),
]


def window(tensor, r):
    return tuple(slice(at := r.randrange(n // 2 + 1), r.randint(at + 1, n + 2)) for n in tensor.shape[-2:])


def through_view(tensor, r):
    part = tensor[(..., *window(tensor, r))]
    r.choice([part, tensor]).mul_(2)
    return r.choice([part, tensor, (part, tensor)])


def erased(tensor, r):
    tensor[(..., *window(tensor, r))] = r.randrange(3)
    return tensor


def on_canvas(tensor, r):
    canvas = tensor.new_full((2, tensor.shape[-3], 90, 91), r.randrange(3))
    canvas[r.randrange(2), :, 1 : 1 + tensor.shape[-2], : tensor.shape[-1]] = tensor
    return canvas


def per_channel(tensor, r):
    return [r.uniform(0.2, 0.6) for _ in range(tensor.shape[-3])]


TENSOR = [
    lambda t, r: t[(..., *window(t, r))],
    lambda t, r: t[r.choice([0, -1, None, slice(1, None), slice(0, 1)])],
    lambda t, r: t[[r.randrange(t.shape[0]) for _ in range(3)]],
    lambda t, r: t.flip(r.choice([-1, -2, 0])),
    lambda t, r: r.choice([t.float, t.long, t.double, t.half, t.clone, t.contiguous, t.detach])(),
    lambda t, r: r.choice(
        [lambda: t * 2 - 1, lambda: t / 255, lambda: 1 - t, lambda: t > 0.5, lambda: 3 * t]
    )(),
    lambda t, r: t.sub_(1).div_(0.5),
    lambda t, r: t - torch.tensor(per_channel(t, r))[:, None, None],
    lambda t, r: r.choice([F, F2]).normalize(
        t, per_channel(t, r), per_channel(t, r), inplace=r.random() < 0.5
    ),
    lambda t, r: F2.to_dtype(t, torch.float32, scale=True),
    lambda t, r: F.resize(t, list(size(r)), F.InterpolationMode.NEAREST),
    lambda t, r: r.choice([torch.cat, torch.stack])([t, F.hflip(t)], r.choice([0, 0, 1])),
    lambda t, r: torch.cat([t[:1], t * 2]),
    lambda t, r: r.choice([t.unsqueeze, t.squeeze])(0),
    lambda t, r: t.reshape(-1, *t.shape[-2:]),
    lambda t, r: torch.nn.functional.pad(t, (1, 0, 2, r.randrange(3)), value=r.randrange(2)),
    lambda t, r: t.permute(1, 2, 0).view(-1),
    lambda t, r: torch.from_numpy(np.asarray(t)),
    lambda t, r: r.choice([copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])(t),
    lambda t, r: F2.to_image(t),
    lambda t, r: list(t),
    through_view,
    erased,
    on_canvas,
]


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (ValueError, TypeError, OSError, RuntimeError, IndexError, AttributeError) as error:
        return type(error)


def recorder_of(program, path, capacity=1 << 24):
    """Return one for which all calls recur, or else none."""
    results, survey = Results(KeyedStore.create(capacity, 0)), Survey()
    surveyor = Recorder(None, Results(KeyedStore.create(0, 0)), None, "images")
    for survey.run in range(2):
        with surveyor.recording(None, survey) as recording:
            outcome(read, recording, program, path)
    return Recorder(None, results, survey.recurring(), "tensors")


def in_a_batch(recorder, program, paths):
    with recorder.recording(Runner(BufferPool())) as recording:
        return [outcome(read, recording, program, path) for path in paths]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("part", range(4))
def test_single_samples_are_the_librarys_bit_for_bit(files, part):
    calls = EXACT + [call for *_, call in CLOSE]
    for seed in range(part * 250, (part + 1) * 250):

        def program(path, seed=seed):
            r, images = random.Random(seed), [Image.open(path)]
            for _ in range(r.randint(0, 5)):
                images.append(r.choice(calls)(r.choice(images[-2:]), r))
            kept = [images[-1], r.choice(images)]
            return [(image.load() and image, type(image), image.info) for image in kept]

        path = files[seed % len(files)]
        expected, recorder = (
            outcome(program, path),
            recorder_of(program, path, 0 if seed % 5 == 0 else 1 << 24),
        )
        recorder.recurring = recorder.recurring if seed % 2 else frozenset()
        for _ in range(2):
            actual = outcome(recorder.exactly, program, path)
            assert_same(actual, expected), seed
            if isinstance(actual, list):
                assert [image.tobytes() for image, *_ in actual] == [
                    image.tobytes() for image, *_ in expected
                ]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("call", range(len(CLOSE)))
def test_batches_are_within_the_promised_levels(files, call):
    levels, share, last = CLOSE[call]
    paths = [path for path, (mode, _) in zip(files, FILES, strict=False) if mode in ("RGB", "L", "P", "CMYK")]

    def program(numbered):
        r, image = random.Random(f"{call} {numbered[0]}"), Image.open(numbered[1])
        image = image.convert("RGB") if r.random() < 0.7 else image
        for _ in range(r.randint(0, 3)):
            image = r.choice(EXACT)(image, r)
        image = last(image, r)
        image = image.crop(box(image, r, 2)) if r.random() < 0.3 else image
        # One size, so that they are made together, whatever calls they have been through.
        return F.pil_to_tensor(image.crop((0, 0, 48, 48))).contiguous()

    samples = list(enumerate(paths * 3))
    recorder = Recorder(None, Results(KeyedStore.create(1 << 24, 0)), frozenset(), "tensors")
    cold, warm = (in_a_batch(recorder, program, samples) for _ in range(2))
    for sample, one, other in zip(samples, cold, warm, strict=True):
        assert one is other or torch.equal(one, other), sample
    off = count = 0
    for sample, actual in zip(samples, warm, strict=True):
        expected = outcome(program, sample)
        assert_same((sample, actual), (sample, expected), 255 if share else levels)
        if isinstance(expected, torch.Tensor):
            off, count = (
                off + ((actual.int() - expected.int()).abs() > levels).sum(),
                count + expected.numel(),
            )
    assert count and off <= share * count


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("part", range(4))
def test_tensors_are_torchs(files, part):
    def program(seed):
        r, image = random.Random(seed), Image.open(files[seed % 10])
        tensor = r.choice([F.to_tensor, F.pil_to_tensor, lambda image: F.to_tensor(np.array(image))])(image)
        for _ in range(r.randint(1, 4)):
            tensor = r.choice(TENSOR)(tensor, r) if isinstance(tensor, torch.Tensor) else tensor
        return tensor

    seeds = range(part * 250, (part + 1) * 250)
    recorder = Recorder(None, Results(KeyedStore.create(1 << 24, 0)), frozenset(), "tensors")
    for seed, actual in zip(seeds, in_a_batch(recorder, program, seeds), strict=True):
        try:
            program(seed)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            if "view size is not compatible" in str(
                error
            ):  # A computed tensor may be dense where it was not.
                continue
        try:
            assert_same(actual, outcome(program, seed), 1e-5)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
