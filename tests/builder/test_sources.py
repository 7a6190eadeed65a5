"""Source files that no audit event shows, and caches that were found wrong or right again."""

import os

import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.io import read_file

from cachedata import CachedDataset, CacheError, CacheWarning, stochastic
from cachedata.cli import main
from tests.support import disk
from tests.support.common import Custom, Listed, augmentation, cache, pictures, write_image_folder
from tests.support.disk import Files, folder_of, lasting, write_files

blind, wrap = disk.blind, disk.wrap


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("exists", [os.path.isfile, lambda path: path.exists()])
def test_a_label_file_that_appears(wrap, blind, tmp_path, exists, workers):
    stat = os.stat
    dataset = Custom(lambda self, index: exists(tmp_path / f"{index}.txt"), range(60))
    assert (wrap(dataset, num_workers=workers), wrap(dataset)) == ("", None)
    (tmp_path / "41.txt").touch()
    assert "41.txt is new" in wrap(dataset)
    assert os.stat is stat


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_files_that_torchvision_reads_in_c(wrap, blind, tmp_path):
    folder = write_files(tmp_path / "files", 60).folder
    dataset = Custom(lambda self, index: read_file(f"{folder}/{index}.txt"), range(60))
    assert (wrap(dataset), wrap(dataset)) == ("", None)
    (folder / "41.txt").write_text("changed")
    assert "41.txt has changed" in wrap(dataset)


@pytest.mark.parametrize("arrange", [lambda *paths: paths, lambda *paths: dict(enumerate(paths)), None])
def test_every_list_of_paths_counts(wrap, blind, tmp_path, arrange):
    images, masks = (sorted(map(str, write_files(tmp_path / n, 30).folder.iterdir())) for n in ("a", "b"))
    dataset = Custom(lambda self, index: index, list(map(arrange, images, masks)) if arrange else images)
    dataset.masks = None if arrange else masks
    assert (wrap(dataset), wrap(dataset)) == ("", None)
    (tmp_path / "b" / "17.txt").write_text("changed")
    assert "17.txt has changed" in wrap(dataset)


def test_assigning_live_steps_to_an_image_folder_reuses_its_cache(wrap, folder):
    dataset = ImageFolder(folder, augmentation())
    assert wrap(dataset) == ""
    dataset.transform = v1.RandomCrop(5)
    assert wrap(dataset) is None
    dataset.transform = v1.Resize(5)
    assert "Changed since" in wrap(dataset)


def test_a_cache_whose_files_were_put_back_is_not_pruned(tmp_path):
    dataset, root = write_files(tmp_path / "files", 20), tmp_path / "root"
    first = folder_of(lasting(dataset, root))
    (dataset.folder / "3.txt").write_text("77777")
    lasting(dataset, root)
    (dataset.folder / "3.txt").write_text("00003")
    with pytest.raises(CacheError, match="holds 2 caches"):
        CachedDataset.open(root)
    assert main(["prune", str(root)]) == 0
    assert torch.equal(CachedDataset.open(first)[3], Files(dataset.folder, 20)[3])


def test_damage_that_verify_found_is_not_served(wrap, blind, tmp_path):
    dataset = Listed(pictures(30))
    wrap(dataset)
    path, offset = disk.find_bytes(folder_of(wrap.cached), dataset.items[17].tobytes())
    disk.overwrite(path, offset, bytes(100))
    assert main(["verify", str(tmp_path / "root")]) == 1
    with pytest.raises(CacheError, match="known to be wrong: checksums differ for sample 17"):
        CachedDataset.open(tmp_path / "root")
    assert "sample 17" in wrap(dataset)


def test_open_warns_of_label_steps_that_it_cannot_apply(tmp_path):
    lasting(Listed(pictures(), augmentation(), stochastic(np.negative)), tmp_path)
    with pytest.warns(CacheWarning, match="labels .* negative"):
        CachedDataset.open(tmp_path, augmentation())


def test_a_table_of_columns_is_refused_after_skipping():
    dataset = Custom(lambda self, index: 1 / (index - 7), range(30))
    dataset.table = {"y": list(range(30))}
    with pytest.raises(CacheError, match="would not line up"):
        cache(dataset, on_error="skip").table  # noqa: B018


def test_a_root_inside_the_image_folder_is_refused(tmp_path):
    with pytest.raises(CacheError, match="would become a class"):
        lasting(ImageFolder(write_image_folder(tmp_path)), tmp_path / "caches")
    assert not (tmp_path / "caches").exists()


def test_a_name_that_the_system_refuses_gives_no_traceback(capsys):
    assert main(["ls", "x" * 300]) == 1
    assert capsys.readouterr().err.startswith("cachedata: error:")
