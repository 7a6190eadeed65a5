"""Changes are followed whoever reads the cache, and what no sample reads costs no rebuild."""

import ctypes
import itertools
import mmap
import multiprocessing
import os
import sqlite3
import warnings
import weakref
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as v1

from cachedata import CachedDataset, CacheError, CacheWarning
from cachedata.dataset import check_schedule, spot_check
from cachedata.runtime.platform import writes
from tests.support.common import (
    C_LIBRARY,
    Custom,
    Listed,
    assert_same,
    assert_same_samples,
    cache,
    forking,
    loader,
    pictures,
)


class Labelled(data.Dataset):
    def __init__(self, count=100):
        self.labels, self.offset = list(range(count)), 0

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.labels[index] + self.offset


def values(batches):
    return [int(value) for batch in batches for value in batch]


def everything(dataset):
    return [int(dataset[index]) for index in range(len(dataset))]


@pytest.fixture
def no_spare_checks(monkeypatch):
    """Only the checks that something calls for, so that a test does not pass by the clock."""
    monkeypatch.setattr(check_schedule, "_SHARE", 0)
    monkeypatch.setattr(check_schedule, "_CREDIT_FOR_ANY", 0)


@pytest.mark.parametrize("around", [lambda x: x, lambda x: data.ConcatDataset([x])], ids=["bare", "joined"])
def test_an_epoch_that_repeats_no_sample(around, no_spare_checks):
    cached = around(cache(dataset := Labelled()))
    assert values(data.DataLoader(cached, 2, sampler=[1, 2])) == [1, 2]
    dataset.labels[50] = -1
    assert values(data.DataLoader(cached, 2, sampler=[50, 51])) == [-1, 51]


def test_indexing_sees_a_switch_at_once_and_a_label_in_the_next_round(no_spare_checks):
    cached = cache(dataset := Labelled())
    assert [cached[index] for index in range(1, 4)] == [1, 2, 3]
    dataset.offset = 10
    assert [cached[index] for index in range(4, 100)] == list(range(14, 110))
    dataset.labels[7] = -10
    assert cached[7] == 0


def test_a_step_added_between_two_reads(no_spare_checks):
    dataset = Listed(pictures(), v1.Compose([v1.PILToTensor()]))
    cached = cache(dataset)
    cached[1]
    dataset.transform.transforms.append(v1.CenterCrop(3))
    assert_same(cached[2], dataset[2])


def test_workers_read_the_source_until_their_parent_has_rebuilt():
    cached = cache(dataset := Labelled())
    dataset.labels[3] = -1
    assert values(data.DataLoader(cached, 50, num_workers=1)) == dataset.labels
    assert cached._pipeline.store is not None and cached._pipeline.sample(3) == -1


def test_persistent_workers_and_a_long_array_in_shared_memory(no_spare_checks):
    labels = torch.zeros(1 << 20).share_memory_()
    cached = cache(Custom(lambda self, i: int(labels[i]), range(6)))
    batches = data.DataLoader(cached, 3, num_workers=1, persistent_workers=True)
    assert values(batches) == [0] * 6
    labels[1] = 4
    assert values(batches) == [0, 4, 0, 0, 0, 0]


@pytest.mark.linux
def test_what_a_worker_init_fn_sets():
    def init(worker):
        data.get_worker_info().dataset.offset = 100 * (worker + 1)

    cached = cache(Labelled(4))
    assert values(data.DataLoader(cached, worker_init_fn=init, **forking(2))) == [100, 201, 102, 203]
    assert everything(cached) == [0, 1, 2, 3]


def test_a_cache_of_a_cache():
    outer = cache(data.Subset(cache(dataset := Labelled(4)), [3, 1]))
    dataset.offset = 5
    assert everything(outer) == [8, 6]


LARGE = {
    "array": lambda: np.zeros((6, 1000, 1000), np.uint8),
    "with gaps": lambda: np.zeros((6, 1000, 2000), np.uint8)[:, ::-1, ::2],
    "list of arrays": lambda: [np.zeros((500, 500), np.uint8) for _ in range(70)],
    "list of tensors": lambda: [torch.zeros(20, 20) for _ in range(70)],
    "tensor": lambda: torch.zeros(6, 500, 500),
}


@pytest.mark.parametrize("kernel_helps", [True, False])
@pytest.mark.parametrize("kind", LARGE)
def test_one_value_of_a_large_array(kind, kernel_helps, monkeypatch):
    if not kernel_helps:
        monkeypatch.setattr(writes.WriteWatch, "reset", lambda self: None)
    rows = LARGE[kind]()
    one, other = (cache(Custom(lambda self, i: int(rows[-1][11, 13]), range(1))) for _ in range(2))
    pipeline = one._for_epoch()
    np.asarray(rows[-1])[11, 13] = 0
    assert one._for_epoch() is pipeline
    np.asarray(rows[-1])[11, 13] = 9
    assert values(loader(one)) == values(loader(other)) == [9]


