"""The recorded route's caches on disk, against the plain dataset."""

import io
import os
import pickle
import random
import shutil
import signal
import stat
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional as F

from cachedata import CachedDataset, CacheError, CacheWarning
from cachedata.builder.loads import fill, writing
from cachedata.cli import main
from cachedata.recording.results import Results
from cachedata.storage.keyed import KeyedStore
from cachedata.storage.loads import StoredLoads
from cachedata.storage.manifest import Manifest
from tests.support.common import assert_same, assert_same_samples, cache
from tests.support.disk import (
    HOOK,
    OPTIONS,
    both_backends,
    builds,
    exit_code,
    files_in,
    find_bytes,
    forked,
    on_disk,
    on_read,
    overwrite,
    read_manifest,
    rewrite_unnoticed,
    snapshot,
    write_manifest,
)
from tests.support.recorded import Crops, assert_same_batches, recorded, smooth, write_photos


def check(cached, dataset):
    assert_same_samples(cached, dataset)
    assert_same_batches(cached, dataset)


def misses(cached, decodes):
    """Return how many JPEGs an epoch decodes."""
    decodes.clear()
    cached.__getitems__(list(range(len(cached))))
    return len(decodes)


@on_disk
def test_a_second_wrapping_reuses_the_loads_and_writes_nothing(kind, photos, root, decodes):
    first = recorded(Crops(photos), path=root, **OPTIONS[kind])
    explanation, before = first.explain(), snapshot(root)
    assert (explanation.backend, explanation.path.parent) == (OPTIONS[kind]["backend"], root)
    assert read_manifest(explanation.path)["format"] == 3
    second = recorded(Crops(photos), path=root)
    assert second._found and second.explain().path == explanation.path and snapshot(root) == before
    assert misses(first, decodes) == misses(second, decodes) == 0
    check(second, Crops(photos))


@both_backends
def test_workers_build_it(kind, photos, root, decodes):
    cached = recorded(Crops(photos), path=root, num_workers=2, **OPTIONS[kind])
    assert misses(cached, decodes) == 0
    check(cached, Crops(photos))


@both_backends
def test_shards(kind, photos, root, decodes, monkeypatch):
    monkeypatch.setattr(writing, "_SHARD_BYTES", 15_000)
    cached = recorded(Crops(photos), path=root, **OPTIONS[kind])
    manifest = read_manifest(cached.explain().path)
    assert manifest["count"] > 4 * manifest["shard_size"] and misses(cached, decodes) == 0
    check(cached, Crops(photos))


@pytest.mark.posix
def test_a_disk_with_more_room_than_can_be_mapped(photos, root, monkeypatch):
    usage = shutil.disk_usage(root.parent)._replace(free=1 << 50)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    check(recorded(dataset := Crops(photos), path=root), dataset)
    assert len(os.listdir(root)) == 1


def test_a_sweep_leaves_one_cache(photos, root):
    for dataset in (
        Crops(photos, 16),
        Crops(photos, 24),
        Crops(photos[::-1], 8),
        Crops(photos[3:7]),
        Crops(3 * photos),
    ):
        check(recorded(dataset, path=root), dataset)
    assert len(os.listdir(root)) == 1


def test_a_sweep_that_starts_at_once_leaves_one_cache(photos, root):
    def run(side):
        return lambda: assert_same_samples(recorded(Crops(photos, side), path=root), Crops(photos, side))

    with forked(run(8)) as one, forked(run(16)) as other:
        one.join(60), other.join(60)
        assert (one.exitcode, other.exitcode) == (0, 0)
    assert len(os.listdir(root)) == 1


def test_other_recurring_work_and_other_files_get_caches_of_their_own(photos, root, decodes):
    for count, dataset in enumerate(
        (Crops(photos[:6]), Crops(photos[6:]), Crops(photos[:6], resize=(30, 30))), 1
    ):
        cached = recorded(dataset, path=root)
        assert misses(cached, decodes) == 0 and len(builds(root)) == count
        check(cached, dataset)


def test_added_files_are_added_without_decoding_the_others(photos, root, decodes):
    old = recorded(Crops(photos[:-1]), path=root).explain().path
    cached = recorded(Crops(photos), path=root)
    assert misses(cached, decodes) == 0
    assert read_manifest(cached.explain().path)["replaces"] == [read_manifest(old)["id"]]


