"""What does not fit raw is encoded, and what does not fit then is read from the source."""

import gc
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from torch.utils import data
from torchvision.datasets import ImageFolder

from cachedata.builder import budget, memory_fill
from cachedata.builder.build import planning
from cachedata.builder.estimate import estimate
from cachedata.builder.probing import probe
from cachedata.runtime.platform import limits
from tests.support.common import Listed, assert_same, assert_same_samples, cache, pictures
from tests.support.disk import Logged, both_backends, files_in, folder_of, lasting, on_read
from tests.support.jpegs import epoch, jpeg_of, photo, training, write_photos


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    dataset = ImageFolder(write_photos(tmp_path_factory.mktemp("many"), 60), training())
    raw = cache(dataset)
    return SimpleNamespace(dataset=dataset, nbytes=raw.explain().nbytes, batches=epoch(raw))


@pytest.fixture
def memory(monkeypatch):
    """A machine on which this process has no other caches."""
    memory = SimpleNamespace(free=0, held=0)
    monkeypatch.setattr(limits, "free_memory", lambda: memory.free)
    monkeypatch.setattr(budget, "held_bytes", lambda: memory.held)
    return memory


@pytest.mark.parametrize(("kind", "workers"), [("memory", 0), ("memory", 2), ("lmdb", 0), ("zarr", 2)])
def test_each_budget_gets_the_fastest_mix(many, tmp_path, kind, workers, capsys):
    found = []
    for share in (0.1, 0.5, 1 if kind == "memory" else 1.2):
        limit = int(share * many.nbytes)
        cached = lasting(many.dataset, tmp_path, kind, max_bytes=limit, num_workers=workers)
        found.append(explanation := cached.explain())
        assert_same(epoch(cached), many.batches)
        assert explanation.nbytes <= limit
        assert sum(file.stat().st_size for file in files_in(explanation.path or tmp_path)) <= limit
        assert capsys.readouterr().err.count("Faster: a larger max_bytes") == (share < 1)
        assert kind == "memory" or lasting(many.dataset, tmp_path, kind, max_bytes=limit)._found
        capsys.readouterr()
    tenth, half, whole = found
    assert tenth.computed and tenth.encoded >= 60 - tenth.computed - 2
    assert (half.computed, 25 < half.encoded < 45, half.nbytes > 0.45 * many.nbytes) == (0, True, True)
    assert (whole.computed, whole.encoded) == (0, 0)


def test_a_mixed_cache_is_not_taken_where_a_raw_one_would_fit(many, tmp_path):
    assert lasting(many.dataset, tmp_path, max_bytes=many.nbytes // 2).explain().encoded
    assert not cache(many.dataset, path=tmp_path).explain().encoded


@pytest.mark.parametrize("max_bytes", [None, "1TB"])
@pytest.mark.parametrize("share", [1, 0.2, 0])
def test_too_little_memory_is_no_refusal(many, memory, share, max_bytes, capsys):
    memory.free = int(share * many.nbytes)
    cached = cache(many.dataset, max_bytes=max_bytes)
    explanation = cached.explain()
    assert (explanation.path, explanation.computed > 0) == (None, share < 1)
    assert 0.4 * memory.free <= explanation.nbytes <= explanation.max_bytes <= memory.free / 2
    assert_same(epoch(cached), many.batches)
    (line,) = capsys.readouterr().err.splitlines()
    assert "the memory that can be spared" in line and "short_side=" in line
    assert ("path=" in line) == (share < 1)


def test_the_margin_counts_other_caches_and_ranks(memory, monkeypatch):
    memory.free = 100 << 30
    assert budget.MemoryBudget(False).limit == 75 << 30
    memory.free, memory.held = 40 << 30, 60 << 30
    assert budget.MemoryBudget(False).limit == 15 << 30
    memory.free, memory.held = 40 << 30, 0
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert [budget.MemoryBudget(is_shared).limit for is_shared in (True, False)] == [24 << 30, 3 << 30]


def test_the_caches_of_the_process_are_counted():
    gc.collect()
    before, cached = budget.held_bytes(), cache([bytes(2_000_000)])
    assert budget.held_bytes() - before > 0.9 * cached.explain().nbytes


def test_a_build_yields_to_another_process_that_takes_memory(memory, tmp_path, monkeypatch):
    monkeypatch.setattr(memory_fill, "_CHECKED_EVERY", 0)
    memory.free, dataset = 10**8, Logged([bytes([n]) * 1000 for n in range(200)], None, tmp_path / "log")

    def elsewhere(index):
        if index == 100:
            memory.free = 10**6

    with on_read(elsewhere):
        cached = cache(dataset)
    assert 50 < cached.explain().computed <= 100
    assert_same_samples(cached, dataset)


def test_repeated_parts_that_do_not_fit(memory):
    dataset = data.ConcatDataset([Listed(pictures(20, (40, 40)), training())] * 2)
    memory.free = 10**9
    expected = epoch(cache(dataset))
    memory.free = 100_000
    cached = cache(dataset)
    assert cached.explain().computed
    assert_same(epoch(cached), expected)


@both_backends
@pytest.mark.parametrize("share", [0.6, 0.15])
def test_too_little_disk_is_no_refusal(many, tmp_path, kind, share, monkeypatch, capsys):
    free = int(share * many.nbytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    cached = lasting(many.dataset, tmp_path, kind)
    assert "the disk space that can be spared" in capsys.readouterr().err
    assert 0.6 * free < cached.explain().nbytes <= 0.8 * free
    assert (cached.explain().computed > 0) == (share < 0.2)
    assert_same(epoch(cached), many.batches)
    free -= cached.explain().nbytes
    assert folder_of(lasting(many.dataset, tmp_path, kind)) == folder_of(cached)


@pytest.mark.parametrize(("compression", "short_side"), [(None, None), ("jpeg", None), (None, 40)])
def test_the_estimate_sees_the_few_giants(tmp_path, compression, short_side):
    """Most files have one size, as in ImageNet. The first is huge, and so are some that no round reads."""
    (folder := tmp_path / "class").mkdir()
    files = [jpeg_of(photo(*size), quality=90) for size in ((48, 64), (64, 90), (40, 40), (400, 500))]
    kinds = np.random.default_rng(1).choice(4, 400, p=[0.7, 0.14, 0.15, 0.01])
    kinds[0] = 3
    for index, kind in enumerate(kinds):
        (folder / f"{index:03}.jpg").write_bytes(files[kind])
    dataset = ImageFolder(tmp_path, training())
    with planning(dataset, short_side) as planner:
        probe(planner, skip=False)
        foreseen = estimate(planner, planner.plan(), None, 12, compression).mean * len(dataset)
    built = cache(dataset, compression=compression, short_side=short_side)
    assert foreseen == pytest.approx(built.explain().nbytes, rel=0.05)
