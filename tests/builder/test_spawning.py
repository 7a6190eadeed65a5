"""Parallel builds where nothing can be forked."""

import os
import time

import pytest
import torch
from PIL.JpegImagePlugin import JpegImageFile
from torch.utils.data import Dataset

from cachedata import CacheError
from cachedata.builder import spawning
from cachedata.builder.loads import helpers
from cachedata.dataset.spot_check import SpotCheck
from cachedata.runtime.platform import forks
from tests.support.common import assert_same_samples, cache, loader, run_python
from tests.support.disk import lasting
from tests.support.recorded import Crops, assert_same_batches, recorded, write_photos

pytestmark = pytest.mark.slow  # Each helper imports torch.
COUNT, UNPROBED = 61, 43
SETTINGS = {"scale": 1}


@pytest.fixture(autouse=True)
def taken(monkeypatch):
    """Helpers are started for any build, and waited for. Yields the parts that they have answered."""
    parts, take = [], spawning.Helpers.take

    def patient(self, task):
        if task not in self._asked and self._helpers:
            self._asked[task] = future = spawning.Future()
            self._queue.put((next(self._tasks), future))
        while task in self._asked and any(thread.is_alive() for _, thread in self._helpers):
            if self._asked[task].running() or self._asked[task].done():
                break
            time.sleep(0.01)
        if (answer := take(self, task)) is not None:
            parts.append(task)
        return answer

    monkeypatch.setattr(forks, "IS_SAFE", False)
    monkeypatch.setattr(spawning, "_WORTH_SPAWNING", 0)
    monkeypatch.setattr(spawning, "_MOST_IN_A_PART", 4)
    monkeypatch.setattr(spawning.Helpers, "take", patient)
    return parts


class Numbers(Dataset):
    def __init__(self, folder, fault=None):
        self.folder, self.fault, self.driver = folder, fault, os.getpid()
        folder.mkdir()
        for index in range(COUNT):
            (folder / str(index)).write_text(str(index))

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        if index == UNPROBED and self.fault:
            self.fault(self.driver != os.getpid())
        return torch.tensor(SETTINGS["scale"] * int((self.folder / str(index)).read_text()))


def crash(in_helper):
    if in_helper:
        os._exit(1)


def fail(in_helper):
    raise ValueError("bad sample")


@pytest.mark.parametrize("kind", ["memory", "lmdb"])
def test_helpers_read_the_samples_and_report_their_files(tmp_path, taken, kind, monkeypatch):
    monkeypatch.setattr(SpotCheck, "run", lambda *_, **__: False)
    dataset = Numbers(tmp_path / "files")
    cached = lasting(dataset, tmp_path / "root", kind, num_workers=1)
    assert sorted(index for part in taken for index in part) == list(range(COUNT))
    assert_same_samples(cached, dataset)
    monkeypatch.setattr(spawning, "_WORTH_SPAWNING", 1e9)
    (tmp_path / "files" / str(UNPROBED)).write_text("-1000")
    assert -1000 in next(iter(loader(cached, COUNT)))


def test_a_helper_that_sees_other_globals_reads_nothing(tmp_path, taken, monkeypatch):
    monkeypatch.setitem(SETTINGS, "scale", 3)
    dataset = Numbers(tmp_path / "files")
    assert_same_samples(cache(dataset, num_workers=1), dataset)
    assert taken == []


def test_the_build_goes_on_without_a_helper_that_crashes(tmp_path, taken):
    dataset = Numbers(tmp_path / "files", crash)
    assert_same_samples(cache(dataset, num_workers=1), dataset)
    assert 0 < sum(map(len, taken)) <= UNPROBED


def test_a_samples_error_is_raised_as_in_one_process(tmp_path, taken):
    with pytest.raises(CacheError, match=f"(?s){UNPROBED}.*bad sample"):
        cache(Numbers(tmp_path / "files", fail), num_workers=1)
    assert taken


class Elsewhere(Crops):
    """In a helper, every sample is the first."""

    def open(self, path):
        return super().open(path if os.getpid() == self.driver else self.paths[0])


@pytest.mark.parametrize(("cls", "compression"), [(Crops, None), (Crops, "jpeg"), (Elsewhere, None)])
def test_helpers_decode_for_the_recorded_route(tmp_path, taken, monkeypatch, cls, compression):
    decoded, read = set(), JpegImageFile.load_read

    def counting(image, count):
        decoded.add(image.size)
        return read(image, count)

    monkeypatch.setattr(JpegImageFile, "load_read", counting)
    monkeypatch.setattr(helpers, "_TRIAL", 0)
    dataset = cls(write_photos(tmp_path, 24, size=(130, 150)))
    dataset.driver = os.getpid()
    cached = recorded(dataset, num_workers=1, compression=compression, path=compression and tmp_path / "root")
    assert (cached.explain().nbytes < 24 * 130 * 150) == bool(compression)
    assert sum(map(len, taken)) > 16
    assert len(decoded) < 16 if cls is Crops else len(decoded) == 24
    decoded.clear()
    list(loader(cached, 8, num_workers=0))
    assert not decoded
    assert_same_batches(cached, dataset)


UNGUARDED = """
import collections, os, sys, time, torch, cachedata
from cachedata.builder import spawning
from cachedata.dataset.spot_check import SpotCheck
from cachedata.runtime.platform import forks

forks.IS_SAFE, spawning._WORTH_SPAWNING = False, 0
Item = collections.namedtuple("Item", "value index")
take, answers = spawning.Helpers.take, []

def counting(self, task):
    time.sleep(0 if any(answers) else 0.1)
    answers.append(answer := take(self, task))
    return answer

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 2000

    def __getitem__(self, index):
        return Item(torch.full((9,), index), index)

print("started", flush=True)
spawning.Helpers.take, spawning._MOST_IN_A_PART = counting, 1
cached = cachedata.CachedDataset(Data(), num_workers=int(__name__ == "__main__"), progress=False)
assert __name__ != "__main__" or (any(answers) and type(cached[1999]) is Item and cached[1999].index == 1999)
print("built", flush=True)
options = {"num_workers": 1, "multiprocessing_context": "spawn", "device": "cpu"}
for batch in cachedata.DataLoader(cached, 2000, **options):
    print("trained", flush=True)
ballast = bytes(1 << 20)
for batch in cachedata.DataLoader(cached, 2000, collate_fn=lambda samples: len(ballast), **options):
    print("evaluated", flush=True)
"""


def test_a_script_without_a_guard_builds_in_parallel_and_never_trains_twice(tmp_path):
    (tmp_path / "train.py").write_text(UNGUARDED)
    run = run_python(tmp_path / "train.py")
    assert run.stdout.split() == ["started", "built", "trained", "started", "built"], run.stderr
    assert run.returncode == 1
    assert 'if __name__ == "__main__"' in run.stderr.rpartition("CacheError: ")[2]
