"""The adapter, against the real package."""

import numpy as np
import pytest
import torch

from cachedata import CachedDataset, CacheError
from tests.support.common import Custom, assert_same, cache, loader, pictures


@pytest.fixture(scope="module")
def A():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
        return pytest.importorskip("albumentations")


def with_mask(self, index):
    result = self.transform(image=self.items[index], mask=self.items[index][:, :, 0] // 64)
    return result["image"], result["mask"]


def with_boxes(self, index):
    count = index % 4
    result = self.transform(
        image=self.items[index],
        bboxes=[[1.3 + 4 * n, 2, 4.1 + 4 * n, 9] for n in range(count)],
        names=[f"name {(index + n) % 7}" for n in range(count)],
        keypoints=np.array([[3.0, 4.0], [12.5, 1.0]]),
    )
    return result["image"], result["bboxes"], result["names"], result["keypoints"]


def annotated(A, steps):
    compose = A.Compose(steps, A.BboxParams("pascal_voc", ["names"]), A.KeypointParams("xy"))
    return Custom(with_boxes, pictures(kind="array"), compose)


@pytest.mark.parametrize("backend", ["memory", "lmdb", "zarr"])
def test_each_sample_is_one_that_the_package_gives(A, backend, tmp_path):
    def make():
        return annotated(A, [A.Resize(20, 24), A.CenterCrop(18, 14), A.HorizontalFlip(), A.Normalize()])

    path = None if backend == "memory" else tmp_path
    cached, truth = cache(make(), backend=backend, path=path, num_workers=0 if path else 2), make()
    assert cached.explain().cached == ["Resize", "CenterCrop"]
    assert cached.explain().live == ["HorizontalFlip", "Normalize"]
    matches = 0
    for index in reversed(range(12)):
        sample = cached[index]
        for p in (0, 1):
            truth.transform[2].p = p
            if np.array_equal((expected := truth[index])[0], sample[0]):
                assert_same(sample, expected)
                matches += 1
    assert matches == 12
    assert len({cached[1][0].tobytes() for _ in range(40)}) == 2
    if path:
        assert cache(make(), path=path)._found
        with pytest.raises(CacheError, match="without its source"):
            CachedDataset.open(path)


def test_a_cache_opens_without_its_source_though_the_dataset_drops_part_of_the_result(A, tmp_path):
    def getitem(self, index):
        return self.transform(image=self.items[index], mask=self.items[index] // 2)["image"]

    items = pictures(kind="array")
    cache(Custom(getitem, items, A.Compose([A.CenterCrop(8, 8), A.HorizontalFlip()])), path=tmp_path)
    assert_same(CachedDataset.open(tmp_path)[3], items[3][2:10, 3:11])


def test_a_constant_pipeline_is_cached_whole(A):
    dataset = annotated(A, [A.LongestMaxSize(20), A.PadIfNeeded(20, 20), A.HorizontalFlip(p=1)])
    cached = cache(dataset)
    assert cached.explain().live == []
    assert_same(list(cached), [dataset[index] for index in range(12)])


@pytest.mark.parametrize(
    "make",
    [
        lambda A: A.GaussNoise(p=0.001),
        lambda A: A.RandomCrop(8, 8),
        lambda A: A.PadIfNeeded(30, 30, position="random"),
        lambda A: A.OneOf([A.Blur(p=1), A.InvertImg(p=1)], p=1),
    ],
)
def test_what_may_draw_stays_live(A, make):
    explanation = cache(
        Custom(with_mask, pictures(kind="array"), A.Compose([A.Resize(12, 12), make(A)]))
    ).explain()
    assert (explanation.cached, explanation.live) == (["Resize"], [type(make(A)).__name__])


@pytest.mark.parametrize("how", ["cut", "whole", "inside a lambda"])
def test_nothing_repeats_across_workers_ranks_or_epochs_and_a_seed_repeats_it_all(A, how):
    steps = A.Compose([A.Resize(8, 8), A.GaussNoise(p=1)], p=0.9999 if how == "whole" else 1, seed=3)
    items = pictures(1, kind="array") * 8
    dataset = Custom(with_mask, items, steps)
    if how == "inside a lambda":
        dataset = Custom(lambda self, i: [self.transform(items[i])], items, lambda x: steps(image=x)["image"])
    cached = cache(dataset)

    def images(workers, rank):
        sampler = torch.utils.data.DistributedSampler(cached, 2, rank, shuffle=False)
        batches = loader(cached, 2, sampler=sampler, num_workers=workers, seed=0)
        return [image.numpy().tobytes() for _ in range(2) for batch in batches for image in batch[0]]

    assert len({*images(2, 0), *images(0, 1)}) == 16
    assert images(2, 0) == images(0, 0)


def test_a_cached_steps_settings_count_and_a_live_ones_do_not(A, tmp_path):
    def found(side, p):
        steps = A.Compose([A.Resize(side, side), A.HorizontalFlip(p=p)])
        return cache(Custom(with_mask, pictures(kind="array"), steps), path=tmp_path)._found

    assert [found(8, 0.5), found(8, 0.2), found(9, 0.5)] == [False, True, False]
    steps = A.Compose([A.Resize(8, 8), A.HorizontalFlip()])
    cached = cache(dataset := Custom(with_mask, pictures(kind="array"), steps))
    pipeline = cached._for_epoch()
    assert dataset[0] and list(loader(cached, 12)) and cached._for_epoch() is pipeline
    steps[0].height = 10
    assert next(iter(loader(cached, 12)))[0].shape == (12, 10, 8, 3)
