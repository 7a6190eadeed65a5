"""The GPU path against the CPU's: on a device that runs late and, where there is one, on a real GPU."""

import collections
import dataclasses
import gc
import pickle
import threading
import types
from unittest.mock import patch

import gpus
import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    Custom,
    Listed,
    as_kind,
    as_written,
    assert_same,
    augmentation,
    cache,
    loader,
    pictures,
    pixels,
    tail,
)
from torch.utils import data
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from cachedata import CacheError, CacheWarning, stochastic
from cachedata.kernels import threads
from cachedata.kernels.runner import Runner
from cachedata.loader import link

pytestmark = pytest.mark.usefixtures("one_probe")

LEVEL = 1.01 / 255 / 0.224
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture(params=["late", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request, monkeypatch):
    return gpus.Late(monkeypatch) if request.param == "late" else gpus.Real()


@pytest.fixture
def late(monkeypatch):
    return gpus.Late(monkeypatch)


def fetch(gpu, batches):
    """Each batch is dropped while the consumer's stream has yet to read it."""
    copies = [gpu.read(batch) for batch in batches]
    gpu.synchronize()
    return copies


def check(gpu, dataset, *args, tolerance=0, **kwargs):
    ours, theirs = (loader(dataset, *args, seed=3, device=device, **kwargs) for device in (gpu.device, "cpu"))
    assert_same(fetch(gpu, ours), list(theirs), tolerance)


def ragged(count=14, kind="pil"):
    return [as_kind(pixels(30 + 3 * n, 70 - 2 * n, 3, n), kind) for n in range(count)]


def with_tail(*steps):
    return v1.Compose([*steps, *tail(v1, "pil", 3)])


def same_every_time(count, batch_size):
    """A sampler that is not torch's own, so that batches are made one by one."""
    return {"batch_sampler": [range(n, n + batch_size) for n in range(0, count, batch_size)]}


PIPELINES = {
    "small": (lambda: Listed(pictures(45), augmentation()), 0),
    "eval": (lambda: Listed(ragged(), with_tail(v1.Resize(20), v1.CenterCrop(16))), 0),
    "train": (
        lambda: Listed(ragged(), with_tail(v1.RandomResizedCrop(16), v1.RandomHorizontalFlip())),
        LEVEL,
    ),
    "bicubic": (lambda: Listed(ragged(), with_tail(v1.RandomResizedCrop(16, interpolation=3))), 2 * LEVEL),
    "nearest": (lambda: Listed(ragged(), with_tail(v1.RandomResizedCrop(16, interpolation=0))), 0),
    "float": (lambda: Listed(ragged(kind="float"), v2.RandomResizedCrop(16)), 1e-5),
    "stored": (lambda: Listed(pictures(kind="float")), 0),
    "python first": (
        lambda: Listed(ragged(), with_tail(as_written(v1.RandomRotation(30)), v1.RandomCrop(16))),
        0,
    ),
    "python last": (
        lambda: Listed(pictures(), v1.Compose([augmentation(), as_written(v1.RandomErasing(1))])),
        0,
    ),
    "no images": (lambda: [(n, float(n)) for n in range(40)], 0),
}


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


def test_joined_batches_share_nothing(gpu):
    batches = iter(loader(cache([(n, []) for n in range(8)]), 2, device=gpu.device))
    labels, empty = next(batches)
    empty.append(1)
    assert labels.untyped_storage().nbytes() <= 24
    assert_same(fetch(gpu, batches)[0], [torch.tensor([2, 3]), []])


@pytest.mark.parametrize("epochs", [1, 40])
def test_joined_batches_take_bounded_memory_under_a_stalled_consumer(monkeypatch, epochs):
    late, budget = gpus.Late(monkeypatch, eager=True), 500_000
    monkeypatch.setattr(link, "joined_bytes", lambda device: budget)
    steps = with_tail(stochastic(v1.Resize(100)), v1.RandomCrop(40, padding=2))
    batches = loader(cache(Listed(pictures(400 // epochs), steps)), 2, device=late.device, resident=False)
    for _ in range(epochs):
        collections.deque(batches, 0)
    assert late.peak < 8 * budget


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


@pytest.mark.parametrize("wrap", [cache, list])
@pytest.mark.parametrize("size", [5, 500_000])
def test_a_collate_fn_that_refills_its_buffer(gpu, wrap, size):
    buffer = torch.empty(size, pin_memory=isinstance(gpu, gpus.Real))
    batches = loader(wrap(range(9)), collate_fn=lambda samples: buffer.fill_(samples[0]), device=gpu.device)
    assert [batch.unique().tolist() for batch in fetch(gpu, batches)] == [[n] for n in range(9)]


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("order", [{"batch_size": 2}, same_every_time(60, 2)], ids=["joined", "apart"])
def test_kept_batches_under_a_busy_consumer(gpu, kernels, resident, order):
    cached = cache(Listed(pictures(60), augmentation()))
    ours, theirs = (loader(cached, **order, seed=0, device=d, resident=resident) for d in (gpu.device, "cpu"))
    kept, copies = [], []
    for _ in range(2):
        for number, batch in enumerate(ours):
            copies.append(gpu.read(batch))
            kept += [batch] * (number % 3 == 0)
    expected = [*theirs, *theirs]
    assert_same(fetch(gpu, kept), expected[::3])
    assert_same(copies, expected)


def test_a_kept_batch_does_not_keep_those_that_were_made_with_it(gpu, kernels):
    cached = cache(Listed(pictures(60, (100, 100)), with_tail(v1.RandomCrop(96))))
    check(gpu, cached, 2)
    batches = loader(cached, 2, device=gpu.device, memory_format=torch.channels_last)
    for images, _ in batches:
        assert images.untyped_storage().nbytes() <= images.nbytes + 8
        assert images.is_contiguous(memory_format=torch.channels_last)


def test_changing_a_batch_leaves_its_neighbours_graph_alone(gpu):
    batches = list(loader(cache(Listed(pictures(20), augmentation())), 2, device=gpu.device))
    weight = torch.ones(1, device=gpu.device, requires_grad=True)
    loss = (batches[3][0] * weight).sum()
    batches[4][0].zero_()
    loss.backward()
    assert weight.grad is not None


def test_batches_made_ahead_in_inference_mode_can_be_trained_on(gpu):
    batches = iter(loader(cache(Listed(pictures(20), augmentation())), 2, device=gpu.device))
    with torch.inference_mode():
        next(batches)
    assert [any(map(torch.is_inference, batch)) for batch in batches] == [False] * 9


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_waits_its_turn(gpu, workers):
    def shrink(picture):
        return picture.resize((4, 4)) if picture.tobytes() in spoiled else picture

    items, spoiled = pictures(20), set()
    cached = cache(Listed(items, v1.Compose([stochastic(shrink), v1.RandomCrop(10), v1.ToTensor()])))
    spoiled.add(items[9].tobytes())
    batches = iter(loader(cached, 2, device=gpu.device, num_workers=workers))
    labels = [gpu.read(next(batches)[1]) for _ in range(4)]
    with pytest.raises(CacheError, match="sample 9 failed in RandomCrop"):
        next(batches)
    labels += [labels for _, labels in fetch(gpu, batches)]
    assert torch.cat(labels).tolist() == [*range(8), *range(10, 20)]


def no_wait(*_):
    pass


@pytest.mark.parametrize(
    ("eager", "removed"),
    [
        (False, None),
        (True, None),
        (True, (threads.Job, "wait")),
        (False, (gpus.Stream, "wait_event")),
        (True, (torch.Tensor, "record_stream")),
        (True, (gpus.Event, "synchronize")),
    ],
    ids=["late copies", "late consumer", "no gather wait", "no event wait", "no record_stream", "no pacing"],
)
def test_every_wait_is_needed(monkeypatch, eager, removed):
    cached = cache(Listed(pictures(160, (12, 12)), augmentation()))
    expected = list(loader(cached, **same_every_time(160, 4), seed=0))
    late = gpus.Late(monkeypatch, eager)
    if removed:
        monkeypatch.setattr(*removed, no_wait)
    batches = fetch(
        late, loader(cached, **same_every_time(160, 4), seed=0, device=late.device, resident=False)
    )
    right = all(
        torch.equal(a, b) for pair in zip(batches, expected, strict=True) for a, b in zip(*pair, strict=True)
    )
    bounded = late.peak < 15 * expected[0][0].nbytes
    assert (right and bounded) == (removed is None)


@pytest.mark.parametrize("depth", [1, 4])
def test_prefetch_factor_batches_are_on_their_way(late, depth):
    batches = loader(
        cache(range(20)), **same_every_time(20, 1), device=late.device, num_workers=1, prefetch_factor=depth
    )
    next(iter(batches))
    assert len(late.uploads) == 1 + depth


def test_a_batch_is_two_uploads_and_only_its_windows(late):
    items = [as_kind(pixels(200 + n, 300, 3), "pil") for n in range(8)]
    steps = with_tail(v1.RandomCrop(20), v1.RandomHorizontalFlip())
    check(late, cache(Listed(items, steps)), 8, resident=False)
    numbers, windows = late.uploads
    assert (windows, late.pageable) == (8 * 20 * 20 * 3, [])
    assert numbers < 5000


def test_one_huge_photograph_costs_only_its_own_share(late, monkeypatch):
    monkeypatch.setenv("CACHEDATA_KERNELS", "torch")
    items = [Image.new("RGB", (4000, 3000), "red"), *pictures(63, (40, 50))]
    check(late, cache(Listed(items, with_tail(stochastic(v1.Resize((32, 32)))))), 64, tolerance=LEVEL)
    assert late.peak < 8 * 4000 * 3000 * 3


def big_cache():
    return cache(Listed(pictures(40, (100, 100)), with_tail(v1.RandomCrop(10))))


@pytest.mark.parametrize(
    ("resident", "free", "lives_there"),
    [(None, 21, True), (None, 19, False), (True, 2, True), (False, 99, False)],
)
def test_a_small_cache_lives_on_the_gpu(late, resident, free, lives_there):
    cached = big_cache()
    late.free_memory = free * cached.explain().nbytes
    batches = loader(cached, 40, device=late.device, resident=resident)
    for _ in range(3):
        fetch(late, batches)
    assert late.pageable == [cached.explain().nbytes] * lives_there
    assert len(late.uploads) == 3 * (1 if lives_there else 2)


def test_loaders_share_a_resident_cache_and_free_it(late):
    cached = big_cache()
    loaders = [loader(data.Subset(cached, part), 4, device=late.device) for part in (range(9), range(9, 40))]
    for batches in loaders:
        fetch(late, batches)
    assert len(late.pageable) == 1
    assert len(pickle.loads(pickle.dumps(batches))) == 8
    del loaders, batches
    gc.collect()
    late.synchronize()
    assert late.used == 0


def test_a_cache_that_no_kernel_reads_takes_no_gpu_memory(late):
    check(late, cache(PIPELINES["python first"][0]()), 4, resident=True)
    assert late.pageable == []


@pytest.mark.parametrize(("spare", "message"), [(-1, "does not fit"), (5000, "ran out of memory")])
def test_running_out_of_memory_falls_back_to_streaming(late, spare, message):
    cached = big_cache()
    late.limit = cached.explain().nbytes + spare
    with pytest.warns(CacheWarning, match=message) as warned:
        check(late, cached, 8, resident=True)
    assert len(warned) == 1


def test_eviction_frees_the_cache_while_other_batches_wait(late):
    items = pictures(24, (600, 600))
    cached = cache(
        Listed(items, with_tail(v1.RandomCrop(10)), stochastic(lambda n: torch.full((70_000,), n)))
    )
    late.limit = cached.explain().nbytes + 500_000
    with pytest.warns(CacheWarning, match="ran out of memory"):
        check(late, cached, 2, resident=True)


@pytest.mark.parametrize("limit", [20_000, 125_000])
def test_with_no_room_to_join_batches_come_one_by_one(late, limit):
    late.limit = limit
    check(late, cache(Listed(pictures(100), augmentation())), 2, resident=False)


def test_no_room_even_for_a_batch_is_torchs_error(late):
    late.limit = 100
    with pytest.raises(torch.OutOfMemoryError):
        next(iter(loader(big_cache(), 8, device=late.device, resident=False)))


def test_no_thread_outlives_an_epoch_that_is_broken_off(monkeypatch):
    submit, before = threads.Crew.submit, threading.active_count()
    late = gpus.Late(monkeypatch)
    monkeypatch.setattr(threads.Crew, "submit", submit)
    for _ in loader(big_cache(), **same_every_time(40, 2), device=late.device, resident=False):
        assert threading.active_count() > before
        break
    assert threading.active_count() == before


@pytest.mark.cuda
@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("name", PIPELINES)
def test_nothing_synchronizes(kernels, name, resident):
    batches = loader(cache(PIPELINES[name][0]()), 4, device="cuda", resident=resident)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(batches)) == len(batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
def test_a_late_side_stream_and_a_consumer_that_changes_stream():
    real, cached = gpus.Real(), cache(Listed(pictures(60), augmentation()))
    batches, copies = iter(loader(cached, 2, seed=0, device="cuda")), []
    for _ in range(30):
        with torch.cuda.stream(link.side_stream(real.device)):
            torch.cuda._sleep(20_000_000)
        with torch.cuda.stream(torch.cuda.Stream()):
            copies.append(real.read(next(batches)))
    real.synchronize()
    assert_same(copies, list(loader(cached, 2, seed=0)))


@pytest.mark.cuda
def test_autocast_and_tf32_change_nothing(kernels, monkeypatch):
    real, cached = gpus.Real(), cache(PIPELINES["float"][0]())
    expected = fetch(real, loader(cached, 4, seed=0, device="cuda"))
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    with torch.autocast("cuda"):
        assert_same(fetch(real, loader(cached, 4, seed=0, device="cuda")), expected)


@pytest.mark.cuda
def test_really_running_out_of_memory():
    cached = cache(
        Listed([Image.new("RGB", (2000, 2000), (n, 0, 0)) for n in range(24)], with_tail(v1.RandomCrop(8)))
    )
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + 1e8) / torch.cuda.mem_get_info()[1]
    )
    try:
        with pytest.warns(CacheWarning, match="does not fit"):
            check(gpus.Real(), cached, 4, resident=True)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.cuda
def test_leaves_that_move_themselves():
    def collate(samples):
        packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
        return torch.eye(3).to_sparse(), packed, torch.ones(2, requires_grad=True)

    sparse, packed, leaf = next(iter(loader(cache(range(4)), collate_fn=collate, device=0)))
    assert (sparse.is_cuda, packed.data.is_cuda, packed.batch_sizes.is_cpu) == (True,) * 3
    assert (leaf.is_cuda, leaf.requires_grad) == (True, True)
