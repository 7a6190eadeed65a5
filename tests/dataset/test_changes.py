"""What changes between epochs is in the next one, and what does not matter costs no rebuild."""

import array
import copy
import dataclasses
import multiprocessing
import pickle
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as v1

from cachedata import CacheError, CacheWarning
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

SCALE = 1


class Rich(data.Dataset):
    offset = 0

    def __init__(self):
        self.targets = list(range(100))
        self.records = [{"boxes": [[n, n]], "array": np.zeros(2)} for n in range(100)]
        self.objects = [SimpleNamespace(weight=1.0) for _ in range(100)]
        self.array, self.tensor = np.zeros((100, 3)), torch.zeros(100)
        self.config = SimpleNamespace(size=2, rate=0.1)
        self.shared = multiprocessing.Value("i", 0)
        self.transform = v1.Compose([v1.Resize(6), v1.PILToTensor()])
        self.picture = pictures(1)[0]
        self.reads, self.epoch, self.handle = 0, 0, None

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, i):
        self.reads += 1
        self.handle = self.handle or object()
        record = self.records[i]
        numbers = self.targets[i], record["boxes"][0][1], self.objects[i].weight, self.shared.value
        settings = self.config.size, self.label, getattr(self, "late", 0)
        return self.transform(self.picture), numbers, settings, record["array"], self.array[i], self.tensor[i]

    @property
    def label(self):
        return self.offset * SCALE + SCALE


CHANGES = [
    "dataset.targets[57] = 7",
    "dataset.targets = dataset.targets[::-1]",
    "del dataset.targets[90:]",
    "dataset.records[57]['boxes'][0][1] = 7",
    "dataset.records[57]['array'][1] = 7",
    "dataset.objects[57].weight = 7.0",
    "dataset.array[57, 2] = 7",
    "dataset.tensor[57] = 7",
    "dataset.tensor.numpy()[58] = 7",
    "dataset.config.size = 7",
    "dataset.shared.value = 7",
    "dataset.offset = 7",
    "dataset.late = 7",
    "global SCALE; SCALE += 1",
    "dataset.transform.transforms[0].size = 9",
    "dataset.transform.transforms.insert(0, v1.CenterCrop(5))",
    "dataset.transform = v1.PILToTensor()",
    "dataset.picture.putpixel((3, 3), (1, 2, 3))",
]


def test_each_change_is_in_the_next_epoch(capsys):
    dataset = Rich()
    batches = loader(cache(dataset), 100)
    for change in CHANGES:
        exec(change, globals(), {"dataset": dataset})
        assert_same(list(batches), list(data.DataLoader(dataset, 100)))
    assert "dataset.config.size has changed" in capsys.readouterr().err


@pytest.mark.parametrize("backend", ["lmdb", "zarr"])
def test_a_change_under_a_cache_on_disk_and_persistent_workers(backend, tmp_path):
    dataset = Listed(list(range(8)), abs)
    options = {"num_workers": 1, "persistent_workers": True, "collate_fn": list}
    batches = loader(cache(dataset, backend=backend, path=tmp_path), 8, **options)
    assert next(iter(batches))[5] == (5, 5)
    dataset.items[5] = -70
    assert next(iter(batches))[5] == (70, 5)


def test_what_the_cached_stage_does_not_read_changes_nothing():
    dataset = Rich()
    cached = cache(dataset)
    pipeline = cached._for_epoch()
    dataset.epoch, dataset.config.rate, dataset.note = 3, 0.01, "new"
    dataset.config.size = 2
    assert_same(cached[5], dataset[5])  # It counts the read, and opens its handle.
    assert cached._for_epoch() is pipeline


def test_counters_of_every_kind_are_not_taken_for_settings():
    counts, shared, tensor = {"reads": 0, "live": 0, "scale": 1}, multiprocessing.Value("i"), torch.zeros(4)

    def getitem(self, index):
        counts["reads"] += 1
        shared.value += 1
        tensor[index] += 1
        return self.transform(index * counts["scale"])

    def live(value):
        counts["live"] += 1
        return value + 0 * torch.rand(())

    dataset = Custom(getitem, range(4), live)
    batches = loader(cache(dataset), 4)
    dataset[2]
    shared.value = 0
    assert [next(iter(batches)).tolist() for _ in range(2)] == [[0, 1, 2, 3]] * 2
    assert shared.value == 0
    counts["scale"] = 2
    assert next(iter(batches)).tolist() == [0, 2, 4, 6]


