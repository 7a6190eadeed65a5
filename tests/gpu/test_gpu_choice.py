"""Which GPU a loader picks, and programs that make another device the default."""

import multiprocessing
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import transforms as v1

from cachedata import CacheWarning, stochastic
from cachedata.loader.device import pick_device
from tests.support.common import Custom, Listed, assert_same, augmentation, cache, loader, pictures
from tests.support.gpu_cases import with_tail


def picked(current=0, used=(0, 0, 0, 0), spawned=False):
    gpus = {
        "is_available": lambda: True,
        "device_count": lambda: len(used),
        "current_device": lambda: current,
    }
    with (
        patch.multiple(torch.cuda, memory_allocated=used.__getitem__, **gpus),
        patch.object(multiprocessing, "parent_process", lambda: object() if spawned else None),
    ):
        return pick_device("auto").index


@pytest.mark.parametrize(
    "variable",
    [
        "LOCAL_RANK",
        "SLURM_LOCALID",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "MV2_COMM_WORLD_LOCAL_RANK",
        "MPI_LOCALRANKID",
    ],
)
def test_each_rank_gets_its_own_gpu(monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    monkeypatch.setenv("RANK", "7")
    assert picked() == 2
    assert picked(used=(900, 0, 5, 0)) == 2, "a checkpoint was loaded onto GPU 0"
    assert picked(used=(5, 0, 0, 0)) == 0, "the ranks share GPU 0"
    assert picked(used=(5, 0, 0, 900)) == 3
    assert picked(current=1) == 1
    assert picked(used=(0,)) == 0


def test_torchrun_inside_a_slurm_task(monkeypatch):
    monkeypatch.setenv("SLURM_LOCALID", "1")
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("RANK", "6")
    assert picked() == 0


def test_rank_0_follows_its_tensors(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert picked(used=(0, 0, 9, 0)) == 2


def test_a_spawned_rank_that_is_told_its_local_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("RANK", "2")
    assert picked(spawned=True) == 0


@pytest.mark.parametrize("inherited", ["0", "1"])
def test_the_children_of_spawn(monkeypatch, inherited):
    monkeypatch.setenv("SLURM_LOCALID", inherited)
    assert picked(spawned=True, used=(0, 0, 0, 9)) == 3
    with patch.multiple(torch.distributed, is_initialized=lambda: True, get_rank=lambda: 6):
        assert picked(spawned=True) == 2


def test_a_lone_process_gets_the_current_gpu():
    assert picked(used=(0, 9)) == 0


@pytest.fixture(params=["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def default(request):
    return torch.device(request.param)


def turned(picture):
    return picture.rotate(90)


@pytest.mark.filterwarnings("ignore:CenterCrop is measured")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"short_side": 9}, {"max_bytes": 3000}, {"backend": "lmdb"}])
def test_another_default_device(default, workers, options, tmp_path):
    if workers:  # In the lowest torch, its own loader fails under another default device too.
        pytest.importorskip("torch", "2.11")

    def epoch(folder):
        steps = v1.Compose([v1.ToPILImage(), stochastic(turned), with_tail(v1.CenterCrop(8))])
        location = {"path": tmp_path / folder} if "backend" in options else {}
        cached = cache(Listed(pictures(kind="array"), steps), num_workers=workers, **options, **location)
        return list(loader(cached, 5, True, seed=0, num_workers=workers))

    with default:
        ours = epoch("one")
    assert_same(ours, epoch("other"))


def test_short_side_resizes_arrays_on_the_host(default):
    dataset = Listed(pictures(kind="array"), stochastic(np.copy))
    with default:
        ours = cache(dataset, short_side=6)[0]
    assert_same(ours, cache(dataset, short_side=6)[0])


@pytest.mark.cuda
def test_a_whole_program_on_the_default_gpu():
    dataset = Listed(pictures(40), augmentation())
    with torch.device("cuda"):
        ours, theirs = (
            list(make(source, 8, True, generator=torch.Generator("cuda").manual_seed(1)))
            for make, source in ((loader, cache(dataset, num_workers=2)), (data.DataLoader, dataset))
        )
        images, _ = next(iter(loader(cache(dataset), 8, True, seed=0, device="auto")))
    assert [labels.tolist() for _, labels in ours] == [labels.tolist() for _, labels in theirs]
    assert_same(images.cpu(), next(iter(loader(cache(dataset), 8, True, seed=0)))[0])


def rarely_turned(picture):
    return turned(picture) if torch.rand(1, device="cuda") < 1e-4 else picture


@pytest.mark.cuda
def test_a_draw_on_the_gpu_is_not_frozen():
    before = torch.cuda.get_rng_state()
    explanation = cache(Listed(pictures(), v1.Compose([rarely_turned, v1.ToTensor()]))).explain()
    assert "draws random numbers" in next(line for line in str(explanation).splitlines() if "rarely" in line)
    with pytest.warns(CacheWarning, match="random"):
        cache(Custom(lambda self, index: rarely_turned(self.items[index]), pictures()))
    assert torch.equal(torch.cuda.get_rng_state(), before)
