"""`max_bytes=` on disk: when a partial cache is written, reused and refused."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from torchvision.datasets import ImageFolder

from cachedata import CachedDataset, CacheError
from cachedata.builder.disk_build import DiskBuild
from cachedata.cli import main
from tests.builder.test_max_bytes import UNSEEN, epochs, ragged, train
from tests.support.common import Custom, Listed, assert_same, assert_same_samples
from tests.support.disk import (
    builds,
    files_in,
    folder_of,
    lasting,
    on_disk,
    read_manifest,
    write_files,
    write_manifest,
)

pytestmark = pytest.mark.filterwarnings("error::cachedata.CacheWarning")


def test_a_cache_on_disk_is_reused_only_for_a_budget_that_it_suits(tmp_path, capsys):
    def wrap(budget):
        return lasting(Listed(ragged(), train()), tmp_path, max_bytes=budget)

    first = wrap(150_000)
    assert wrap(150_000)._found
    assert_same(epochs(wrap(150_000)), epochs(first))
    assert wrap(250_000).explain().computed < first.explain().computed
    assert "max_bytes" in capsys.readouterr().err
    assert wrap(80_000).explain().nbytes <= 80_000
    whole = wrap(None)
    assert (whole.explain().computed, whole._found, len(builds(tmp_path))) == (0, False, 4)
    assert folder_of(wrap("1GB")) == folder_of(whole)
    assert folder_of(wrap(150_000)) == folder_of(first)
    assert len(CachedDataset.open(tmp_path)) == 24


@on_disk
def test_a_partial_cache_is_never_taken_for_a_whole_one(tmp_path, kind, capsys):
    cached = lasting(Listed(ragged()), tmp_path, kind, max_bytes=200_000)
    count = 24 - cached.explain().computed
    assert read_manifest(folder_of(cached))["format"] == 2
    with pytest.raises(CacheError, match=f"holds only the first {count} of 24 samples"):
        CachedDataset.open(tmp_path)
    assert [main([command, str(tmp_path)]) for command in ("ls", "verify", "explain")] == [0] * 3
    out = capsys.readouterr().out
    assert all(words in out for words in (f"{count} of 24", "It is partial", f"{24 - count} samples are"))


@pytest.mark.parametrize("budget", [400_000, "1GB"])
def test_a_budget_that_holds_all_gives_an_ordinary_cache(tmp_path, budget):
    folder = folder_of(lasting(Listed(ragged()), tmp_path, max_bytes=budget))
    assert read_manifest(folder)["format"] == 1
    assert folder_of(lasting(Listed(ragged()), tmp_path)) == folder


@pytest.fixture
def written(monkeypatch):
    """The numbers of the shards, as they are finished."""
    numbers, keep = [], DiskBuild._keep_note
    monkeypatch.setattr(DiskBuild, "_keep_note", lambda *given: numbers.append(keep(*given)) or numbers[-1])
    return numbers


@pytest.mark.parametrize("budget", [600_000, 700_000])
def test_zarrs_empty_rows_are_foreseen(tmp_path, written, budget):
    dataset = Custom(lambda _, n: np.full(5000 // (n % 9 != 4), n, np.uint8), range(200))
    cached = lasting(dataset, tmp_path, "zarr", max_bytes=budget, on_error="skip")
    assert 0.9 * budget < cached.explain().nbytes <= budget
    assert len(written) == len(set(written))


def test_a_build_resumes_after_one_with_another_budget(tmp_path, written, monkeypatch):
    dataset, keep = Listed([bytes(5000)] * 200), DiskBuild._keep_note

    def interrupt(*given):
        if keep(*given) == 5:
            raise KeyboardInterrupt
        return written[-1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DiskBuild, "_keep_note", interrupt)
        lasting(dataset, tmp_path, "zarr", max_bytes=700_000)
    lasting(dataset, tmp_path, "zarr", max_bytes=100_000)
    written.clear()
    assert_same_samples(lasting(dataset, tmp_path, "zarr", max_bytes=700_000), dataset, [0, 70, 130])
    assert min(written) == 6


def test_a_repair_beyond_the_budget_is_noticed(tmp_path):
    dataset = write_files(tmp_path / "source", 150)
    for index in range(100, 140):
        (dataset.folder / f"{index}.txt").write_text("broken")
    options = {"kind": "zarr", "max_bytes": 30_000, "on_error": "skip"}
    first = lasting(dataset, tmp_path / "root", **options)
    assert (len(first), 10 < first.explain().computed < 110) == (110, True)
    (dataset.folder / "123.txt").write_text("5")
    assert len(lasting(dataset, tmp_path / "root", **options)) == 111


def test_the_budget_holds_when_the_estimate_is_far_off(tmp_path):
    dataset = [bytes(500_000 if n == UNSEEN else 8) for n in range(300)]
    cached = lasting(dataset, tmp_path, max_bytes=300_000)
    assert cached.explain().computed == 300 - UNSEEN
    assert list(cached) == dataset


@pytest.mark.parametrize("budget", [0, 12_000])
def test_nothing_is_written_if_no_sample_fits(tmp_path, budget):
    dataset = Listed(ragged())
    cached = lasting(dataset, tmp_path, max_bytes=budget)
    assert (cached.explain().nbytes, cached.explain().path, files_in(tmp_path)) == (0, None, [])
    assert_same_samples(cached, dataset, [0, 23])


def test_a_released_partial_cache_is_read_and_its_claims_are_checked(tmp_path, capsys):
    folder = shutil.copytree(
        Path(__file__).parents[1] / "golden" / "fixtures" / "2-partial", tmp_path / "cache"
    )
    assert main(["verify", str(folder)]) == 0
    capsys.readouterr()
    assert main(["explain", str(folder), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["samples"], result["max_bytes"], len(result["skipped"])) == (9, 22_000, 1)
    manifest = read_manifest(folder)
    assert result["computed"] == 9 - manifest["count"] > 0
    for wrong in ({"samples": 1}, {"skipped": [[0, None, ""]]}, {"max_bytes": "1"}):
        write_manifest(folder, {**manifest, "partial": {**manifest["partial"], **wrong}})
        with pytest.raises(CacheError, match="damaged"):
            CachedDataset.open(folder)


def test_the_commands_take_a_budget(tmp_path, folder, capsys):
    def run(*words):
        assert main([*words, str(folder), "--max-bytes", "0.1MB", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    built = run("build", "--path", str(tmp_path), "--backend", "zarr", "--num-workers", "0")
    assert 0 < built["nbytes"] <= 100_000
    assert abs(run("explain")["computed"] - built["computed"]) <= 3
    assert lasting(ImageFolder(folder, train()), tmp_path, max_bytes=100_000)._found
    assert main(["build", str(folder), "--path", str(tmp_path), "--max-bytes", "1"]) == 1
    with pytest.raises(SystemExit):
        main(["build", str(folder), "--max-bytes", "lots"])
    assert '"20GB" or "1.5 GiB"' in capsys.readouterr().err


def test_a_budget_beyond_the_disk_is_lowered_before_measuring(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=300_000))
    dataset = Listed([bytes(1000)] * 2000)
    explanation = lasting(dataset, tmp_path, max_bytes="1MB").explain()
    assert 200_000 < explanation.nbytes <= explanation.max_bytes == 240_000
    assert len(set(dataset.reads)) < 800