def test_the_kernel_tells_of_writes_by_system_calls_and_never_misses_another_process():
    private = np.ones(1 << 20, np.uint8)
    shared = np.frombuffer(mmap.mmap(-1, 1 << 20), np.uint8)
    watches = [writes.WriteWatch(a.ctypes.data + 8192, a.ctypes.data + 500_000) for a in (private, shared)]
    for watch in watches:
        watch.reset()
    assert watches[1].may_be_written()
    if watches[0].may_be_written():
        pytest.skip("this kernel does not mark pages")
    child = multiprocessing.get_context("fork").Process(target=watches[0].reset)
    with open("/dev/zero", "rb", buffering=0) as zeros:
        zeros.readinto(private[100_000:100_001].data)
    child.start()
    child.join()
    assert private[100_000] == 0 and watches[0].may_be_written()


@pytest.mark.parametrize("dtype", ["str", "object", "category", "Int64"])
def test_one_cell_of_a_long_table(dtype):
    import pandas

    table = pandas.DataFrame({"label": pandas.Series([1, 2] * 1000).astype(dtype)})
    cached = cache(Custom(lambda self, i: int(table["label"][i]), range(2)))
    assert cached._pipeline is cached._for_epoch()
    table.loc[0, "label"] = table.loc[1, "label"]
    assert everything(cached) == [2, 2]


def test_a_tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?"))
    cached = cache(Custom(lambda self, i: len(tokenizer.encode("a").ids), range(1)))
    assert cached._pipeline is cached._for_epoch()
    tokenizer.enable_padding(length=5)
    assert cached[0] == 5


@pytest.mark.parametrize(
    "read",
    [
        lambda: os.environ["ODD_ONE"],
        lambda: os.getenv("ODD_ONE", "0"),
        (lambda name: lambda: os.getenv(name))("ODD_ONE"),
    ],
)
@pytest.mark.parametrize("on_disk", [False, True])
def test_an_environment_variable_that_one_sample_depends_on(read, on_disk, monkeypatch, tmp_path):
    monkeypatch.setenv("ODD_ONE", "1")
    dataset = Custom(lambda self, i: int(read()) if i == 123 else 0, range(500))
    cached = cache(dataset, path=tmp_path if on_disk else None)
    monkeypatch.setenv("ODD_ONE", "2")
    assert cached[123] == 2


def test_a_defaultdict_is_watched_but_looking_into_it_is_no_change():
    dataset = Custom(lambda self, i: self.weights[i], range(20))
    dataset.weights = defaultdict(int)
    cached = cache(dataset)
    pipeline = cached._pipeline
    assert everything(dataset) == everything(cached) and cached._pipeline is pipeline
    dataset.weights[4] = 3
    assert cached[4] == 3


def test_the_check_calls_no_factory_that_counts():
    numbers = itertools.count()
    vocabulary = defaultdict(numbers.__next__, a=7)
    cached = cache(Custom(lambda self, i: vocabulary["a"], range(2)))
    assert (vocabulary["b"], cached[0], vocabulary["c"]) == (0, 7, 1)


class Settings(dict):
    __getattr__ = dict.get


def aliased(config):
    def read():
        part = config["data"]
        return part["size"]

    return read


@pytest.mark.parametrize(
    ("reader", "is_narrow"),
    [
        (lambda config: lambda: config["data"]["size"], True),
        (lambda config: lambda: config.get("data").get("size", 0), True),
        (lambda config: lambda: config.data.size, True),
        (aliased, True),
        (lambda config: lambda key="size": config["data"][key], False),
        (lambda config: lambda: max(config["data"].values()), False),
        (lambda config: lambda: config["data"]["lr"] * 0 + dict(**config)["data"]["size"], False),
    ],
)
def test_only_the_entries_that_are_read(reader, is_narrow):
    config = Settings(data=Settings(size=2, lr=0))
    read = reader(config)
    cached = cache(Custom(lambda self, i: read(), range(1)))
    pipeline = cached._pipeline
    config["data"]["lr"] = 1
    assert (cached._for_epoch() is pipeline) == is_narrow
    config["data"]["size"] = 3
    assert cached[0] == 3


def test_a_dataset_that_changes_in_every_epoch_ends_up_uncached():
    batches = data.DataLoader(cached := cache(dataset := Labelled(4)), 4)
    with pytest.warns(CacheWarning, match="dataset.offset keeps changing") as caught:
        for dataset.offset in range(10):
            assert values(batches) == everything(dataset)
    assert (len(caught), cached.explain().backend) == (1, None)


def test_a_change_in_every_third_epoch_keeps_the_cache():
    batches = data.DataLoader(cached := cache(dataset := Labelled(4)), 4)
    for epoch in range(24):
        dataset.offset = epoch // 3
        assert values(batches) == everything(dataset)
    assert cached.explain().backend == "memory"


def test_a_failed_rebuild_is_tried_again():
    cached = cache(dataset := Labelled())
    dataset.labels[50] = None
    assert len(cached) == 100
    with pytest.raises(CacheError, match="sample 50"):
        next(iter(loader(cached)))
    dataset.labels[50] = 7
    assert cached[50] == 7 and cached._pipeline.store is not None


