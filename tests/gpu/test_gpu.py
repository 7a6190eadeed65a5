"""The GPU path against the CPU's: on a device that runs late and, where there is one, on a real GPU."""

import collections
import dataclasses
import types
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1
from torchvision import tv_tensors

from cachedata import CacheWarning
from cachedata.kernels.runner import Runner
from tests.support import gpu_cases, gpus
from tests.support.common import Custom, Listed, assert_same, augmentation, cache, loader, pictures
from tests.support.gpu_cases import PIPELINES, check, fetch, ragged, with_tail

pytestmark = pytest.mark.usefixtures("one_probe")
gpu = gpu_cases.gpu

Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("name", PIPELINES)
def test_one_seed_gives_the_cpus_batches(gpu, kernels, name, resident):
    make, tolerance = PIPELINES[name]
    check(gpu, cache(make()), 4, True, resident=resident, tolerance=tolerance)


@pytest.mark.parametrize("name", ["small", "train", "float", "stored", "python last"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dtype_and_memory_format(gpu, kernels, name, dtype):
    make, tolerance = PIPELINES[name]
    cached, format = cache(make()), {"dtype": dtype, "memory_format": torch.channels_last}
    check(gpu, cached, 4, **format, tolerance=tolerance and tolerance + 2 * torch.finfo(dtype).eps)
    images, labels = next(iter(loader(cached, 4, device=gpu.device, **format)))
    assert (images.dtype, labels.dtype) == (dtype, torch.int64)
    assert images.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("name", ["small", "train", "stored"])
@pytest.mark.parametrize("backend", ["lmdb", "zarr"])
def test_a_cache_on_disk(gpu, tmp_path, backend, name, resident):
    if backend == "lmdb":
        pytest.importorskip("lmdb")
    make, tolerance = PIPELINES[name]
    check(gpu, cache(make(), backend=backend, path=tmp_path), 4, True, resident=resident, tolerance=tolerance)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("backend", ["memory", "lmdb"])
def test_a_budget(gpu, tmp_path, backend, workers):
    location = {} if backend == "memory" else {"backend": backend, "path": tmp_path}
    dataset = Listed(pictures(14, (200, 200)), with_tail(v1.RandomResizedCrop(16)))
    cached, tolerance = cache(dataset, max_bytes="1MB", **location), gpu_cases.LEVEL
    assert 0 < cached.explain().computed < len(cached)
    check(gpu, cached, 4, True, num_workers=workers, tolerance=tolerance)


def test_a_compressed_cache_is_streamed(gpu, tmp_path):
    pytest.importorskip("numcodecs")
    cached = cache(PIPELINES["small"][0](), path=tmp_path, compression="zstd")
    check(gpu, cached, 4, True)
    with pytest.warns(CacheWarning, match="compressed cache"):
        check(gpu, cached, 4, True, resident=True)


@dataclasses.dataclass
class Collated:
    images: torch.Tensor
    names: list


def collate_on_the_cpu(samples):
    images = torch.stack([image for image, _ in samples])
    assert images.is_cpu
    return Collated(images.contiguous(memory_format=torch.channels_last), [str(n) for _, n in samples])


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_size": None},
        {"batch_size": 1, "shuffle": True, "prefetch_factor": 5, "num_workers": 1},
        {"batch_size": 4, "drop_last": True, "pin_memory": True},
        {"batch_sampler": [[1], [5, 4, 3], (2, 2)]},
        {"batch_size": 4, "collate_fn": collate_on_the_cpu},
        {"batch_size": 4, "collate_fn": collate_on_the_cpu, "num_workers": 2},
    ],
)
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_loaders_arguments(gpu, arguments):
    check(gpu, cache(Listed(pictures(13), augmentation())), **arguments)


