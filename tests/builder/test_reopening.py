"""Promise 4 for what a fingerprint of code cannot see: source files, late cuts, and the recheck."""

import itertools
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from cachedata import CacheError, CacheWarning, deterministic, stochastic
from cachedata.builder import reuse
from cachedata.runtime.platform.files import read_at
from cachedata.storage import sources
from tests.support import common, disk
from tests.support.common import (
    Custom,
    Listed,
    assert_same,
    assert_same_samples,
    augmentation,
    loader,
    pictures,
    write_image_folder,
)
from tests.support.disk import (
    Files,
    Logged,
    both_backends,
    builds,
    lasting,
    on_read,
    read_in_c,
    rewrite_unnoticed,
    unseen_variable,
    write_files,
)

blind, wrap = disk.blind, disk.wrap

NUMBERS = [torch.tensor([float(n)]) for n in range(300)]


@both_backends
@pytest.mark.parametrize("workers", [0, 2])
def test_changes_to_a_folders_files(wrap, blind, tmp_path, kind, workers):
    (images := tmp_path / "images").mkdir()
    write_image_folder(images)
    pictures(1)[0].save(bitmap := images / "class1" / "005.bmp")

    def said():
        return wrap(ImageFolder(images, augmentation()), kind, num_workers=workers)

    assert (said(), said()) == ("", None)
    rewrite_unnoticed(bitmap, bitmap.read_bytes()[:-9] + bytes(range(9)))
    assert f"{bitmap} has changed" in said()
    shutil.copy(bitmap, images / "class2")
    assert "the list of files" in said()
    (images / "class2" / "005.bmp").rename(images / "class0" / "005.bmp")
    assert "the list of labels" in said()
    (images / "class0" / "000.jpg").unlink()
    assert "the list of files" in said()
    assert said() is None
    relabelled = ImageFolder(images, augmentation())
    relabelled.samples[3] = relabelled.samples[3][0], 2
    assert "the list of labels" in wrap(relabelled, kind)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_files_of_a_users_own_class(wrap, blind, tmp_path, workers):
    dataset = write_files(tmp_path / "files", 100)
    assert (wrap(dataset, num_workers=workers), wrap(dataset)) == ("", None)
    rewrite_unnoticed(dataset.folder / "61.txt", b"99999")
    assert "61.txt has changed" in wrap(dataset)
    (dataset.folder / "62.txt").unlink()
    before = builds(tmp_path / "root")
    with pytest.raises(CacheError, match="sample 62 failed to load"):
        wrap(dataset)
    assert builds(tmp_path / "root") == before


def test_files_that_were_only_touched_or_copied(wrap, tmp_path, monkeypatch):
    dataset = write_files(tmp_path / "files", 30)
    wrap(dataset)
    shutil.copytree(dataset.folder.rename(tmp_path / "old"), dataset.folder, copy_function=shutil.copyfile)
    assert wrap(dataset) is None
    with monkeypatch.context() as patch:
        patch.setattr(sources, "content_hash", None)  # They are not read a second time.
        assert wrap(dataset) is None
    rewrite_unnoticed(dataset.folder / "7.txt", b"99999")
    assert "7.txt has changed" in wrap(dataset)


def test_a_relative_path_from_another_folder(wrap, blind, tmp_path, monkeypatch):
    for name, text in (("one", "1"), ("two", "2")):
        monkeypatch.chdir(write_files(tmp_path / name, 20).folder)
        Path("13.txt").write_text(text)
        assert wrap(Files(Path(), 20)) is not None


def lists_a_folder(self, index):
    return sorted(os.listdir(self.place / "frames")) if index == 13 else None


def tries_a_file(self, index):
    with suppress(FileNotFoundError):
        return (self.place / "frames" / f"{index}.txt").read_text()


def loads_once(self, index):
    if "table" not in LOADED:
        LOADED["table"] = (self.place / "table").read_bytes()
    return LOADED["table"][index]


LOADED = {}


