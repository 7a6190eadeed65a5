"""What a batch costs a GPU in launches and copies, counted on fake CUDA tensors and by the profiler."""

import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.support import gpus
from tests.support.common import Custom, Listed, as_kind, cache, loader, pictures, pixels
from tests.support.gpu_cases import same_every_time, with_tail

pytestmark = pytest.mark.usefixtures("one_probe")

CROP = v1.RandomResizedCrop(32), v1.RandomHorizontalFlip()


def photos():
    return [as_kind(pixels(60 + n % 31, 90 - n % 23, 3), "pil") for n in range(256)]


def heavy():
    return Listed(photos(), v1.Compose([with_tail(*CROP, v1.TrivialAugmentWide()), v1.RandomErasing(0.1)]))


def timm_recipe():
    from timm.data import create_transform

    settings = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25}
    return Listed(photos(), create_transform(32, is_training=True, **settings))


def simclr():
    jitter, blur = v1.ColorJitter(0.8, 0.8, 0.8, 0.2), v1.GaussianBlur(23)
    view = with_tail(*CROP, v1.RandomApply([jitter], 0.8), v1.RandomGrayscale(0.2), v1.RandomApply([blur]))
    return Custom(lambda self, i: ([self.transform(self.items[i]) for _ in range(2)], i), photos(), view)


def segmentation():
    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}
    steps = [v2.RandomResizedCrop(32), v2.RandomRotation(20), v2.ToImage(), v2.ToDtype(dtypes, scale=True)]
    items = [(image, tv_tensors.Mask(pixels(*image.size[::-1], 1)[..., 0])) for image in photos()]
    return Custom(lambda self, i: self.transform(*self.items[i]), items, v2.Compose(steps))


#: With the launches and copies of a streamed batch that is made alone.
RECIPES = {
    "small": (lambda: Listed(pictures(256, (32, 32)), with_tail(v1.RandomCrop(32, padding=4), CROP[1])), 4),
    "train": (lambda: Listed(photos(), with_tail(*CROP)), 4),
    "heavy": (heavy, 7),
    "timm": (timm_recipe, 8),
    "simclr": (simclr, 10),
    "segmentation": (segmentation, 9),
}


@pytest.fixture
def fake(monkeypatch):
    return gpus.Fake(monkeypatch)


def operations(fake, cached, batch_size, resident=False):
    batches = loader(
        cached, batch_size, sampler=range(batch_size), device=fake.device, resident=resident, seed=0
    )
    list(batches)
    fake.operations.clear()
    list(batches)
    return len(fake.operations)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_takes_a_few_launches_at_any_batch_size(fake, monkeypatch, name):
    monkeypatch.delenv("CACHEDATA_KERNELS")
    make, launches = RECIPES[name]
    cached = cache(make())
    assert [operations(fake, cached, size) for size in (64, 256)] == [launches] * 2
    assert operations(fake, cached, 2) <= launches


def test_launches_do_not_grow_with_the_operations_that_are_drawn(fake, monkeypatch):
    monkeypatch.delenv("CACHEDATA_KERNELS")
    choices = [v1.RandomRotation(9), v1.GaussianBlur(3), v1.RandomInvert(1), v1.RandomAdjustSharpness(2)]
    one, many = [v1.RandomInvert(1)], [v1.RandomChoice(choices * 3), v1.RandAugment(num_ops=5)]
    counts = [
        operations(fake, cache(Listed(photos(), with_tail(*CROP, *steps))), 64) for steps in (one, many)
    ]
    assert counts == [6, 6]


@pytest.mark.parametrize(("name", "most"), [("small", 13), ("train", 32), ("heavy", 102), ("timm", 420)])
def test_torch_ops_for_a_batch(fake, name, most):
    cached = cache(RECIPES[name][0]())
    assert max(operations(fake, cached, size, resident=True) for size in (64, 256)) <= most


@pytest.mark.cuda
@pytest.mark.parametrize("name", RECIPES)
def test_a_gpu_sees_as_many_launches_and_nothing_synchronizes(name):
    make, launches = RECIPES[name]
    batches = loader(cache(make()), **same_every_time(256, 64), device="cuda", resident=False, seed=0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        list(batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        list(batches)
        torch.cuda.synchronize()
    events = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert len(events) == 4 * launches, events