def test_a_replaced_row_of_a_large_array():
    rows = np.zeros((70, 3, 300, 300), np.uint8).transpose(0, 2, 3, 1)
    batches = loader(cache(Custom(lambda self, i: int(self.items[i].max()), rows)), 70)
    rows[41] = 9
    assert next(iter(batches)).nonzero().tolist() == [[41]]


def test_a_dataset_that_runs_uncached_may_shrink():
    with pytest.warns(CacheWarning):
        cached = cache(Custom(lambda self, i: self.items[i] + torch.rand(()), [1, 2, 3]))
    del cached.items[2]
    assert len(next(iter(loader(cached, 9)))) == 2


def test_a_table():
    import pandas

    table = pandas.DataFrame({"name": list("abc"), "label": [0, 1, 2]})
    cached = cache(Custom(lambda self, i: (self.items.name[i], int(self.items.iloc[i].label)), table))
    pipeline = cached._for_epoch()
    assert cached._wrapped[1] == ("b", 1) and cached._for_epoch() is pipeline
    table.loc[1, "label"] = 7
    assert next(iter(loader(cached, 3)))[1].tolist() == [0, 7, 2]


def test_the_state_of_a_callable_that_is_traced_into():
    views = Views(augmentation())
    batches = loader(cache(Listed(pictures(), views)), 12)
    views.count = 3
    assert len(next(iter(batches))[0]) == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_watched_too(duplicate):
    cached = cache(Listed(list(range(8))))
    cached.items[1] = 10
    twin = duplicate(cached)
    assert next(iter(loader(twin, 3)))[0].tolist() == [0, 10, 2]
    twin.items[2] = 20
    assert next(iter(loader(twin, 3)))[0].tolist() == [0, 10, 20]


def steps(side, crop):
    return v1.Compose([v1.Resize(side), v1.RandomCrop(crop), v1.ToTensor()])


@pytest.mark.parametrize("on_disk", [False, True])
def test_an_assigned_transform_reuses_the_cache_if_its_cached_steps_are_the_same(on_disk, tmp_path):
    dataset = Listed(pictures(100), steps(11, 8))
    cached = cache(dataset, path=tmp_path if on_disk else None)
    for transform, reused in ((steps(11, 9), True), (steps(10, 9), False), (steps(10, 7), True)):
        dataset.reads.clear()
        cached.transform = transform
        assert (len(set(dataset.reads)) < 100) == reused
        assert_same_samples(cached, Listed(dataset.items, transform), range(0, 100, 9))


def test_a_folder_gains_and_loses_a_transform_without_a_rebuild(folder):
    cached = cache(datasets.ImageFolder(folder))
    for transform in (augmentation(), v1.RandomCrop(5), None):
        cached.transform = transform
        assert cached._found
        assert_same_samples(cached, datasets.ImageFolder(folder, transform))
        assert len(next(iter(loader(cached, 5, collate_fn=list)))) == 5


def test_progressive_resizing_of_a_live_step_keeps_the_records():
    dataset = Listed(pictures(), v1.Compose([v1.RandomResizedCrop(6), v1.ToTensor()]))
    cached = cache(dataset)
    store, batches = cached._pipeline.store, loader(cached, 12)
    dataset.transform.transforms[0].size = (8, 8)
    assert next(iter(batches))[0].shape == (12, 3, 8, 8)
    dataset.transform = v1.Compose([v1.RandomResizedCrop(9), v1.ToTensor()])
    assert next(iter(batches))[0].shape == (12, 3, 9, 9)
    assert cached._pipeline.store is store


def test_one_of_two_holders_gets_a_new_transform():
    shared = v1.RandomCrop(8)
    parts = [Listed(pictures(count), shared) for count in (100, 1, 100)]
    cached = cache(dataset := data.ConcatDataset(parts))
    parts[1].transform = v1.RandomCrop(5)
    cached._for_epoch()
    assert_same_samples(cached, dataset, [99, 100, 101])


def test_the_original_is_still_followed_after_an_assignment():
    dataset = Listed(list(range(4)), abs)
    cached = cache(dataset)
    cached.transform = float
    dataset.items = [7, 8, 9, -10]
    assert next(iter(loader(cached, 4)))[0].tolist() == [7, 8, 9, -10]


def test_assigning_a_transform_to_a_dataset_that_has_no_such_attribute():
    cached = cache(data.TensorDataset(torch.ones(4)))
    cached.transform = torch.neg
    assert cached[0] == (-1,)
    cached = cache(data.Subset(Listed(pictures(), augmentation()), [0]))
    with pytest.warns(CacheWarning, match="changes no sample"):
        cached.transform = v1.ToTensor()