@pytest.mark.parametrize("getitem", [lists_a_folder, tries_a_file, loads_once])
def test_other_ways_to_depend_on_files(wrap, blind, tmp_path, getitem):
    dataset = Custom(getitem, range(40))
    dataset.place = tmp_path
    (tmp_path / "frames").mkdir()
    (tmp_path / "table").write_bytes(bytes(40))
    LOADED.clear()
    assert (wrap(dataset, num_workers=2), wrap(dataset)) == ("", None)
    (tmp_path / "frames" / "13.txt").write_text("new")
    (tmp_path / "table").write_bytes(bytes(range(40)))
    LOADED.clear()
    assert str(tmp_path) in wrap(dataset)


@pytest.mark.parametrize(
    "hold", [lambda path: np.memmap(path, mode="r")[2:], lambda path: path.open("rb", 0)]
)
def test_a_file_that_is_held_open(wrap, blind, tmp_path, hold):
    def getitem(self, index):
        return int(self.held[index]) if hasattr(self.held, "shape") else read_at(self.held.fileno(), 1, index)

    dataset = Custom(getitem, range(40))
    (tmp_path / "data").write_bytes(bytes(50))
    dataset.held = hold(tmp_path / "data")
    assert (wrap(dataset), wrap(dataset)) == ("", None)
    rewrite_unnoticed(tmp_path / "data", bytes(range(50)))
    assert "data has changed" in wrap(dataset)


def test_a_live_steps_files_are_no_source(wrap, tmp_path):
    def noise(x):
        return x + random.random() * int((tmp_path / "level").read_text())

    for level, said in (("1", ""), ("22", None)):
        (tmp_path / "level").write_text(level)
        assert wrap(Listed(NUMBERS[:20], noise)) == said


@pytest.mark.posix
def test_listed_files_count_whoever_opens_them(wrap, blind, tmp_path):
    paths = sorted(write_files(tmp_path / "files", 100).folder.iterdir())
    dataset = Custom(lambda self, i: read_in_c(self.items[i]), paths)
    assert (wrap(dataset), wrap(dataset)) == ("", None)
    rewrite_unnoticed(paths[61], b"99999")
    assert paths[61].name in wrap(dataset)


