"""Programs cannot tell a stand-in from what it stands for, and none is left behind."""

import copy
import io
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageChops, ImageDraw, ImageStat, JpegImagePlugin
from torch.utils import data
from torchvision import tv_tensors
from torchvision.transforms import functional as F
from torchvision.transforms import v2

from cachedata import CacheError
from tests.support.common import assert_same, loader
from tests.support.recorded import Program, assert_same_batches, recorded, write_photos


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), 3, size=(110, 130))


def image(path):
    return Image.open(path).crop((1, 2, 105, 102))


def tensor(path):
    return F.to_tensor(image(path))


def of_array(path):
    return torch.from_numpy(np.array(image(path))).permute(2, 0, 1)


class Later(Program):
    """What it does `then` is set once it is wrapped, as a rare branch is out of sight of the probes."""

    then = None

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample if self.then is None else self.then(sample)


@pytest.fixture(scope="module")
def check(photos):
    caches = {}

    def check(first, then):
        if first not in caches:
            caches[first] = (dataset := Later(photos, first)), recorded(dataset)
        dataset, cached = caches[first]
        dataset.then = then
        assert_same_batches(cached, dataset, 1e-6, list)

    return check


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def drawn_on(picture):
    before = picture.copy()
    ImageDraw.Draw(picture).line((0, 0, 50, 50), "red")
    before.load()[3, 4] = 1, 2, 3
    return before, picture


def encoded(picture):
    picture.save(file := io.BytesIO(), "JPEG", quality=random.randint(20, 90))
    return Image.open(file).convert("L")


IMAGES = [
    lambda x: (type(x), type(x.im), x.getbbox(), x == x.copy()),
    lambda x: (pickle.loads(pickle.dumps(x)), copy.copy(x), copy.deepcopy(x)),
    lambda x: (ImageChops.difference(x, x.rotate(180)), ImageStat.Stat(x).sum),
    lambda x: Image.merge("RGB", x.split()[::-1]),
    lambda x: (x.paste(x.crop((0, 0, 9, 9)), (4, 4)), x.paste(x), x.putalpha(9), x)[-1],
    lambda x: (y := x.transpose(0), x.close(), y)[-1],
    lambda x: (x.thumbnail((30, 30), Image.NEAREST), x)[-1],
    lambda x: in_thread(lambda: F.to_tensor(x.transpose(0))),
    lambda x: in_thread(np.array, x),
    lambda x: v2.functional.to_image(x),
    drawn_on,
    encoded,
]


@pytest.mark.parametrize("number", range(len(IMAGES)))
def test_images(check, number):
    check(image, IMAGES[number])


def test_an_opened_image_has_its_class(check):
    check(
        lambda path: (x := Image.open(path), x.load())[0],
        lambda x: (type(x) is JpegImagePlugin.JpegImageFile, x.fp, x.info, x),
    )


class Tagged(torch.Tensor):
    pass


def with_attribute(x):
    x.unit = "m"
    return x


def edited_through_numpy(x):
    view = x[0]
    x.numpy()[0, 0] = 3
    return view


TENSORS = [
    lambda x: (isinstance(x, torch.Tensor), isinstance(x, torch.FloatTensor), torch.is_tensor(x), x.type()),
    lambda x: (repr(x), f"{x}"),
    lambda x: pickle.loads(pickle.dumps(x)),
    copy.copy,
    copy.deepcopy,
    saved,
    with_attribute,
    edited_through_numpy,
    lambda x: (weakref.ref(x)() is x, x),
    lambda x: (weakref.WeakValueDictionary(x=x), x)[1],
    lambda x: torch.Tensor(x.float()),
    lambda x: torch.FloatTensor(x.float()),
    lambda x: torch.autograd.Variable(x),
    lambda x: (isinstance(y := torch.nn.Parameter(x, requires_grad=False), torch.nn.Parameter), y.data),
    lambda x: (np.asarray(x), np.stack([x, x]), np.ones(104, np.float32) * np.array([x])),
    lambda x: np.from_dlpack(x),
    lambda x: x.as_subclass(Tagged),
    lambda x: x + torch.ones(1).as_subclass(Tagged),
    lambda x: torch.cat([tv_tensors.Mask(torch.ones(1, 100, 104)), x]),
    lambda x: v2.RandomHorizontalFlip(1)(tv_tensors.Image(x), x),
    lambda x: x.to("meta", dtype=torch.float16).device,
    lambda x: x.new_zeros(3, 100, 104).copy_(x, True),
    lambda x: torch.unbind(input=x),
    lambda x: torch.add(x, 1, out=torch.empty(0, dtype=x.dtype)),
    lambda x: (setattr(x, "data", torch.ones(2)), x)[1],
    lambda x: (torch.zeros(3, 100, 104).copy_(x), x.is_contiguous(), x.stride()),
    lambda x: (torch.empty(0, dtype=x.dtype).set_(x), x)[0],
    lambda x: (x.unsqueeze_(0), x.share_memory_().is_shared(), x.shape),
    lambda x: (x[0].mul_(0), x)[1],
    lambda x: [plane.float() * 2 for plane in x],
    lambda x: in_thread(lambda: x.float().flip(-1) * 2),
    lambda x: getattr(torch.jit, "script", lambda module: module)(torch.nn.ReLU())(x),
    lambda x: torch.nn.functional.conv2d(x.float(), torch.ones(1, 3, 1, 1, requires_grad=True)).requires_grad,
]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("first", [tensor, of_array])
@pytest.mark.parametrize("number", range(len(TENSORS)))
def test_tensors(check, first, number):
    check(first, TENSORS[number])