def test_a_changed_file_is_never_served_stale(tmp_path, root, capsys, monkeypatch):
    monkeypatch.setattr("cachedata.recording.sources._YOUNG_NS", 0)  # So that the files' hashes are stored.
    paths = write_photos(tmp_path, 12, ".bmp")
    cached, before = recorded(Crops(paths), path=root), builds(root)
    data = paths[5].read_bytes()
    rewrite_unnoticed(paths[5], data[:54] + bytes(255 - byte for byte in data[54:]))
    check(cached, Crops(paths))
    check(rebuilt := recorded(Crops(paths), path=root), Crops(paths))
    assert f"{paths[5]} has changed" in capsys.readouterr().err
    assert set(read_manifest(rebuilt.explain().path)["replaces"]) == before
    assert recorded(Crops(paths), path=root)._found


def test_touched_and_moved_files_keep_their_cache(photos, root, tmp_path, decodes):
    recorded(Crops(photos), path=root)
    before = builds(root)
    os.utime(photos[4], (1, 1))
    recorded(Crops(photos), path=root)
    moved = [tmp_path / "moved" / path.name for path in photos]
    photos[0].parent.rename(tmp_path / "moved")
    assert misses(recorded(Crops(moved), path=root), decodes) == 0 and builds(root) == before


class Unpaired(Crops):
    def __init__(self, paths, others):
        super().__init__(paths)
        self.others = others

    def __getitem__(self, index):
        other = Image.open(random.choice(self.others)).convert("RGB").crop((0, 0, 8, 8))
        return *super().__getitem__(index), F.pil_to_tensor(other)


def test_files_that_are_picked_at_random_are_stored_too(tmp_path, root, decodes):
    paths = write_photos(tmp_path, 40, size=(40, 80))
    cached = recorded(dataset := Unpaired(paths[:20], paths[20:]), path=root)
    decodes.clear()
    cached.__getitems__(list(range(20)) * 10)
    assert len(decodes) <= 2  # One pass would leave a third of the twenty out.
    check(cached, dataset)
    assert recorded(dataset, path=root)._found


class Arrays(Crops):
    def __getitem__(self, index):
        points, saved = np.load(self.paths[index]), torch.load(self.paths[index].with_suffix(".pt"))
        points += 1
        return torch.from_numpy(points)[random.randrange(4)], saved["label"], saved["weights"]


@on_disk
def test_arrays_and_dicts(kind, tmp_path, root, monkeypatch):
    paths = [tmp_path / f"{n}.npy" for n in range(6)]
    for n, path in enumerate(paths):
        np.save(path, np.asfortranarray(smooth(4, 5, 3, n).astype(np.float32)))
        torch.save({"label": f"class {n}", "weights": torch.arange(3.0) * n}, path.with_suffix(".pt"))
    recorded(Arrays(paths), path=root, **OPTIONS[kind])
    check(cached := recorded(Arrays(paths), path=root), Arrays(paths))
    with monkeypatch.context() as patch:
        patch.setattr(np.lib.format, "read_array", None)
        patch.setattr(torch.serialization, "_load", None)
        patch.setattr(pickle, "loads", None)
        assert cached._found and cached[3][1] == "class 3"


@both_backends
def test_a_damaged_record_is_not_served_and_is_built_again(kind, photos, root, capsys, decodes):
    folder = recorded(Crops(photos), path=root, **OPTIONS[kind]).explain().path
    cached, before = recorded(Crops(photos[:2]), path=root), builds(root)
    file, at = find_bytes(folder, Image.open(photos[7]).tobytes())
    overwrite(file, at + 3000, bytes(200))
    cached.paths = photos
    check(cached, Crops(photos))
    assert "is damaged" in capsys.readouterr().err
    cached = recorded(Crops(photos), path=root, **OPTIONS[kind])
    assert misses(cached, decodes) == 0 and builds(root) - before


