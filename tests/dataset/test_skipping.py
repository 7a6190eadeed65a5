"""on_error="skip": unreadable samples are left out and listed, and nothing else shifts."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from cachedata import CachedDataset, CacheError, CacheWarning, stochastic
from tests.support.common import (
    Custom,
    Listed,
    assert_same,
    assert_same_samples,
    augmentation,
    cache,
    loader,
    pictures,
    write_image_folder,
)
from tests.support.disk import Logged, builds, every_store, lasting, on_read

#: Probes, a whole shard, and one that only the build reads.
BROKEN = [0, *range(16, 24), 37, 63]
KEPT = [index for index in range(64) if index not in BROKEN]


@pytest.fixture
def dataset(tmp_path):
    (tmp_path / "images").mkdir()
    dataset = ImageFolder(
        write_image_folder(tmp_path / "images", 64), v1.Compose([v1.Resize((12, 12)), augmentation()])
    )
    for index in BROKEN:
        path = Path(dataset.samples[index][0])
        path.write_bytes(path.read_bytes()[: 300 * (index % 2)])
    return dataset


@every_store
@pytest.mark.parametrize("workers", [0, 2])
def test_they_are_left_out_and_listed(dataset, tmp_path, kind, workers, capsys):
    for _ in range(1 if kind == "memory" else 2):
        cached = lasting(dataset, tmp_path / "root", kind, on_error="skip", num_workers=workers)
        assert_same_samples(cached, Subset(dataset, KEPT))
        skipped = cached.explain().skipped
        listed = [(entry.index, entry.file) for entry in skipped]
        assert listed == [(n, dataset.samples[n][0]) for n in BROKEN]
        assert "cannot identify image file" in skipped[0].error
        for text in (capsys.readouterr().err, str(cached.explain())):
            assert "left out 11 unreadable samples" in text
            assert skipped[0].file in text
            assert "rebuilding" not in text
        assert cached.samples == cached.imgs == [dataset.samples[index] for index in KEPT]
        assert cached.targets == torch.cat([labels for _, labels in loader(cached, 16)]).tolist()
        assert cached.classes == dataset.classes
    if kind != "memory":
        opened = CachedDataset.open(tmp_path / "root")
        assert ([label for _, label in opened], opened.explain().skipped) == (cached.targets, skipped)


def test_a_cache_with_gaps_serves_only_those_who_asked(dataset, tmp_path):
    lasting(dataset, tmp_path / "root", on_error="skip")
    with pytest.raises(CacheError, match=r'(?s)sample 0 .*on_error="skip"'):
        lasting(dataset, tmp_path / "root")
    pictures(1)[0].save(dataset.samples[37][0])
    assert len(lasting(dataset, tmp_path / "root", on_error="skip")) == len(KEPT) + 1


def test_a_passing_failure_is_tried_again_on_reopening(tmp_path, capsys):
    dataset = Logged(range(80), None, tmp_path / "log")
    with on_read(lambda index: 1 / (index != 37)):
        assert len(lasting(dataset, tmp_path / "root", on_error="skip")) == 79
        dataset.take_reads()
        lasting(dataset, tmp_path / "root", on_error="skip")
    assert len(builds(tmp_path / "root")) == 1
    assert len(dataset.take_reads()) <= 32
    assert len(lasting(dataset, tmp_path / "root", on_error="skip")) == 80
    assert "sample 37 was skipped, and now loads" in capsys.readouterr().err


def test_per_sample_attributes():
    dataset = Custom(lambda self, i: 1 // (i != 1), range(3))
    dataset.targets, dataset.labels, dataset.samples = torch.arange(3), np.arange(3), ("a", "b", "c")
    dataset.weights, dataset.classes, dataset.name, dataset.size = [1, 2, 3], list("xyz"), "abc", (4, 4)
    cached = cache(dataset, on_error="skip")
    assert_same(
        (cached.targets, cached.labels, cached.samples), (torch.tensor([0, 2]), np.array([0, 2]), ("a", "c"))
    )
    assert (cached.classes, cached.name, cached.size) == (["x", "y", "z"], "abc", (4, 4))
    assert not hasattr(cached, "weights")
    with pytest.raises(CacheError, match=r"'weights' .* would not line up"):
        cached.weights  # noqa: B018
    with pytest.raises(CacheError, match="would not line up"):
        cached.targets = [5, 6]
    cached.getitem = lambda self, i: i
    assert (cached.weights, len(cached.targets)) == ([1, 2, 3], 3)


def test_a_live_steps_error_names_the_right_file(dataset):
    armed = []
    cached = cache(dataset, stochastic(lambda x: 1 / 0 if armed else x), on_error="skip")
    armed.append(True)
    for read in (lambda: cached[0], lambda: cached.__getitems__([0])):
        with pytest.raises(CacheError, match=re.escape(dataset.samples[1][0])):
            read()


def test_an_image_that_fails_only_when_decoded(dataset):
    path = Path(dataset.samples[5][0])
    path.write_bytes(path.read_bytes()[:900])
    lazy = Custom(lambda self, i: Image.open(self.items[i][0]), dataset.samples)
    assert [entry.index for entry in cache(lazy, on_error="skip").explain().skipped] == sorted([5, *BROKEN])


def test_a_fault_in_the_transform_is_not_skipped():
    with pytest.raises(CacheError, match=r"All 12 samples.*failed in Normalize"):
        cache(Listed(pictures(), v1.Normalize([0], [1])), on_error="skip")
    with pytest.warns(CacheWarning, match=r"sample 37 cannot be stored"):
        cache([object() if index == 37 else 1 for index in range(80)], on_error="skip")


def test_a_sample_that_only_fails_with_a_placeholder_is_not_skipped():
    def getitem(self, index):
        result = self.transform(self.items[index])
        return {float: result}[type(result)] if index == 37 else result

    with pytest.warns(CacheWarning, match="runs uncached, and skips no samples"):
        assert len(cache(Custom(getitem, range(80), lambda n: n + random.random()), on_error="skip")) == 80