@dataclasses.dataclass(slots=True)
class Slotted:
    label: int = 0


class Scaled(list):
    scale = 0


def frame():
    import pandas

    return pandas.DataFrame({"boxes": [[0], [0]]})


def with_an_unreadable_one():
    class Closed(np.ndarray):
        nbytes = property(lambda self: 1 / (self.size > 1))

    return [np.zeros(1).view(Closed), np.zeros(2).view(Closed)]


@pytest.mark.parametrize(
    ("make", "read", "edit"),
    [
        (lambda: [Slotted() for _ in range(70)], lambda x: x[5].label, "x[5].label = 7"),
        (lambda: np.array([{"label": 0}]), lambda x: x[0]["label"], "x[0]['label'] = 7"),
        (lambda: torch.zeros(1, dtype=torch.int8), lambda x: int(x[0]), "x.numpy()[0] = 7"),
        (lambda: torch.zeros(1, dtype=torch.float16), lambda x: int(x[0]), "x.numpy()[0] = 7"),
        (lambda: torch.zeros(1, dtype=torch.bfloat16), lambda x: int(x[0]), "x.data[0] = 7"),
        (lambda: array.array("i", [0]), lambda x: x[0], "x[0] = 7"),
        (Scaled, lambda x: x.scale, "x.scale = 7"),
        (torch.Generator, lambda x: x.initial_seed(), "x.manual_seed(7)"),
        (frame, lambda x: x["boxes"][1][0], "x['boxes'][1][0] = 7"),
        (with_an_unreadable_one, lambda x: int(x[1][0]), "x[1][0] = 7"),
    ],
)
def test_an_edit_inside_other_holders_of_data(make, read, edit):
    dataset = Custom(lambda self, i: read(self.items[0]), [make()])
    cached = cache(dataset)
    assert cached._pipeline is cached._for_epoch()
    exec(edit, {"x": dataset.items[0]})
    assert next(iter(loader(cached))).tolist() == [7]


def test_the_key_that_has_changed_is_named(capsys):
    config = {"size": 2, "lr": 0.1}
    cached = cache(Custom(lambda self, i: config["size"], range(2)))
    config["size"] = 3
    cached._for_epoch()
    assert "config['size'] has changed" in capsys.readouterr().err


def test_the_length_is_right_before_the_epoch_starts():
    dataset = Listed(list(range(4)))
    batches = loader(cache(dataset), 2)
    for count in (8, 2):
        dataset.items = list(range(count))
        assert (len(batches), len(list(batches))) == (count // 2, count // 2)


def test_assigning_what_a_closure_reads_from_the_original():
    dataset = Listed([1, 2], lambda x: x * dataset.scale)
    dataset.scale = 1
    cached = cache(dataset)
    cached.items = [3, 4]
    with pytest.raises(CacheError, match=r"`transform` reads 'scale'.*Set it on the dataset"):
        cached.scale = 2
    dataset.scale = 2
    assert next(iter(loader(cached, 2)))[0].tolist() == [6, 8]


class Trainer:
    epoch = 0

    def current(self):
        return self.epoch


@pytest.mark.parametrize(
    ("refer", "read"),
    [
        (weakref.ref, lambda x: x().epoch),
        (weakref.proxy, lambda x: x.epoch),
        (lambda trainer: weakref.WeakMethod(trainer.current), lambda x: x()()),
        (lambda trainer: trainer, lambda x, name="epoch": getattr(x, name, None)),
        (lambda trainer: trainer, lambda x, names=("epoch",): sum(getattr(x, name) for name in names)),
    ],
    ids=["ref", "proxy", "method", "getattr", "nested getattr"],
)
def test_an_epoch_that_is_read_indirectly(refer, read):
    trainer = Trainer()
    reference = refer(trainer)
    batches = loader(cache(Custom(lambda self, i: i + read(reference), range(2))), 2)
    assert next(iter(batches)).tolist() == [0, 1]
    trainer.epoch = 5
    assert next(iter(batches)).tolist() == [5, 6]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("make", [loader, data.DataLoader])
def test_a_rewritten_file(make, on_disk, tmp_path):
    (file := tmp_path / "label").write_text("1")
    dataset = Custom(lambda self, i: int(file.read_text()) if i == 2 else 0, range(4))
    batches = make(cache(dataset, path=tmp_path / "caches" if on_disk else None), 4)
    assert next(iter(batches)).tolist() == [0, 0, 1, 0]
    file.write_text("22")
    assert next(iter(batches)).tolist() == [0, 0, 22, 0]
