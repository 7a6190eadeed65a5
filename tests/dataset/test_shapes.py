"""The datasets that people write give their own samples from every back end, without their source."""

import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, StackDataset, Subset, random_split
from torchvision import datasets, models
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.support.common import (
    Custom,
    Listed,
    assert_same,
    assert_same_samples,
    augmentation,
    cache,
    loader,
    pictures,
)
from tests.tracing.test_joint import Views

#: Has an entry for each read of a source.
READS = deque()
SHAPES = {}


def shape(cached, live):
    """Register a function that makes a dataset, with the names of its cached steps and its first live one."""
    return lambda make: SHAPES.setdefault(make.__name__, (make, cached, live))


class Source(list):
    def __getitem__(self, index):
        READS.append(index)
        return super().__getitem__(index)


def listed(transform=None, **options):
    return Listed(Source(pictures(8, **options)), transform)


def resized():
    return v1.Compose([v1.Resize(11), augmentation()])


class Plain:
    """A dataset that does not inherit from torch's class, and keeps its attributes under any names."""

    def __init__(self, **attributes):
        self.items = Source(pictures(8))
        vars(self).update(attributes)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.prepare(self.items[index]), index


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return {"sample": self.inner[index], "index": index}

    def __getattr__(self, name):
        return getattr(vars(self)["inner"], name)


@shape(["Resize"] * 2, "RandomCrop")
def nested(folder):
    part, _ = random_split(listed(resized()), [6, 2], torch.Generator().manual_seed(0))
    return ConcatDataset([Subset(part, [4, 0, 1]), Forwarding(Plain(prepare=resized()))])


@shape(["Resize"], "RandomCrop")
def stacked(folder):
    return StackDataset(left=listed(resized()), right=StackDataset(listed(), listed(v1.RandomVerticalFlip())))


def turn(picture):
    return picture.rotate(90 * random.random())


@shape(["shrink"], "turn")
def plain_functions_under_any_names(folder):
    class Several(Plain):
        def __getitem__(self, index):
            picture = self.first(self.items[index])
            return self.rest[1](self.rest[0](picture)), picture

    def shrink(picture):
        return picture.resize((9, 9))

    return Several(first=shrink, rest=(turn, lambda picture: np.array(picture)))


@shape(["Resize"], "RandomCrop")
def held_by_a_helper(folder):
    class Configured(Plain):
        def __getitem__(self, index):
            return self.config.stages["train"](self.items[index])

    return Configured(config=SimpleNamespace(stages={"train": resized(), "val": v1.ToTensor()}))


@shape(["Resize"], "RandomCrop")
def subclass(folder):
    class WithPath(datasets.ImageFolder):
        def __getitem__(self, index):
            READS.append(index)
            return *super().__getitem__(index), self.samples[index][0]

    return Subset(WithPath(folder, resized()), range(6))


@shape(["Resize"], "RandomCrop")
def views(folder):
    return listed(Views(resized()))


class Coco(datasets.CocoDetection):
    """A CocoDetection that needs no pycocotools."""

    def __init__(self, transforms):
        datasets.VisionDataset.__init__(self, "", transforms)
        self.items, self.ids = Source(pictures(8)), list(range(8))

    def _load_image(self, id):
        return self.items[id]

    def _load_target(self, id):
        return [{"image_id": id, "bbox": [1.0, n, 8.0, 7.0], "category_id": n} for n in range(1 + id % 3)]


@shape(["ToImage", "Resize"], "RandomCrop")
def wrapped_coco(folder):
    steps = [
        v2.ToImage(),
        v2.Resize(16),
        v2.RandomCrop(9),
        v2.RandomHorizontalFlip(),
        v2.SanitizeBoundingBoxes(),
    ]
    return datasets.wrap_dataset_for_transforms_v2(Coco(v2.Compose(steps)))


@shape(["Resize"], "RandomCrop")
def palette_masks(folder):
    def getitem(self, index):
        return self.transform(picture := self.items[index], picture.quantize(5))

    return Custom(getitem, Source(pictures(8)), v2.Compose([v2.Resize(16), v2.RandomCrop(9)]))


@shape(["Resize"], "RandomCrop")
def whole_dict(folder):
    def getitem(self, index):
        return self.transform({"image": self.items[index], "label": index})

    return Custom(getitem, Source(pictures(8)), v2.Compose([v2.Resize(16), v2.RandomCrop(9)]))


@shape([], "<lambda>")
def keywords(folder):
    def getitem(self, index):
        result = self.transform(image=self.items[index], label=index)
        return result["image"], result["label"]

    return Custom(getitem, Source(pictures(8)), lambda image, label: {"image": turn(image), "label": -label})


@shape(["Resize", "CenterCrop", "PILToTensor"], "ConvertImageDtype")
def preset(folder):
    return listed(models.ResNet18_Weights.DEFAULT.transforms(crop_size=8, resize_size=10))


