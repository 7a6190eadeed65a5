"""A process's share of the cores and the memory."""

import os

import pytest

from cachedata.runtime import machine
from cachedata.runtime.platform import limits


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    (tmp_path / "list").write_text("0::/\n")
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "CGROUP_LIST", tmp_path / "list")
    return tmp_path


@pytest.mark.linux
@pytest.mark.parametrize(
    ("own", "launcher", "quota", "expected"),
    [
        (64, 64, "max", 8),
        (8, 64, "max", 8),
        (32, 64, "max", 8),
        (4, 64, "max", 4),
        (8, 64, "16", 2),
        (8, 8, "max", 1),
    ],
    ids=["unbound", "exclusive", "by socket", "fewer", "quota", "launcher bound"],
)
def test_cores_are_divided_among_eight_ranks_once(cgroup, monkeypatch, own, launcher, quota, expected):
    (cgroup / "cpu.max").write_text(f"{quota} 1")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launcher if pid else own), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert machine.cores() == expected


@pytest.mark.parametrize(("high", "most", "free"), [(500, "max", 400), (500, 900, 400), ("max", 900, 800)])
def test_the_lower_memory_limit_binds(cgroup, high, most, free):
    for name, value in {"high": high, "max": most, "current": 100}.items():
        (cgroup / f"memory.{name}").write_text(f"{value}\n")
    assert limits.free_memory() == free