@pytest.mark.posix
@both_backends
def test_the_recheck_notices_what_the_fingerprint_cannot(wrap, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(reuse, "RECHECK_SECONDS", 60)
    dataset = Custom(lambda self, i: unseen_variable(f"sample_{i}"), range(12))
    wrap(dataset, kind)
    for index in range(12):  # Probed or not.
        monkeypatch.setenv(f"SAMPLE_{index}", "changed")
        assert f"sample {index} differs" in wrap(dataset, kind)
    assert len(os.listdir(tmp_path / "root")) == 1


def test_a_refuted_cache_stays_so_if_its_rebuild_fails(wrap, tmp_path, monkeypatch):
    dataset = Logged(NUMBERS, lambda x: x + int(unseen_variable("shift")), tmp_path / "log")
    monkeypatch.setenv("SHIFT", "1")
    wrap(dataset)
    monkeypatch.setenv("SHIFT", "2")
    with on_read(lambda index: 1 / (index != 5)), pytest.raises(CacheError, match="sample 5"):
        wrap(dataset)
    monkeypatch.setattr(reuse.Search, "_recheck", lambda self, store: None)
    assert "differs from what is stored" in wrap(dataset)


def test_the_recheck_keeps_to_its_time(wrap, tmp_path, monkeypatch):
    dataset = Logged(NUMBERS, None, tmp_path / "log")
    wrap(dataset)
    counts = []
    for seconds in (-1, 60):
        monkeypatch.setattr(reuse, "RECHECK_SECONDS", seconds)
        dataset.take_reads()
        wrap(dataset, truth=False)
        counts.append(len(set(dataset.take_reads())))
    assert counts[0] == 4 < 12 < counts[1]


def draws_for(*special):
    return lambda x: x + random.random() if int(x) in special else x


def counting():
    calls = itertools.count()
    return lambda x: x + next(calls) // 100


class Counts:
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return x


LATE = {
    "nothing late": (lambda: [abs, Counts(), stochastic(abs)], 2),
    "one sample draws": (lambda: [abs, draws_for(123)], 1),
    "three samples draw": (lambda: [abs, draws_for(200), draws_for(123), draws_for(61)], 1),
    "no probe shows why": (lambda: [v1.Normalize([0], [1]), counting()], 1),
}


@pytest.mark.parametrize(("steps", "cached"), LATE.values(), ids=list(LATE))
def test_reopening_keeps_the_cut_and_reads_at_most_32_times(wrap, tmp_path, monkeypatch, steps, cached):
    monkeypatch.setattr(reuse, "RECHECK_SECONDS", 60)
    for expected in ("", None):
        dataset = Logged([x.view(1, 1, 1) for x in NUMBERS], v1.Compose(steps()), tmp_path / "log")
        dataset.epoch = 0
        assert wrap(dataset, truth=False) == expected
        assert len(wrap.cached.explain().cached) == cached
        reads = dataset.take_reads()
    assert 0 < len(reads) <= 32


def test_a_late_random_step_stays_random_after_reopening(wrap):
    for _ in range(2):
        wrap(Listed(NUMBERS, draws_for(123)), num_workers=2)
        first, second = (next(iter(loader(wrap.cached, 300)))[0] for _ in range(2))
        assert (first != second).nonzero()[:, 0].tolist() == [123]


def test_a_step_that_turns_random_is_not_served_from_the_cache(wrap):
    wrap(Listed(NUMBERS, abs))
    assert wrap(Listed(NUMBERS, stochastic(abs)))
    assert wrap.cached.explain().live == ["abs"]


def test_transforms_that_only_some_samples_call(wrap):
    def getitem(self, index):
        item = self.items[index]
        if index == 200:
            return self.transform(item) * 2
        return self.augment(item) if index == 123 else self.transform(item)

    dataset = Custom(getitem, pictures(300, (2, 2)), v1.ToTensor())
    dataset.augment = v1.RandomInvert()
    assert (wrap(dataset), wrap(dataset)) == ("", None)


@pytest.mark.parametrize("draw", [random.random, lambda: np.random.default_rng().random()])
def test_a_frozen_step_stays_frozen(wrap, draw):
    dataset = Listed(NUMBERS[:30], deterministic(lambda x: x + draw()))
    wrap(dataset, truth=False)
    first = list(wrap.cached)
    assert wrap(dataset, truth=False) is None
    assert_same(list(wrap.cached), first)


def test_a_sum_whose_last_bit_depends_on_the_thread_count(wrap):
    items = list(torch.rand(4, 3, 300, 300, generator=torch.Generator().manual_seed(0)))
    dataset = Listed(items, lambda x: (x.mean(), x.square().sum(), x.sqrt().sum()))
    assert [wrap(dataset, truth=False, num_workers=2) for _ in range(2)] == ["", None]


def test_what_cannot_be_split_leaves_nothing(tmp_path):
    with pytest.warns(CacheWarning, match="sample 123") as caught:
        lasting(Custom(lambda self, i: random.random() if i == 123 else 0, NUMBERS), tmp_path)
    assert [warning.filename for warning in caught] == [common.__file__]
    assert os.listdir(tmp_path) == []


def test_reopening_leaves_the_generators_alone(wrap):
    for _ in range(2):
        common.seed_all(0)
        expected = common.next_draws()
        common.seed_all(0)
        wrap(Listed(pictures(40), augmentation()), truth=False)
        assert common.next_draws() == expected


def test_assigning_a_transform_finds_or_builds_on_disk(wrap, tmp_path):
    wrap(Listed(pictures(), augmentation()))
    for steps, count in ((v1.RandomInvert(), 1), (v1.Resize(5), 2)):
        wrap.cached.transform = steps
        assert_same_samples(wrap.cached, Listed(pictures(), steps))
        assert len(builds(tmp_path / "root")) == count


def test_a_cache_of_a_cache(wrap):
    inner = [common.cache(Listed(NUMBERS[:20], lambda x, k=k: x + k)) for k in (1, 1, 2)]
    assert [wrap(Subset(cached, range(9))) is None for cached in inner] == [False, True, False]
