"""The recorded route, and recorded steps, under the loaders."""

import os
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, UnidentifiedImageError
from torch.utils import data
from torchvision import transforms as T
from torchvision.transforms import functional as F

from cachedata import CacheError, DataLoader
from cachedata.kernels.runner import Runner
from cachedata.recording import lower
from tests.support.common import assert_same, cache
from tests.support.recorded import Program, assert_same_batches, recorded, smooth, write_photos

LEVEL = 1.01 / 255


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), size=(110, 130))


@pytest.fixture
def launches(monkeypatch):
    """How many images each launch of recorded work has had."""
    counts, real = [], lower.lower
    monkeypatch.setattr(
        lower, "lower", lambda pieces, *a, **k: counts.append(len(pieces)) or real(pieces, *a, **k)
    )
    return counts


def centre(path):
    image = Image.open(path).convert("RGB").resize((120, 100), Image.BILINEAR)
    return F.to_tensor(image.crop((8, 2, 104, 98)))


def cropped(path):
    return F.hflip(centre(path))[:, :, (left := random.randrange(30)) : left + 60]


def ragged(path):
    return F.to_tensor(Image.open(path).convert("RGB")) * 2


def padded(images):
    batch = images[0].new_full((len(images), 3, *(max(x.shape[n] for x in images) for n in (1, 2))), 5)
    for image, place in zip(images, batch, strict=True):
        place[:, : image.shape[1], : image.shape[2]].copy_(image)
    return batch


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("function", "collate"), [(centre, None), (ragged, padded), (ragged, list)])
def test_batches_are_the_stock_loaders(photos, function, collate, workers):
    dataset, options = Program(photos, function), {"batch_size": 4, "collate_fn": collate}
    loader = DataLoader(recorded(dataset), num_workers=workers, device="cpu", **options)
    assert_same(list(loader), list(data.DataLoader(dataset, **options)), LEVEL)


def test_a_padded_batch_takes_one_launch(photos, launches):
    loader = DataLoader(recorded(Program(photos, ragged)), 6, collate_fn=padded, device="cpu")
    launches.clear()
    list(loader)
    assert launches == [6]


def test_draws_differ_by_epoch_and_not_by_workers(photos):
    cached = recorded(Program(photos, cropped))
    loaders = [DataLoader(cached, 3, True, num_workers=n, seed=1, device="cpu") for n in (0, 2)]
    epochs = [[torch.cat(list(loader)) for _ in range(2)] for loader in loaders]
    assert_same(*epochs)
    assert not torch.equal(*(epoch.sum((1, 2, 3)).sort().values for epoch in epochs[0]))


def test_a_format_is_applied(photos):
    dataset = Program(photos, centre)
    options = {"dtype": torch.float16, "memory_format": torch.channels_last, "device": "cpu"}
    (batch,) = DataLoader(recorded(dataset), 6, **options)
    assert batch.is_contiguous(memory_format=torch.channels_last)
    assert_same(batch, torch.stack([dataset[n] for n in range(6)]).half(), 2 * LEVEL)


FROM_ARRAYS = [
    lambda a: torch.from_numpy(a).permute(2, 0, 1).float().div(255),
    lambda a: torch.from_numpy(a.transpose(2, 0, 1)).contiguous(),
    lambda a: torch.tensor(a[2:, 3:]).permute(2, 0, 1) / 255.0,
    lambda a: torch.as_tensor(a[..., 0].copy(), dtype=torch.int64),
    lambda a: torch.from_numpy(a[..., 1]).long(),
    lambda a: torch.from_numpy(a[..., 1].copy()).unsqueeze(0).to(torch.float32) - 3,
    lambda a: torch.from_numpy(a).float(),
    lambda a: torch.from_numpy(a),
    lambda a: (copy := torch.from_numpy(a).permute(2, 0, 1).float(), a.fill(0), copy)[2],
    lambda a: (shared := torch.from_numpy(a).permute(2, 0, 1).byte(), a.fill(7), shared)[2],
    lambda a: (torch.from_numpy(a).add_(1), a)[1],
]


@pytest.mark.parametrize("number", range(len(FROM_ARRAYS)))
def test_tensors_of_arrays_are_torchs(photos, number):
    dataset = Program(photos, lambda path: FROM_ARRAYS[number](np.array(Image.open(path))[:104, :120].copy()))
    assert_same_batches(recorded(dataset), dataset, 1e-6, list)


def test_an_arrays_conversion_is_batched(photos, launches):
    dataset = Program(photos, lambda path: FROM_ARRAYS[0](np.array(Image.open(path))[:104, :120]))
    loader = DataLoader(recorded(dataset), 6, device="cpu")
    launches.clear()
    list(loader)
    assert launches == [6]