@pytest.mark.posix
@both_backends
def test_every_file_may_be_damaged_or_cut_short(kind, photos, root, tmp_path, decodes):
    dataset = Crops(photos[:3])
    folder = recorded(dataset, path=tmp_path / "whole", **OPTIONS[kind]).explain().path
    names = [
        file.relative_to(folder)
        for file in files_in(folder)
        if file.suffix != ".txt" and file.name != "zarr.json"
    ]
    for name, is_cut in [*((name, False) for name in names), ("keys.bin", True)]:
        shutil.rmtree(root, ignore_errors=True)
        data = (file := shutil.copytree(folder, root / folder.name) / name).read_bytes()
        file.write_bytes(data[: len(data) // 2] if is_cut else bytes(byte ^ 1 for byte in data))
        assert_same_samples(recorded(dataset, path=root, **OPTIONS[kind]), dataset)
        assert misses(recorded(dataset, path=root, **OPTIONS[kind]), decodes) == 0


def test_a_file_that_is_cut_short_while_in_use(photos, root):
    cached = recorded(Crops(photos), path=root, backend="zarr")
    check(cached, Crops(photos))
    os.truncate(cached.explain().path / "records" / "0" / "c.0", 10)
    check(cached, Crops(photos))


def test_a_manifest_whose_keys_do_not_fit_is_damaged(photos, root):
    folder = recorded(Crops(photos), path=root).explain().path
    content = read_manifest(folder)
    del content["files"]["keys.bin"]
    write_manifest(folder, content)
    with pytest.raises(CacheError, match="damaged"):
        CachedDataset.open(folder)
    check(recorded(Crops(photos), path=root), Crops(photos))


class Hooked(Crops):
    def __getitem__(self, index):
        HOOK.run(index)
        return super().__getitem__(index)


@pytest.mark.parametrize("is_torn", [False, True])
def test_a_killed_build_leaves_no_cache_and_is_resumed(is_torn, photos, root, capsys, decodes):
    def die(index):
        if index == 9 and list(root.glob("*.partial/work/loads.bin")):
            os.kill(os.getpid(), signal.SIGKILL)

    with on_read(die):
        assert exit_code(lambda: cache(Hooked(photos), path=root)) == -signal.SIGKILL
    (staged,) = root.glob("*.partial/work/loads.bin")
    assert not builds(root) and stat.S_IMODE(staged.stat().st_mode) == 0o600
    if is_torn:
        overwrite(staged, staged.read_bytes().find(Image.open(photos[6]).tobytes()) + 99, bytes(50))
    said, decoded = [], {}

    def count(index):
        said.append(capsys.readouterr().err)
        if "resuming an interrupted build" in "".join(said):
            decoded.setdefault(index, len(decodes))

    with on_read(count):
        cached = recorded(Hooked(photos), path=root)
    assert decoded[9] - decoded[0] == (3 if is_torn else 0)
    assert len(os.listdir(root)) == 1 and misses(cached, decodes) == 0
    check(cached, Crops(photos))


class FromBytes(Crops):
    def open(self, path):
        return Image.open(io.BytesIO(path.read_bytes()))


@pytest.mark.posix
@pytest.mark.parametrize("cls", [Crops, FromBytes])
@pytest.mark.parametrize("workers", [0, 2])
def test_it_is_no_more_readable_than_its_sources(cls, workers, photos, root, tmp_path):
    open_to_all = recorded(cls(photos), path=tmp_path / "public", num_workers=workers).explain().path
    assert open_to_all.stat().st_mode & stat.S_IROTH
    photos[7].chmod(0o600)
    assert not recorded(cls(photos), path=root, num_workers=workers).explain().path.stat().st_mode & 0o077
    assert recorded(cls(photos), path=tmp_path / "public")._found and not open_to_all.stat().st_mode & 0o077


@both_backends
def test_a_budget_is_kept_and_changes_no_batch(kind, tmp_path, root, decodes):
    dataset = Crops(write_photos(tmp_path, 12, size=(100, 130)), resize=(125, 105))  # So none is encoded.
    cached = recorded(dataset, path=root, max_bytes=300_000, **OPTIONS[kind])
    assert 240_000 < sum(file.stat().st_size for file in files_in(root)) <= 300_000
    assert 4 <= misses(cached, decodes) == misses(cached, decodes) <= 7 and "Not all fits" in str(
        cached.explain()
    )
    check(cached, dataset)
    assert recorded(dataset, path=root, max_bytes=300_000)._found
    assert misses(recorded(dataset, path=root), decodes) == 0 and len(builds(root)) == 2


@pytest.mark.parametrize("max_bytes", [0, 1000, 50_000])
def test_a_budget_for_nothing_leaves_nothing(max_bytes, photos, root):
    cached = recorded(Crops(photos), path=root, max_bytes=max_bytes)
    assert not os.listdir(root) and cached.explain().path is None
    check(cached, Crops(photos))


def test_a_span_that_never_came_back_does_not_count_as_covered(tmp_path, root, monkeypatch):
    """A worker may fill the store while another's span is on its way, which then ends the pass."""
    read_span = fill._read_span
    monkeypatch.setattr(fill, "_read_span", lambda *arguments: read_span(*arguments)._replace(full_at=None))
    dataset = Crops(write_photos(tmp_path, 24, size=(100, 130)), resize=(125, 105))
    cached = recorded(dataset, path=root, max_bytes=300_000)
    assert 0 < Manifest.read(cached.explain().path).loads["covered"] < 12


def test_a_small_disk_gets_what_fits(tmp_path, root, monkeypatch, decodes):
    dataset = Crops(write_photos(tmp_path, 12, size=(100, 130)))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(400_000))
    cached = recorded(dataset, path=root)
    assert 100_000 < cached.explain().nbytes < 400_000 and recorded(dataset, path=root)._found
    check(cached, dataset)


def test_a_root_that_cannot_be_written_costs_only_a_warning(photos, tmp_path, decodes):
    with pytest.warns(CacheWarning, match=r"Crops is cached in memory instead.\nThe cache cannot be written"):
        cached = recorded(Crops(photos), path=photos[0] / "root")
    assert cached.explain().backend == "memory" and misses(cached, decodes) == 0


def test_samples_are_skipped_as_they_are_now(photos, root, decodes):
    good = photos[4].read_bytes()
    photos[4].write_bytes(good[:700])
    for _ in range(2):
        cached = recorded(Crops(photos, resize=(30, 30)), path=root, on_error="skip")
        assert [(entry.index, entry.file) for entry in cached.explain().skipped] == [(4, str(photos[4]))]
        assert misses(cached, decodes) == 0
        check(cached, torch.utils.data.Subset(Crops(photos, resize=(30, 30)), [0, 1, 2, 3, *range(5, 12)]))
    with pytest.raises(CacheError, match=r"sample 4 .* OSError"):
        recorded(Crops(photos, resize=(30, 30)), path=root)[4]
    photos[4].write_bytes(good)
    assert len(recorded(Crops(photos, resize=(30, 30)), path=root, on_error="skip")) == 12


@pytest.mark.parametrize("option", [{"short_side": 8}])
def test_a_lossy_option_that_has_no_effect_says_so(option, photos, root):
    with pytest.warns(CacheWarning, match=f"{next(iter(option))}=.* has no effect"):
        cached = recorded(Crops(photos), path=root, **option)
    check(cached, Crops(photos))
    assert cached.explain().short_side is None


def test_open_says_what_such_a_cache_needs(photos, root):
    folder = recorded(Crops(photos), path=root).explain().path
    for path in (folder, root):
        with pytest.raises(
            CacheError, match=r"holds no samples, only what Crops loads(.|\n)*CachedDataset.dataset, path"
        ):
            CachedDataset.open(path)
    split = cache(list(range(5)), path=root).explain().path
    assert CachedDataset.open(root).explain().path == split


@pytest.mark.parametrize("backend", ["lmdb", "zarr"])
def test_the_fixtures_of_format_3(backend):
    """Their keys depend on the libraries' versions, so what is checked is what they hold."""
    folder = Path(__file__).parents[1] / "golden" / "fixtures" / f"3-loads-{backend}"
    stored = StoredLoads(folder, Manifest.read(folder))
    results = Results(KeyedStore.create(0, 0), stored)
    values = [results.get(halves.tobytes()) for halves in stored.keys.columns[:2].T]
    pixels, arrays = (
        [v for v in values if type(v) is bytes],
        [v[0] for v in values if isinstance(v[0], np.ndarray)],
    )
    assert sorted(pixels) == [bytes(range(index, index + 18)) for index in range(3)]
    assert_same(sorted(arrays, key=len), [np.arange(index + 1, dtype=np.int16) for index in range(3)])
    assert main(["verify", str(folder)]) == 0


@pytest.mark.posix
def test_a_pickle_outlives_the_cache(photos, root, decodes):
    data = pickle.dumps(recorded(Crops(photos), path=root))
    assert len(data) < 20_000 and misses(pickle.loads(data), decodes) == 0
    shutil.rmtree(root)
    check(pickle.loads(data), Crops(photos))


def test_at_a_url(photos, tmp_path, monkeypatch, decodes):
    fsspec = pytest.importorskip("fsspec")
    url = f"memory://{tmp_path.name}/caches"
    for machine in ("one", "other", "other"):
        monkeypatch.setenv("CACHEDATA_DIR", str(tmp_path / machine))
        cached = recorded(Crops(photos), path=url)
        assert cached._found == (machine == "other") and os.listdir(tmp_path / machine) == [
            cached.explain().path.name
        ]
        assert misses(cached, decodes) == 0
    check(cached, Crops(photos))
    assert len(fsspec.filesystem("memory").ls(url)) == 1
