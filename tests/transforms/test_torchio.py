"""TorchIO's pipelines, against the same pipelines under TorchIO's own dataset, loader and queue."""

import pytest
import torch

from tests.support.common import cache, loader, next_draws, seed_all
from tests.support.volumes import assert_whole, write_volumes

tio = pytest.importorskip("torchio")
pytestmark = pytest.mark.usefixtures("one_thread", "one_probe")
LOADING = ["ToCanonical", "Resample", "ZNormalization", "CropOrPad"]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return write_volumes(tmp_path_factory.mktemp("volumes"))


def subjects(cases, transform):
    each = [
        tio.Subject(ct=tio.ScalarImage(case["image"]), organ=tio.LabelMap(case["label"]), age=40 + index)
        for index, case in enumerate(cases)
    ]
    return tio.SubjectsDataset(each, transform)


def loading(spacing=2):
    normalize = tio.ZNormalization(masking_method=tio.ZNormalization.mean)
    # CropOrPad calls other transforms, and so draws more often for some sizes than for others.
    return [tio.ToCanonical(), tio.Resample(spacing), normalize, tio.CropOrPad((19, 16, 15))]


def training(spacing=2):
    return tio.Compose([tio.Compose(loading(spacing)), tio.RandomFlip(), tio.RandomNoise(p=0.5)])


def assert_same_samples(cached, dataset):
    for index in range(len(dataset)):
        seed_all(index)
        expected = dataset[index], next_draws()
        seed_all(index)
        assert_whole((sample := cached[index], next_draws()), expected)
        assert sample.ct is sample["ct"]


def noise(subject):
    subject.ct.set_data(subject.ct.data + torch.rand(1))
    return subject


@pytest.mark.parametrize(
    ("transform", "steps"),
    [
        (training(), LOADING),
        (tio.Compose(loading()), LOADING),
        (tio.Compose([*loading()[:2], noise, *loading()[2:]]), LOADING[:2]),
        (tio.Compose([tio.ToCanonical(), tio.Resample(2, p=0.5)]), LOADING[:1]),
        (tio.Compose([tio.Lambda(lambda values: values // 2), tio.RandomFlip()]), ["Lambda"]),
        (tio.Compose(loading(), p=0.5), []),
        (tio.Resample(2), ["Resample"]),
        (tio.RandomFlip(), []),
        (None, []),
    ],
)
def test_subjects_come_back_whole(transform, steps, cases):
    dataset = subjects(cases, transform)
    cached = cache(dataset)
    assert (cached.explain().backend, cached.explain().cached) == ("memory", steps)
    assert_same_samples(cached, dataset)
    assert not any(subject.ct._loaded for subject in dataset.dry_iter())


@pytest.mark.parametrize("transform", [training, lambda spacing: tio.Compose(loading(spacing))])
def test_on_disk(transform, cases, tmp_path):
    cache(subjects(cases, transform(2)), path=tmp_path, num_workers=2)
    cached = cache(dataset := subjects(cases, transform(2)), path=tmp_path)
    assert (cached._found, cached.explain().cached) == (True, LOADING)
    assert_same_samples(cached, dataset)
    assert not cache(subjects(cases, transform(2.01)), path=tmp_path)._found


def test_the_history_can_be_inverted(cases):
    dataset = subjects(cases, tio.Compose([tio.Pad(2), tio.RandomFlip(flip_probability=1)]))
    restored = cache(dataset)[1].apply_inverse_transform()
    assert torch.equal(restored.ct.data, tio.ScalarImage(cases[1]["image"]).data)


def test_changes_take_effect(tmp_path):
    cases = write_volumes(tmp_path, 2)
    dataset = subjects(cases, training())
    cached = cache(dataset)
    dataset._transform[0][1].image_interpolation = "nearest"
    list(loader(cached, 2))
    assert_same_samples(cached, dataset)
    tio.Flip(0)(tio.ScalarImage(cases[1]["image"])).save(cases[1]["image"])
    list(loader(cached, 2))
    assert_same_samples(cached, dataset)


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_those_of_torchios_loader(workers, cases):
    dataset = subjects(cases, tio.Compose([*loading(), tio.RandomFlip(flip_probability=1)]))
    ours = list(loader(cache(dataset), 2, num_workers=workers))
    assert_whole(ours, list(tio.SubjectsLoader(dataset, batch_size=2)))


def test_a_queue_of_patches(cases):
    queue = tio.Queue(cache(subjects(cases, training())), 8, 2, tio.UniformSampler(8))
    batches = list(tio.SubjectsLoader(queue, batch_size=4))
    assert [batch["ct"][tio.DATA].shape for batch in batches] == [(4, 1, 8, 8, 8)]