class Pairs:
    def __init__(self, paths, transforms):
        self.paths, self.transforms = paths, transforms

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        mask = Image.fromarray(smooth(image.height, image.width, 1)[..., 0] // 64)
        mask.putpalette(range(12))
        return self.transforms(image, mask)


class JointCrop:
    def __call__(self, image, mask):
        box = (left := random.randrange(1), 0, left + 100, 100)
        image, mask = image.filter(ImageFilter.BoxBlur(1)).crop(box), mask.crop(box)
        palette = torch.tensor(mask.getpalette())
        return F.to_tensor(image), (torch.as_tensor(np.array(mask), dtype=torch.int64), palette)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("backend", ["memory", "lmdb"])
def test_a_split_pipelines_own_steps_are_recorded_to_the_end(photos, tmp_path, launches, workers, backend):
    dataset = Pairs(photos, JointCrop())
    cached = cache(dataset, **({"backend": backend, "path": tmp_path} if backend == "lmdb" else {}))
    assert cached.explain().route == "split"
    launches.clear()
    assert_same(
        list(DataLoader(cached, 6, num_workers=workers, device="cpu")),
        list(data.DataLoader(dataset, 6)),
        1e-6,
    )
    assert workers or launches.count(6) == 2
    assert_same(list(data.DataLoader(cached, 6)), list(data.DataLoader(dataset, 6)), 1e-6)


@pytest.mark.parametrize("route", ["recorded", "split"])
@pytest.mark.parametrize("collate", [padded, data.default_collate])
def test_workers_leave_the_kernels_to_the_loader(photos, monkeypatch, route, collate):
    def launch(*arguments, real=Runner.launch):
        assert data.get_worker_info() is None
        return real(*arguments)

    class Images(Pairs):
        def __getitem__(self, index):
            return self.transforms(Image.open(self.paths[index]).convert("RGB"))

    def shifted(image):
        return F.to_tensor(image.crop((left := random.randrange(1), 0, left + 100, 100)))

    dataset = Program(photos, centre) if route == "recorded" else Images(photos, T.Compose([shifted]))
    cached = cache(dataset)
    assert cached.explain().route == route
    monkeypatch.setattr(Runner, "launch", launch)
    ours = DataLoader(cached, 3, num_workers=1, collate_fn=collate, device="cpu")
    assert_same(list(ours), list(data.DataLoader(dataset, 3, collate_fn=collate)), LEVEL)


class Forwarding(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index] + 1, index


@pytest.mark.parametrize("workers", [0, 2])
def test_a_composition_of_recorded_caches_is_batched(photos, launches, workers):
    parts = Program(photos[:2], centre), Program(photos[2:], centre)
    loader = DataLoader(
        Forwarding(data.ConcatDataset(map(recorded, parts))), 6, num_workers=workers, device="cpu"
    )
    launches.clear()
    assert_same(list(loader), list(data.DataLoader(Forwarding(data.ConcatDataset(parts)), 6)), LEVEL)
    assert workers or launches == [6]


def collating_process(samples):
    return os.getpid()


@pytest.mark.parametrize("route", ["recorded", "split"])
def test_workers_start_unless_their_number_is_given(photos, eager_workers, route):
    cached = recorded(Program(photos, cropped)) if route == "recorded" else cache(Pairs(photos, JointCrop()))
    assert os.getpid() not in list(DataLoader(cached, 2, collate_fn=collating_process))
    assert set(DataLoader(cached, 2, collate_fn=collating_process, num_workers=0)) == {os.getpid()}


def test_no_workers_start_for_a_dataset_that_keeps_state(photos, eager_workers):
    class Counting(Program):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    cached = recorded(dataset := Counting(photos, centre))
    before = dataset.reads
    list(DataLoader(cached, 2))
    assert dataset.reads == before + 6


def test_what_no_worker_can_send_is_made_without_them(photos, eager_workers):
    loader = DataLoader(recorded(Program(photos, centre)), 2, collate_fn=lambda batch: (x for x in batch))
    assert_same([x for batch in loader for x in batch], list(map(centre, photos)), LEVEL)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_names_its_sample(tmp_path, workers):
    paths = write_photos(tmp_path)
    cached = recorded(Program(paths, ragged))
    paths[3].unlink()
    with pytest.raises(CacheError, match="sample 3") as caught:
        list(DataLoader(cached, 2, collate_fn=list, num_workers=workers))
    assert isinstance(caught.value.__cause__, FileNotFoundError)


class Forgiving(Forwarding):
    def __getitem__(self, index):
        try:
            return self.inner[index].shape[1], 0
        except FileNotFoundError as error:
            return -1, error.errno
        except UnidentifiedImageError:
            return -2, 0


@pytest.mark.parametrize("loader", [DataLoader, data.DataLoader])
def test_a_wrapper_catches_what_the_library_raises(tmp_path, loader):
    cached = recorded(dataset := Program(paths := write_photos(tmp_path), ragged))
    paths[3].unlink()
    paths[4].write_bytes(b"no image")
    assert_same(list(loader(Forgiving(cached), 2)), list(data.DataLoader(Forgiving(dataset), 2)))
    with pytest.raises(FileNotFoundError, match="sample 3"):
        list(loader(cached, num_workers=1, timeout=60))


def test_code_after_the_transform_keeps_the_cache(photos):
    class After(Program):
        transform = T.Compose([T.RandomCrop(64), T.ToTensor()])

        def __getitem__(self, index):
            image = Image.open(self.paths[index])
            return torch.stack([self.transform(image), self.transform(image)]).numpy().transpose(0, 2, 3, 1)

    assert_same_batches(recorded(dataset := After(photos, None)), dataset, 1e-6)
