"""Promise 1: from equal RNG states, `cached[i]` is `dataset[i]`."""

import collections
import copy
import dataclasses
import enum
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

from cachedata import CacheWarning
from tests.support.common import (
    Custom,
    Listed,
    as_kind,
    assert_same,
    assert_same_samples,
    augmentation,
    cache,
    loader,
    modules,
    moves,
    next_draws,
    pictures,
    pixels,
    resizes,
    seed_all,
    tail,
)

Pair = collections.namedtuple("Pair", "image label")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True)
class Meta:
    name: str
    weights: list


@settings(max_examples=80)
@given(st.data(), modules, st.sampled_from(["pil", "chw", "hwc", "float"]), st.sampled_from([1, 3]))
def test_any_pipeline(data, module, kind, channels):
    shapes = data.draw(st.lists(st.tuples(st.integers(6, 30), st.integers(6, 30)), min_size=1, max_size=7))
    others = [
        module.ColorJitter(0.4),
        module.RandomRotation(20),
        module.RandomOrder([module.RandomInvert()] * 2),
    ]
    any_step = moves(module) | resizes(module) | st.sampled_from(others)
    steps = data.draw(st.lists(any_step, min_size=1, max_size=4))
    position = data.draw(st.integers(0, len(steps) + 1))
    if position <= len(steps):
        steps[position:position] = tail(module, kind, channels)
    nested = module.Compose([module.Compose(steps[:2]), *steps[2:]])
    dataset = Listed([as_kind(pixels(*shape, channels), kind) for shape in shapes], nested, float)
    try:
        for index in range(len(dataset)):
            for seed in (3 * index, 3 * index + 1, 1000 + index):  # The probes' seeds, and the comparison's.
                seed_all(seed)
                dataset[index]
    except (ValueError, RuntimeError, IndexError):
        reject()  # Torchvision refuses these settings.
    assert_same_samples(cache(dataset), dataset)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("module", [v1, v2])
def test_image_folder(folder, module, workers):
    steps = [module.Resize(36), module.RandomResizedCrop(16), *tail(module, "pil", 3)]
    dataset = datasets.ImageFolder(folder, module.Compose(steps), target_transform=lambda label: label + 10)
    cached = cache(dataset, num_workers=workers)
    assert_same_samples(cached, dataset)
    assert (cached.classes, cached.targets) == (dataset.classes, dataset.targets)
    assert cached.transform is dataset.transform
    assert not hasattr(cached, "colours")


def test_fashion_mnist_files(tmp_path):
    raw = tmp_path / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 20, 28, 28) + pixels(20, 28, 28).tobytes()
        )
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 20) + bytes(range(10)) * 2)
    steps = v1.Compose([v1.RandomCrop(28, 2), v1.ToTensor(), v1.Normalize((0.286,), (0.353,))])
    dataset = datasets.FashionMNIST(tmp_path, transform=steps)
    cached = cache(dataset)
    assert_same_samples(cached, dataset)
    images, labels = next(iter(loader(cached, 20)))
    assert images.shape == (20, 1, 28, 28)
    assert torch.equal(labels, dataset.targets)


@pytest.mark.parametrize("joint", [False, True])
def test_voc_segmentation(tmp_path, joint):
    root = tmp_path / "VOCdevkit" / "VOC2012"
    for name in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation"):
        (root / name).mkdir(parents=True)
    for number, picture in enumerate(pictures(6)):
        picture.save(root / "JPEGImages" / f"{number}.jpg")
        picture.quantize(5).save(root / "SegmentationClass" / f"{number}.png")
    (root / "ImageSets/Segmentation/train.txt").write_text("\n".join("012345"))
    separate = {"transform": augmentation(), "target_transform": v1.CenterCrop(10)}
    dataset = datasets.VOCSegmentation(tmp_path, **({"transforms": v2.RandomCrop(8)} if joint else separate))
    cached = cache(dataset)
    assert_same_samples(cached, dataset)
    assert [mask.mode for _, mask in next(iter(loader(cached, 3, collate_fn=list)))] == ["P"] * 3


def test_fake_data_reseeds_and_restores():
    dataset = datasets.FakeData(6, (3, 12, 12), transform=augmentation())
    assert_same_samples(cache(dataset), dataset)


def test_subsets_and_concatenations(folder):
    whole = datasets.ImageFolder(folder, augmentation())
    dataset = ConcatDataset(
        [Subset(Subset(whole, range(3, 20)), [5, 1, 1]), Listed(pictures(), augmentation(v2))]
    )
    assert_same_samples(cache(dataset), dataset)