@pytest.mark.parametrize("names", [True, False])
def test_every_tensor_moves_and_the_rest_stays(gpu, names):
    def getitem(self, i):
        return {
            "image": Pair(self.transform(self.items[i]), v1.PILToTensor()(self.items[i])),
            "numbers": (i, i / 3, i % 2 == 0, np.int16(i), torch.full((3,), i, dtype=torch.bfloat16)),
            "large": torch.full((300, 200), i),
            **({"name": [f"n{i}", b"x"], "empty": np.zeros(0), "list": [i, 2]} if names else {}),
        }

    check(gpu, cache(Custom(getitem, pictures(25), augmentation())), 3)


class Movable(Pair):
    def to(self, device):
        return Movable(*(field.to(device) for field in self))


@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("cls", [Movable, collections.namedtuple("Edge", "start to")])
def test_a_named_tuple_with_a_to_of_its_own(gpu, cls, dtype):
    dataset = Custom(lambda self, i: cls(self.transform(self.items[i]), i), pictures(), v1.ToTensor())
    expected = [cls(images.to(dtype), labels) for images, labels in data.DataLoader(dataset, 2)]
    cached = cache(dataset)
    assert_same(list(loader(cached, 2, dtype=dtype)), expected)
    batches = list(loader(cached, 2, dtype=dtype, device=gpu.device))
    assert set(map(type, batches)) == {cls}
    assert_same(fetch(gpu, map(list, batches)), list(map(list, expected)))


def test_a_file_name_does_not_bring_the_kernels_back_to_the_host(gpu):
    dataset = Custom(lambda self, i: (f"{i}.jpg", self.transform(self.items[i])), pictures(), augmentation())
    cached = cache(dataset)
    with patch.object(Runner, "launch", side_effect=AssertionError):
        ours = fetch(gpu, loader(cached, 4, seed=0, device=gpu.device))
    assert_same(ours, list(loader(cached, 4, seed=0)))


class Views(list):
    pass


def test_containers_and_tv_tensors_from_a_collate_fn(gpu):
    def collate(samples):
        boxes = tv_tensors.BoundingBoxes([[*samples, 5, 6]], format="XYWH", canvas_size=(9, 8))
        mask = tv_tensors.Mask(torch.full((3, 3), samples[0]))
        return Views([boxes]), collections.deque([mask]), types.SimpleNamespace(x=torch.tensor(samples))

    check(gpu, cache(range(6)), 2, collate_fn=collate)


def test_batches_of_different_sizes_are_not_joined(gpu):
    check(gpu, cache(Listed(ragged(), with_tail(v1.RandomHorizontalFlip()))), 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_step_with_no_rule_gets_what_it_would_have(gpu, workers):
    def on_a_picture(picture):
        assert type(picture) is Image.Image
        return picture.rotate(90)

    def on_a_tensor(tensor):
        assert tensor.is_cpu
        assert tensor.shape == (3, 8, 8)
        return -tensor

    steps = [v1.RandomCrop(8), on_a_picture, v1.ToTensor(), on_a_tensor, v1.RandomVerticalFlip()]
    check(gpu, cache(Listed(pictures(), v1.Compose(steps))), 2, num_workers=workers)


@pytest.mark.parametrize("arguments", [{}, {"num_workers": 2}, {"num_workers": 2, "pin_memory": True}])
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_dataset_that_is_not_cached(gpu, arguments):
    check(gpu, Listed(pictures(), augmentation()), 5, **arguments)


@pytest.mark.cuda
def test_autocast_and_tf32_change_nothing(kernels, monkeypatch):
    real, cached = gpus.Real(), cache(PIPELINES["float"][0]())
    expected = fetch(real, loader(cached, 4, seed=0, device="cuda"))
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    with torch.autocast("cuda"):
        assert_same(fetch(real, loader(cached, 4, seed=0, device="cuda")), expected)


@pytest.mark.cuda
def test_leaves_that_move_themselves():
    def collate(samples):
        packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
        return torch.eye(3).to_sparse(), packed, torch.ones(2, requires_grad=True)

    sparse, packed, leaf = next(iter(loader(cache(range(4)), collate_fn=collate, device=0)))
    assert (sparse.is_cuda, packed.data.is_cuda, packed.batch_sizes.is_cpu) == (True,) * 3
    assert (leaf.is_cuda, leaf.requires_grad) == (True, True)
