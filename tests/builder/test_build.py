"""The build: its processes, progress, size estimate and the sharing of its memory."""

import ast
import os
import re
import time
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import ChainDataset
from torchvision import transforms as v1

from cachedata import CachedDataset, CacheError
from cachedata.builder import probing
from cachedata.runtime import machine
from cachedata.runtime.platform import limits
from tests.support.common import (
    Custom,
    Listed,
    assert_same_samples,
    augmentation,
    cache,
    loader,
    pictures,
    run_python,
)


@pytest.mark.linux
def test_the_build_uses_every_core(tmp_path, monkeypatch):
    def getitem(self, index):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(0.005)
        return index

    monkeypatch.setattr(machine, "cores", lambda: 3)
    cache(Custom(getitem, range(60)), num_workers=None)
    assert len({int(file.name) for file in tmp_path.iterdir()} - {os.getpid()}) == 3


def test_workers_do_not_share_a_file_position(tmp_path):
    def getitem(self, index):
        file.seek(index)
        time.sleep(0.001)
        return file.read(1)

    (tmp_path / "data").write_bytes(bytes(range(200)))
    with (tmp_path / "data").open("rb", buffering=0) as file:
        dataset = Custom(getitem, range(200))
        assert_same_samples(cache(dataset, num_workers=2), dataset)


def test_progress_shows_rate_and_time_left(capsys):
    cache(range(50))
    assert capsys.readouterr() == ("", "")
    CachedDataset(range(50))
    printed = capsys.readouterr()
    assert printed.out == ""
    assert re.search(r"50/50 \[\d\d:\d\d<\d\d:\d\d, *[\d.]+ samples/s\]", printed.err)


def test_a_cache_that_cannot_fit_reads_only_what_does(monkeypatch):
    class Huge(Listed):
        def __len__(self):
            return 10**7

        def __getitem__(self, index):
            return super().__getitem__(0)

    monkeypatch.setattr(limits, "free_memory", lambda: 2_000_000)
    monkeypatch.setattr(probing, "_RECHECKED", 4)
    dataset = Huge(pictures(1, (200, 200)), augmentation())
    assert 0 < 10**7 - cache(dataset).explain().computed < 10
    assert len(dataset.reads) < 1000


def test_a_cache_that_outgrows_its_estimate_is_cut_short(monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 500_000)
    dataset = [np.zeros(10**6 if index == 37 else 1, np.uint8) for index in range(80)]
    cached = cache(dataset)
    assert cached.explain().computed == 80 - 37
    assert_same_samples(cached, dataset)


CGROUPS = {
    "v2": (
        "0::/jobs/one",
        {
            "jobs/memory.max": "1000",
            "jobs/memory.current": "700",
            "jobs/memory.stat": "anon 400\nactive_file 100\ninactive_file 200",
            "jobs/one/memory.max": "max",
            "jobs/one/cpu.max": "250000 100000",
            "jobs/cpu.max": "max 100000",
        },
    ),
    "v1 in a container": (
        "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
        {
            "memory/memory.limit_in_bytes": "1000",
            "memory/memory.usage_in_bytes": "700",
            "memory/memory.stat": "inactive_file 0\ntotal_inactive_file 300",
            "cpu/cpu.cfs_quota_us": "250000",
            "cpu/cpu.cfs_period_us": "100000",
        },
    ),
}


@pytest.mark.linux
@pytest.mark.parametrize(("listing", "files"), CGROUPS.values(), ids=list(CGROUPS))
def test_cgroup_limits_count(tmp_path, monkeypatch, listing, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "CGROUP_LIST", tmp_path / "list")
    assert machine.cores() == 16
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert machine.cores() == 4
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    for name, text in {"list": listing, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (limits.free_memory(), machine.cores()) == (600, 3)
    explanation = cache(Listed(pictures())).explain()
    assert explanation.max_bytes <= 600 and explanation.computed == 12


def cache_mappings(_):
    """The files that back the caches in this process, and whether each mapping is shared."""
    lines = [
        line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:cachedata" in line
    ]
    return {(permissions[-1], inode) for _, permissions, _, _, inode, *_ in lines}


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_workers_map_the_very_same_memory(context):
    others = cache_mappings(None)
    cached = cache(Listed(pictures(), augmentation()))
    ((sharing, inode),) = cache_mappings(None) - others
    batches = loader(cached, 12, num_workers=1, collate_fn=cache_mappings, multiprocessing_context=context)
    assert sharing == "s"
    assert ("s", inode) in next(iter(batches))


@pytest.mark.slow
def test_kernels_are_cached_on_disk_and_storage_libraries_stay_unimported():
    script = """
        import sys
        from tests.support import common as support
        from cachedata.kernels.cpu.gather import gather
        cached = support.cache(support.Listed(support.pictures(), support.augmentation()))
        next(alive_at_exit := iter(support.loader(cached)))
        next(with_workers := iter(support.loader(cached, num_workers=1, collate_fn=list)))
        stats = gather.stats
        print(len(stats.cache_hits), len(stats.cache_misses), {"zarr", "lmdb"} & set(sys.modules))
    """
    next(iter(loader(cache(Listed(pictures(), augmentation())))))
    result = run_python("-c", script)
    assert result.stdout == "1 0 set()\n"
    assert "Exception ignored" not in result.stderr


@pytest.mark.parametrize(
    ("dataset", "arguments", "message"),
    [
        (ChainDataset([]), {}, "__getitem__ and __len__"),
        (iter([1]), {}, "__getitem__ and __len__"),
        ("images/train", {}, "ImageFolder"),
        ({"a": 1}, {}, "sample 0 failed to load: KeyError"),
        ([1], {"transform": [v1.ToTensor()]}, "Compose"),
        ([1], {"backend": "tape"}, "'memory'"),
        ([1], {"num_workers": -1}, "0 or more"),
    ],
)
def test_bad_arguments(dataset, arguments, message):
    with pytest.raises(CacheError, match=message):
        cache(dataset, **arguments)


def test_only_the_tracing_layer_assigns_to_the_planners_objects():
    root, found = Path(machine.__file__).parents[1], []
    files = [file for file in root.rglob("*.py") if file.relative_to(root).parts[0] != "tracing"]
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            is_target = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
            if is_target and re.search(r"\b_?(planner|sites|capture|tracer)\.", ast.unparse(node)):
                found.append(f"{file.name}: {ast.unparse(node)}")
    assert root / "builder" / "build.py" in files
    assert found == []