def transparent_palette():
    picture = pictures(1)[0].quantize(7)
    picture.info.update(transparency=3, dpi=(72.0, 72.0), icc_profile=b"\x00\xff")
    return picture


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, -(2**63), 2**70, -0.0, float("nan"), 2j, "ünï\udc80", b"\0", Path("a/b"), Colour.RED),
        *(np.float16(1.5), np.bool_(True), np.str_("x"), np.arange(6).reshape(2, 3).T, np.empty((0, 4))),
        *(np.array(["ab", "c"]), np.array(3, ">i2"), np.zeros(2, [("a", "u1"), ("b", "f8")])),
        *(torch.tensor(3), torch.ones(2, 3, dtype=torch.bfloat16).T, torch.empty(0, 4), torch.arange(9)[::2]),
        *(torch.tensor([True]), torch.Size([1, 2]), torch.arange(9)[4::9], torch.ones(3, 0, 2)),
        tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(9, 8)),
        tv_tensors.Mask(torch.ones(3, 4, dtype=torch.uint8)),
        tv_tensors.Image(pixels(3, 4, 5)),
        *(pictures(1, (5, 7))[0].convert(mode) for mode in ("1", "LA", "CMYK", "I", "F")),
        *(Image.fromarray(np.full((3, 5), 999, np.uint16)), transparent_palette()),
        *([], [1, 2], [1.5], [1, 2.0, True], [2**64], Pair(1, ("a", {})), Meta("m", [1.0])),
        collections.OrderedDict(b=1, a={2: [None]}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_a_sample_may_hold(value):
    dataset = Listed([value, value])
    cached = cache(dataset)
    assert_same_samples(cached, dataset)
    assert_same(cached.__getitems__([1]), [dataset[1]])
    assert not isinstance(value, Image.Image) or cached[0][0].info == value.info


@pytest.mark.parametrize("workers", [0, 2])
def test_samples_that_differ_in_structure(workers):
    items = [{"boxes": [{"id": k} for k in range(n % 3)], "tokens": list(range(n))} for n in range(30)]
    items[17] = None
    dataset = Listed(items)
    cached = cache(dataset, num_workers=workers)
    assert_same_samples(cached, dataset)
    assert next(iter(loader(cached, 30, collate_fn=list))) == list(zip(items, range(30), strict=True))


def test_a_local_class_in_samples():
    Local = collections.namedtuple("Local", "value")
    dataset = Listed([Local(n) for n in range(20)])
    assert_same_samples(cache(dataset, num_workers=2), dataset)


@pytest.mark.parametrize("position", [0, 37])
def test_an_unsupported_type_names_its_field(position, tmp_path):
    items = [{"meta": [1, "x"]} for _ in range(80)]
    items[position]["meta"][1] = {3}
    with pytest.warns(CacheWarning, match=rf"sample {position} .*\['meta'\]\[1\] of the sample is a set"):
        cache(Listed(items), path=tmp_path)


@pytest.mark.parametrize(
    "getitem",
    [
        lambda self, i: {"image": self.transform(self.items[i]), "name": f"n{i}"},
        lambda self, i: Pair([self.transform(self.items[i]) for _ in range(2)], i),
        lambda self, i: (self.transform(self.items[i])[0], self.items[i]),
        lambda self, i: (
            self.transform(self.items[i]) if i != 7 else self.transform(self.items[0].rotate(9)),
            i,
        ),
        lambda self, i: (self.transform(self.items[i]) if i == 5 else None, i),
        lambda self, i: self.transform(self.items[i]) if isinstance(self.transform, v1.Compose) else None,
    ],
)
def test_ways_to_call_a_transform(getitem):
    dataset = Custom(getitem, pictures(), augmentation())
    cached = cache(dataset)
    assert cached.explain().live[0] == "RandomCrop"
    assert_same_samples(cached, dataset)


def test_an_argument_edited_in_place_and_returned():
    def flip(image, boxes):
        if torch.rand(()) < 0.5:
            boxes.neg_()
            return image.flip(2), 1
        return image, 0

    def getitem(self, index):
        boxes = torch.ones(4)
        image, flipped = self.transform(self.items[index], boxes)
        return image, flipped, boxes

    dataset = Custom(getitem, pictures(kind="chw"), flip)
    cached = cache(dataset)
    assert_same_samples(cached, dataset)
    _, flipped, boxes = next(iter(loader(cached, 12, seed=0)))
    assert 0 < flipped.sum() < 12
    assert torch.equal(boxes[:, 0], 1.0 - 2 * flipped)


@pytest.mark.parametrize("make", [lambda x: (x, 1), lambda x: [x, 1], lambda x: Pair(x, 1), lambda x: x])
@pytest.mark.parametrize("own", [v1.CenterCrop(11), v1.RandomVerticalFlip()])
def test_transform_argument_goes_after_the_datasets_own(make, own):
    def dataset(transform):
        return Custom(lambda self, i: make(self.transform(self.items[i])), pictures(), transform)

    cached = cache(dataset(own), augmentation())
    assert_same_samples(cached, dataset(v1.Compose([own, augmentation()])))
    assert "per sample" not in str(cached.explain())


def test_assigning_a_transform_takes_effect_and_spares_the_original():
    original = augmentation()
    dataset = Listed(pictures(), original)
    cached = cache(dataset)
    batches = loader(cached, 12)
    list(batches)
    cached.transform = v1.ToTensor()
    assert dataset.transform is original
    assert_same_samples(cached, Listed(dataset.items, v1.ToTensor()))
    assert next(iter(batches))[0].shape == (12, 3, 12, 14)


def test_indices():
    dataset = TensorDataset(torch.arange(10.0), torch.arange(10))
    cached = cache(dataset)
    for index in (-1, np.int32(3), torch.tensor(4), slice(2, 5), [1, 2]):
        assert_same(cached[index], dataset[index])
    assert len(list(cached)) == 10
    for index in (10, -11):
        with pytest.raises(IndexError):
            cached.__getitem__(index)
        with pytest.raises(IndexError):
            cached.__getitems__([0, index])


def test_an_empty_dataset():
    assert list(loader(cache(Listed([], augmentation())), 4)) == []


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_outlive_the_original(duplicate):
    dataset = Listed(pictures(), augmentation())
    assert_same_samples(duplicate(cache(dataset)), dataset)


@pytest.mark.parametrize("workers", [0, 2])
def test_wrapping_changes_nothing(workers):
    """The dataset's attributes, its memory under in-place steps, and the RNG streams stay as they were."""
    items = pictures(kind="float")
    steps = v1.Compose([v1.Normalize([0.5], [0.5], inplace=True), v1.RandomErasing(1, inplace=True)])
    dataset = Listed([item.clone() for item in items], steps)
    attributes = dict(vars(dataset))
    seed_all(0)
    np.random.standard_normal()  # numpy now holds a spare normal, which is part of its state.
    expected = next_draws()
    seed_all(0)
    np.random.standard_normal()
    cached = cache(dataset, num_workers=workers)
    assert next_draws() == expected
    assert all(vars(dataset)[name] is value for name, value in attributes.items())
    assert_same(dataset.items, items)
    assert_same_samples(cached, dataset)


def test_epochs_never_go_back_to_the_source():
    dataset = Listed(pictures(), augmentation())
    cached = cache(dataset)
    dataset.reads.clear()
    assert len([cached[0], *loader(cached, 4), *torch.utils.data.DataLoader(cached, 4)]) == 7
    assert not dataset.reads


class Batching(Listed):
    def __init__(self, work):
        super().__init__([torch.zeros(1)] * 6)
        self.work = work

    def load(self, index):
        return self.items[index]

    def __getitem__(self, index):
        return self.load(index) + 1

    def __getitems__(self, indices):
        return self.work([self[index] for index in indices])


def test_a_datasets_own_batches_are_not_bypassed():
    dataset = Batching(lambda samples: [sample + len(samples) for sample in samples])
    with pytest.warns(CacheWarning, match="`__getitems__` gives other samples"):
        plain, added = cache(dataset), cache(torch.utils.data.Subset(dataset, [1, 2, 3]), torch.abs)
    for cached in (plain, added, cache(dataset, only="load")):
        for make in (loader, torch.utils.data.DataLoader):
            assert next(iter(make(cached, 3))).tolist() == [[4]] * 3
    assert next(iter(loader(plain, None))).tolist() == [1]
    assert cache(Batching(list)).explain().backend == "memory"


def test_batches_that_are_collated_already():
    with pytest.warns(CacheWarning, match="__getitems__"):
        cached = cache(Batching(torch.stack))
    assert_same(next(iter(loader(cached, 3, collate_fn=lambda batch: batch))), torch.ones(3, 1))