def test_a_sample_that_breaks_later_fails_alone(capsys):
    cached = cache(dataset := Labelled())
    dataset.labels[49:51] = 7, None
    assert cached[49] == 7
    assert "cannot be rebuilt" in capsys.readouterr().err
    with pytest.raises(CacheError, match="sample 50"):
        cached[50]


def test_the_old_cache_is_freed_before_the_new_one_is_built():
    old, alive = [], deque()

    class Watching(Labelled):
        def __getitem__(self, index):
            alive.append(bool(old and old[0]()))
            return super().__getitem__(index)

    cached = cache(dataset := Watching())
    reference = weakref.ref(cached._pipeline.store)
    old.append(reference)
    dataset.offset = 1
    assert cached[0] == 1
    assert len(alive) > 200 and not any(alive)


@pytest.fixture
def ample_time(monkeypatch):
    monkeypatch.setattr(spot_check, "_SHARE", 1000)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_change_that_only_recomputing_shows(on_disk, ample_time, tmp_path):
    base = sqlite3.connect(":memory:")
    base.execute("pragma user_version = 1")  # No count of edits shows this.
    dataset = Custom(lambda self, i: (i + 1) * base.execute("pragma user_version").fetchone()[0], range(4))
    batches = data.DataLoader(cache(dataset, path=tmp_path if on_disk else None), 4)
    assert values(batches) == [1, 2, 3, 4]
    base.execute("pragma user_version = 2")
    assert values(batches) == [2, 4, 6, 8]
    base.execute("pragma user_version = 3")
    with pytest.warns(CacheWarning, match="nothing shows why"):
        assert values(batches) == [3, 6, 9, 12]
    base.close()


def test_a_step_that_turns_random_later_goes_live(ample_time, monkeypatch):
    monkeypatch.setattr(spot_check, "_ONE_IN", 1)
    library, switch = ctypes.CDLL(C_LIBRARY), mmap.mmap(-1, 1)

    def step(x):
        return x + switch[0] * library.rand() if x == 17 else x

    batches = loader(cached := cache(Custom(lambda self, i: self.transform(i), range(40), step)), 40)
    assert values(batches) == list(range(40))
    switch[0] = 1
    assert values(batches)[17] != values(batches)[17]
    assert cached.explain().live == ["step"]


def test_recomputing_is_a_small_share_and_takes_no_draw(ample_time):
    dataset = Listed(list(range(640)), lambda x: x + torch.rand(()))
    cached = cache(dataset)
    dataset.reads.clear()
    state = torch.get_rng_state()
    for _ in range(3):
        cached._for_epoch()
    assert len(dataset.reads) == len(set(dataset.reads)) == 20
    assert torch.equal(state, torch.get_rng_state())


def test_trusted_code_is_never_recomputed(ample_time, folder, monkeypatch):
    cached = cache(datasets.ImageFolder(folder, v1.ToTensor()))
    monkeypatch.setattr(spot_check, "_Reader", lambda _: pytest.fail("a sample was read"))
    for _ in range(10):
        cached._for_epoch()


def test_a_repeated_part_is_stored_once():
    part, other = Listed(pictures(), v1.RandomCrop(5)), Listed(pictures(3, (9, 9)), v1.RandomCrop(6))
    cached = cache(dataset := part + other + part + part)
    assert cached.explain().nbytes == cache(part + other).explain().nbytes
    assert_same_samples(cached, dataset)
    assert [n for batch in loader(cached, 7, collate_fn=list) for _, n in batch] == [n for _, n in dataset]
    dataset.datasets[1] = Listed(pictures(12, (8, 8)))
    assert_same_samples(cached, dataset)


def test_open_is_the_datasets_on_an_instance():
    dataset = Custom(lambda self, i: self.open[i], range(2))
    dataset.open = [1, 2]
    cached = cache(dataset)
    cached.open = [3, 4]
    assert (cached.open, everything(cached)) == ([3, 4], [3, 4])
    assert cache(Labelled(1)).open == CachedDataset.open


def needs_a_worker(self, index):
    raise RuntimeError("call connect() first")


@pytest.mark.parametrize(
    "getitem", [lambda self, key: key[0] * key[1], lambda self, key: {(2, 3): 6}[key], needs_a_worker]
)
def test_a_dataset_that_takes_no_integer_here_runs_uncached(getitem):
    with pytest.warns(CacheWarning, match="by an integer index"):
        cached = cache(Custom(getitem, range(8)))
    assert getitem is needs_a_worker or values(loader(cached, sampler=[(2, 3)])) == [6]


@pytest.mark.parametrize("getitem", [lambda self, i: [None, 1][i] + 1, lambda self, i: os.stat("/no/file")])
def test_a_broken_sample_is_still_an_error(getitem):
    with warnings.catch_warnings(action="error"), pytest.raises(CacheError, match="sample 0 failed to load"):
        cache(Custom(getitem, range(2)))
