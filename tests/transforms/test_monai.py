"""MONAI's pipelines, against the same pipelines under MONAI's own dataset and loader."""

import numpy as np
import pytest
import torch
from torch.utils import data

from cachedata import CacheWarning, stochastic
from cachedata.records.decode import Decoder
from tests.support.common import Custom, cache, loader
from tests.support.volumes import assert_whole, write_volumes

monai = pytest.importorskip("monai")
T = monai.transforms
KEYS = "image", "label"
pytestmark = pytest.mark.usefixtures("one_thread", "one_probe")


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return write_volumes(tmp_path_factory.mktemp("volumes"))


def loading(spacing=1.0):
    return [
        T.LoadImaged(KEYS),
        T.EnsureChannelFirstd(KEYS),
        T.Orientationd(KEYS, "RAS", labels=None),
        T.Spacingd(KEYS, [spacing] * 3, mode=("bilinear", "nearest")),
        T.ScaleIntensityRanged("image", -100, 200, 0, 1, clip=True),
        T.CropForegroundd(KEYS, "image"),
    ]


LOADING = [type(step).__name__ for step in loading()]
CROPS = {
    "label": lambda: T.RandCropByPosNegLabeld(KEYS, "label", (16,) * 3, num_samples=3, image_key="image"),
    "classes": lambda: T.RandCropByLabelClassesd(KEYS, "label", (16,) * 3, num_classes=3, num_samples=3),
    "samples": lambda: T.RandSpatialCropSamplesd(KEYS, (16,) * 3, 3),
    "image alone": lambda: T.RandSpatialCropd("image", (16,) * 3),
}


def training(cases, crop="label", *more, **options):
    steps = [*loading(), CROPS[crop](), *more, T.RandFlipd(KEYS, 0.5, 0)]
    return monai.data.Dataset(cases, T.Compose(steps, **options))


def assert_same_samples(cached, dataset, addresses=False):
    """The crops by label note the address of a transform that they have dropped."""
    for index in range(len(dataset)):
        dataset.transform.set_random_state(index)
        expected = dataset[index]
        dataset.transform.set_random_state(index)
        assert_whole(cached[index], expected, addresses)


def edit_in_place(sample):
    sample["image"] += sample["image"].mean()
    return sample


@pytest.mark.parametrize("crop", CROPS)
def test_patches_are_monais_own_and_no_volume_is_copied(crop, cases, monkeypatch):
    # Patches overlap, so this shows whether they share memory, and the mean depends on their strides.
    dataset = training(cases, crop, edit_in_place)
    cached = cache(dataset)
    assert cached.explain().cached[:6] == LOADING
    assert cached.explain().live[0] == type(CROPS[crop]()).__name__
    sizes, read = [], Decoder._tensor
    monkeypatch.setattr(Decoder, "_tensor", lambda *args: sizes.append((out := read(*args)).numel()) or out)
    for _ in range(2):
        assert_same_samples(cached, dataset)
    assert max(sizes) <= 16


def test_a_crop_by_label_searches_only_the_slices_that_it_draws(cases, monkeypatch):
    cached, shapes, nonzero = cache(training(cases)), [], torch.nonzero
    monkeypatch.setattr(torch, "nonzero", lambda flat: shapes.append(len(flat)) or nonzero(flat))
    cached[0]
    assert len(shapes) == 6
    assert max(shapes) < 32 * 32


def test_a_new_threshold_takes_effect(cases):
    dataset = training(cases)
    cached = cache(dataset)
    dataset.transform.transforms[6].cropper.image_threshold = 0.9
    dataset.transform.transforms[4].scaler.a_max = 300
    list(loader(cached, 2))
    assert_same_samples(cached, dataset)


@pytest.mark.parametrize("backend", ["memory", "zarr"])
def test_invertd_leads_back_to_the_file(backend, cases, tmp_path):
    options = {} if backend == "memory" else {"backend": backend, "path": tmp_path}
    cache(monai.data.Dataset(cases, T.Compose(loading())), **options)
    dataset = monai.data.Dataset(cases, T.Compose(loading()))  # Its transforms have other addresses.
    cached = cache(dataset, **options)
    assert cached._found == (backend != "memory")
    assert cached.explain().cached[:6] == LOADING
    assert_same_samples(cached, dataset, addresses=True)
    invert = T.Invertd("label", dataset.transform, "label")
    (ours,), (theirs,) = (
        monai.data.decollate_batch(next(iter(batches)))
        for batches in (loader(cached), monai.data.DataLoader(dataset))
    )
    assert invert(ours)["label"].shape == (1, 30, 28, 20)
    assert torch.equal(invert(ours)["label"].affine, invert(theirs)["label"].affine)
    assert torch.equal(invert(ours)["label"], invert(theirs)["label"])