def test_labels_survive_the_way_through_floats(tmp_path):
    Image.frombytes("L", (128, 128), bytes(range(256)) * 64).save(path := tmp_path / "labels.png")

    def labels(path):
        scaled = F.to_tensor(Image.open(path))
        return (scaled * 255).long(), (scaled * 255.0).byte(), scaled == 7 / 255, scaled > 0.2, scaled * 255

    dataset = Program([path] * 2, labels)
    assert_same_batches(recorded(dataset), dataset)


def test_in_inference_mode(photos):
    cached = recorded(dataset := Program(photos, lambda path: tensor(path)[:, 2:].sub_(1)))
    for _ in range(2):
        with torch.inference_mode():
            assert_same(list(loader(cached, 2)), list(data.DataLoader(dataset, 2)), 1e-6)
            assert_same_batches(cached, dataset, 1e-6, list)
        assert_same(
            [batch.add_(1) - 1 for batch in loader(cached, 2)], list(data.DataLoader(dataset, 2)), 1e-6
        )


class Remembering(Program):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.kept, self.fails = {}, None

    def __getitem__(self, index):
        if index not in self.kept:
            self.kept[index] = super().__getitem__(index)
        if index == self.fails:
            raise OSError("for once")
        picture, planes = self.kept[index]
        return F.to_tensor(picture.transpose(0)), planes.flip(-1), planes.add_(1).clone()


@pytest.mark.parametrize("fails", [None, 1])
def test_what_a_dataset_keeps_stays_valid(photos, fails):
    dataset, plain = (Remembering(photos, lambda path: (image(path), tensor(path))) for _ in range(2))
    cached = recorded(dataset)
    if fails:
        dataset.fails = plain.fails = fails
        for each in (cached, plain):
            with pytest.raises((CacheError, OSError), match="for once"):
                list(data.DataLoader(each, 3))
        dataset.fails = plain.fails = None
    for make in (loader, data.DataLoader):
        assert_same(
            list(make(cached, 3, collate_fn=list)), list(data.DataLoader(plain, 3, collate_fn=list)), 1e-6
        )
    assert_same(dataset.kept, plain.kept, 1e-6)


@dataclass(slots=True)
class Held:
    picture: Image.Image
    planes: list


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 2, "collate_fn": tuple}])
def test_none_reaches_a_batch(photos, workers, options):
    dataset = Program(photos, lambda path: Held(image(path), [x := tensor(path), x[0], of_array(path)]))
    batches = loader(recorded(dataset), num_workers=workers, **options)
    for batch, expected in zip(batches, data.DataLoader(dataset, **options), strict=True):
        ours, truth = (each if type(each) is Held else each[0] for each in (batch, expected))
        assert type(ours.picture._im) is type(truth.picture._im)
        assert_same((ours.picture, ours.planes), (truth.picture, truth.planes), 1e-6)
        ours.planes[0].zero_()
        assert workers or not ours.planes[1].any()


def test_other_threads_and_later_code_see_the_libraries_untouched(photos, decodes):
    def functions():
        return cv2.imread, torch.tensor, Image.core.fill, np.load.__code__, F.to_tensor.__code__

    def beside(_):
        decodes.clear()
        return in_thread(lambda: (type(tensor(photos[0])), type(of_array(photos[0])), len(decodes)))

    before, cached = functions(), recorded(dataset := Later(photos, tensor))
    dataset.then = beside
    assert cached.__getitems__([0]) == [(torch.Tensor, torch.Tensor, 2)]
    dataset.then = lambda _: 1 / 0
    with pytest.raises(CacheError):
        cached.__getitems__([0])
    assert functions() == before


def test_threads_that_read_at_once(photos):
    cached, both = recorded(dataset := Later(photos, tensor)), threading.Barrier(2, timeout=60)
    expected = [dataset[0], dataset[1]]
    dataset.then = lambda x: (both.wait(), x)[1]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda index: cached.__getitems__([index])[0], range(2)))
    assert_same(found, expected, 1e-6)