@shape(["Resize", "CenterCrop"], "ToTensor")
def class_that_holds_a_compose(folder):
    class Evaluation:
        def __init__(self):
            self.steps = v1.Compose([v1.Resize(10), v1.CenterCrop(8), v1.ToTensor()])

        def __call__(self, picture):
            return self.steps(picture)

    return Plain(prepare=Evaluation())


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@shape([], "RandomResizedCropAndInterpolation")
def timm_training(folder):
    from timm.data import create_transform

    return listed(create_transform(8, is_training=True, auto_augment="rand-m9-n2", re_prob=0.5))


@shape(["Resize", "CenterCrop"], "ToTensor")
def timm_evaluation(folder):
    from timm.data import create_transform

    return listed(create_transform(8))


class Chained:
    def __init__(self, *steps):
        self.steps = list(steps)

    def __call__(self, value):
        for step in self.steps:
            value = step(value)
        return value


@shape(["load", "scale"], "crop")
def volumes(folder):
    def load(entry):
        READS.append(entry)
        values = np.random.default_rng(len(entry["image"])).normal(size=(1, 6, 7, 8))
        return {"image": values, "label": (values > 0).astype(np.uint8)}

    def scale(entry):
        entry["image"] = entry["image"] / entry["image"].max()
        return entry

    def crop(entry):
        start = np.random.randint(3)
        return {key: volume[:, start : start + 4] for key, volume in entry.items()}

    entries = [{"image": "x" * n, "label": "y"} for n in range(8)]
    return Custom(lambda self, i: self.transform(self.items[i]), entries, Chained(load, scale, crop))


class Spectrogram(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(16))

    def forward(self, wave):
        return torch.stft(wave, 16, window=self.window, return_complex=True).abs()


class Masking(torch.nn.Module):
    def forward(self, spectrogram):
        spectrogram[torch.randint(len(spectrogram), ())] = 0
        return spectrogram


@shape(["Spectrogram"], "Masking")
def audio(folder):
    waves = Source(torch.arange(40.0 + 9 * n).sin() for n in range(8))
    return Listed(waves, torch.nn.Sequential(Spectrogram(), Masking()))


def tokenize(text):
    return list(map(ord, text))


def drop(tokens):
    return torch.tensor([token for token in tokens if random.random() < 0.9])


@shape(["tokenize"], "drop")
def tokens(folder):
    return Listed(Source("word " * n for n in range(1, 9)), v1.Compose([tokenize, drop]))


def table(transform):
    Dataset = pytest.importorskip("datasets").Dataset
    return Dataset.from_dict({"image": pictures(8), "label": list(range(8))}).with_transform(transform)


def noted(picture):
    READS.append(None)
    return picture.convert("RGB")


@shape(["noted", "Resize"], "RandomCrop")
def hugging_face(folder):
    steps = resized()

    def transform(batch):
        batch["pixel_values"] = [steps(noted(picture)) for picture in batch.pop("image")]
        return batch

    return table(transform)


@shape([], "<lambda>")
def hugging_face_with_inline_draws(folder):
    return table(
        lambda batch: {"x": [p.rotate(90 * random.random()) for p in batch["image"]], "y": batch["label"]}
    )


@pytest.mark.parametrize("backend", ["memory", "lmdb", "zarr"])
@pytest.mark.parametrize("name", SHAPES)
def test_a_shape(name, backend, folder, tmp_path):
    make, cached_steps, first_live = SHAPES[name]
    dataset, path = make(folder), None if backend == "memory" else tmp_path
    cached = cache(dataset, backend=backend, path=path)
    assert (cached.explain().cached, cached.explain().live[0]) == (cached_steps, first_live)
    assert_same_samples(cached, dataset)
    READS.clear()
    assert sum(map(len, loader(cached, 3, collate_fn=list))) == len(dataset)
    assert not READS
    if backend == "lmdb":
        assert cache(make(folder), path=path)._found


def test_ragged_samples_reach_a_padding_collate_fn(folder):
    def pad(samples):
        return pad_sequence([torch.as_tensor(tokens) for tokens, _ in samples], batch_first=True)

    dataset = Listed(["word " * n for n in range(1, 9)], tokenize)
    expected = list(torch.utils.data.DataLoader(dataset, 3, collate_fn=pad))
    assert_same(list(loader(cache(dataset), 3, collate_fn=pad)), expected)


def test_the_splits_of_a_dataset_are_read_by_one_build_each():
    whole = Listed(Source(torch.zeros(1) for _ in range(600)), turn_noise)
    READS.clear()
    for part in random_split(whole, [400, 200]):
        cache(part)
    counts = np.bincount(READS)
    assert counts.min() == np.median(counts) == 2  # Once more, to compare.
    assert (counts > 2).sum() <= 32  # The probes.


def turn_noise(x):
    return x + torch.rand(1)


def test_hugging_face_transforms_that_see_a_whole_batch():
    def padded(batch):
        return {"ids": pad_sequence([torch.rand(1 + label) for label in batch["label"]], batch_first=True)}

    def by_column(batch):
        return {name: [torch.rand(2) for _ in batch["label"]] for name in "xy"}

    cached = cache(table(padded))
    assert next(iter(loader(cached, 4)))["ids"].shape == (4, 4)
    assert cached.explain().route == cache(table(by_column)).explain().route == "recorded"
