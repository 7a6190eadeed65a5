"""Compiled loops on disk. Each new dispatcher stands for another process."""

import errno
import os
import shutil

import numba
import numpy as np
import pytest

from cachedata.kernels.cpu.jit import entry_point


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def halved(dtype):
    """Returns whether the loop had to be compiled."""

    def halve(values):
        values[0] /= 2

    loop, values = entry_point(halve), np.array([6], dtype)
    loop(values)
    assert values[0] == 3
    return bool(loop.stats.cache_misses)


def test_processes_that_save_at_once_keep_both_signatures(folder, tmp_path_factory):
    """Neither sees the other's files, and they arrive in any order."""
    first = tmp_path_factory.mktemp("first") / "cache"
    assert halved(np.float32)
    shutil.move(folder, first)
    assert halved(np.int32)
    shutil.copytree(first, folder, dirs_exist_ok=True)
    assert not halved(np.float32)
    assert not halved(np.int32)


def test_code_that_is_another_signatures_or_damaged_is_compiled_again(folder):
    halved(np.float32)
    (path,) = folder.rglob("*.nbc")
    content = path.read_bytes()
    halved(np.int32)
    (other,) = set(folder.rglob("*.nbc")) - {path}
    for wrong in (
        other.read_bytes(),
        content[:-1],
        content[:900] + bytes([content[900] ^ 1]) + content[901:],
    ):
        path.write_bytes(wrong)
        assert halved(np.float32)
    assert not halved(np.float32)


def test_a_full_quota_costs_only_the_saving(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(os, "replace", refuse)
    assert halved(np.float32)
    assert not [path for path in folder.rglob("*") if path.is_file()]