def test_a_cache_on_disk_follows_the_cached_steps_alone(cases, tmp_path):
    cache(training(cases), path=tmp_path)
    dataset = training(cases, "label", T.RandShiftIntensityd("image", 0.1, prob=1))
    cached = cache(dataset, path=tmp_path)
    assert cached._found
    assert_same_samples(cached, dataset)
    dataset.transform.transforms = *loading(1.01), *dataset.transform.transforms[6:]
    assert not cache(dataset, path=tmp_path)._found


@pytest.mark.parametrize("workers", [0, 2])
def test_lists_of_patches_collate_as_under_monais_loader(workers, cases):
    dataset = training(cases)
    cached, theirs = (
        cache(dataset, num_workers=workers),
        next(iter(monai.data.DataLoader(dataset, batch_size=2))),
    )
    ours = next(iter(loader(cached, 2, seed=1, num_workers=workers)))
    for batch in (ours, next(iter(monai.data.DataLoader(cached, batch_size=2, num_workers=workers)))):
        assert list(batch) == list(theirs)
        assert batch["image"].shape == theirs["image"].shape == (6, 1, 16, 16, 16)
        assert batch["image"].affine.shape == (6, 4, 4)
        assert batch["label"].meta["filename_or_obj"] == theirs["label"].meta["filename_or_obj"]
    assert torch.equal(ours["image"], next(iter(loader(cached, 2, seed=1)))["image"])
    assert not torch.equal(ours["image"], next(iter(loader(cached, 2, seed=2)))["image"])
    assert len(next(iter(loader(cached, 2, collate_fn=data.default_collate)))) == 3


def test_lazy_and_nested_composes(cases):
    dataset = training(cases, "samples", lazy=True)
    assert_same_samples(cache(dataset), dataset)
    steps = [T.Compose(loading()), T.Compose([stochastic(edit_in_place), T.RandFlipd(KEYS, 0.5)])]
    cached = cache(dataset := monai.data.Dataset(cases, T.Compose(steps)))
    assert (cached.explain().cached, cached.explain().live) == (LOADING, ["edit_in_place", "RandFlipd"])
    assert_same_samples(cached, dataset, addresses=True)


@pytest.mark.parametrize("crop", [T.RandSpatialCrop((8, 8, 8)), T.RandSpatialCropSamples((8, 8, 8), 2)])
def test_transforms_of_arrays(crop, cases):
    steps = [T.LoadImage(ensure_channel_first=True), T.ScaleIntensity(), crop, T.NormalizeIntensity()]
    dataset = monai.data.Dataset([case["image"] for case in cases], T.Compose(steps))
    assert_same_samples(cache(dataset), dataset, addresses=True)


def test_a_step_of_the_users_that_draws_is_not_frozen(cases):
    def noise(sample):
        return {**sample, "image": sample["image"] + np.random.rand()}

    cached = cache(
        monai.data.Dataset(cases, T.Compose([*loading()[:2], noise, *loading()[2:], CROPS["label"]()]))
    )
    assert cached.explain().cached == LOADING[:2]
    assert len(cached[0]) == 3


def test_a_transform_that_was_never_seeded_is_seen_to_draw():
    flip = T.RandFlip(1e-9)
    dataset = Custom(lambda self, index: flip(self.items[index]), list(torch.rand(2, 1, 3, 3)))
    with pytest.warns(CacheWarning, match="draws random numbers"):
        cache(dataset)


def test_two_pipelines_that_are_seeded_alike_stay_in_step():
    def pair(self, index):
        return self.transform(self.items[index]), self.target_transform(self.items[index].clone())

    dataset = Custom(
        pair, list(torch.rand(8, 1, 9, 9)), T.Compose([T.EnsureType(), T.RandSpatialCrop((4, 4))])
    )
    dataset.target_transform = T.Compose([T.EnsureType(), T.RandSpatialCrop((4, 4))])
    for transform in (dataset.transform, dataset.target_transform):
        transform.set_random_state(0)
    assert torch.equal(*next(iter(loader(cache(dataset), 8))))


def test_a_compose_that_is_called_with_keywords_is_one_step(tmp_path):
    def build(offset):
        steps = T.Compose([T.EnsureType(track_meta=False), torch.neg, lambda image: image + offset])
        items = list(torch.zeros(2, 1, 2, 2))
        return cache(
            Custom(lambda self, i: self.transform(self.items[i], lazy=False), items, steps), path=tmp_path
        )

    first = build(1)
    assert first.explain().cached == ["Compose"]
    assert build(2).explain().path != first.explain().path


def test_code_that_was_not_tested_is_not_taken_apart(cases, monkeypatch):
    execute = T.compose.execute_compose
    monkeypatch.setattr(T.compose, "execute_compose", lambda *args, **kwargs: execute(*args, **kwargs))
    dataset = training(cases)
    cached = cache(dataset)
    assert cached.explain().route == "recorded"
    assert_same_samples(cached, dataset)
