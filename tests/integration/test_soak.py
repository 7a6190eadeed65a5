"""Nothing piles up over 500 epochs. The loop is that of benchmarks/soak.py, on a few tiny samples."""

import mmap
import os
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from torchvision.transforms import v2

from tests.support.common import Listed, as_written, augmentation, cache, loader, pictures

pytestmark = pytest.mark.slow

#: Over 450 epochs. `loader.stats` keeps a record of about a dozen objects for each epoch of each loader.
ALLOWED = {"memory": 8_000_000, "objects": 450 * 40, "threads": 0, "descriptors": 0, "children": 0}


@pytest.fixture
def soak(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import soak

    return soak


def piled_up(first, last):
    return {name: (first[name], last[name]) for name in ALLOWED if last[name] - first[name] > ALLOWED[name]}


def large_batches():
    """One that is lost in every fifth epoch is over the allowance."""
    return v2.Compose([augmentation(), v2.Pad(27)])


def test_in_memory_with_a_new_validation_loader_each_time(soak):
    train, held_out = cache(Listed(pictures(9), large_batches())), cache(Listed(pictures(3), large_batches()))
    assert not piled_up(*soak.soak(loader(train, 3, shuffle=True), lambda _: list(loader(held_out, 3))))


def test_on_disk_with_workers(soak, tmp_path):
    steps = v2.Compose([as_written(v2.RandomHorizontalFlip()), large_batches()])
    train = cache(Listed(pictures(4), steps), path=tmp_path / "train")
    held_out = cache(Listed(pictures(3), steps), path=tmp_path / "held out", backend="zarr")
    batches, tests = (
        loader(train, 2, shuffle=True, num_workers=1, persistent_workers=True),
        loader(held_out, 3),
    )
    forking = loader(held_out, 3, num_workers=1)  # A fork costs as much as several epochs, so it is rarer.
    assert not piled_up(*soak.soak(batches, lambda epoch: list(tests if epoch % 25 else forking)))


def test_planted_leaks_are_seen(soak):
    batches, kept, over = loader(cache(Listed(pictures(3), large_batches())), 3), [], threading.Event()

    def leak(epoch):
        if epoch > soak.SETTLED:
            kept.append((pages := mmap.mmap(-1, 4_000_000), [object() for _ in range(5000)]))
            pages.write(b"x" * len(pages))  # The heap might have had room for it.
        if epoch == soak.SETTLED + 1:
            threading.Thread(target=over.wait).start()
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))

    with ExitStack() as stack:
        stack.callback(over.set)
        assert piled_up(*soak.soak(batches, leak, soak.SETTLED + 5)).keys() == ALLOWED.keys()
