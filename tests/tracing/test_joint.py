"""Calls with several arguments, and callables that hold transforms."""

import functools
import random

import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from cachedata import stochastic
from tests.support.common import Custom, Listed, assert_same_samples, augmentation, cache, loader, pictures

GLOBAL_STEPS = augmentation()


def calls(cached):
    """How many calls a sample defers."""
    return len(cached._pipeline.store.schemas[0].children) - 1


def detection(self, index):
    boxes = tv_tensors.BoundingBoxes([[1, 2, 9, 8 + index % 3]], format="XYXY", canvas_size=(12, 14))
    mask = tv_tensors.Mask(torch.arange(12 * 14).reshape(12, 14).byte())
    image, target = self.transform(self.items[index], {"boxes": boxes, "mask": mask, "id": index})
    return image, target


@pytest.mark.parametrize("backend", ["memory", "lmdb"])
def test_a_joint_compose_is_cut_between_its_steps(backend, tmp_path):
    steps = [v2.Compose([v2.ToImage(), v2.Resize(16)]), v2.RandomCrop(12), v2.RandomHorizontalFlip()]
    dataset = Custom(detection, pictures(), v2.Compose(steps))
    cached = cache(dataset, backend=backend, path=None if backend == "memory" else tmp_path)
    assert cached.explain().cached == ["ToImage", "Resize"]
    assert cached.explain().live == ["RandomCrop", "RandomHorizontalFlip"]
    assert_same_samples(cached, dataset)


class Pairwise:
    """As in torchvision's reference scripts."""

    def __init__(self, *steps):
        self.steps = steps

    def __call__(self, image, target):
        for step in self.steps:
            image, target = step(image, target)
        return image, target


def test_a_users_own_joint_compose_with_boxes_edited_in_place():
    def enlarge(image, target):
        target["boxes"] *= 2
        return image.resize((28, 24)), target

    def flip(image, target):
        if random.random() < 0.5:
            target["boxes"][:, [0, 2]] = 28 - target["boxes"][:, [2, 0]]
            image = v1.functional.hflip(image)
        return image, target

    def finish(image, target):
        return v1.functional.to_tensor(image), target

    dataset = Custom(detection, pictures(), Pairwise(enlarge, flip, finish))
    cached = cache(dataset)
    assert (cached.explain().cached, cached.explain().live) == (["enlarge"], ["flip", "finish"])
    assert_same_samples(cached, dataset)


class Views:
    def __init__(self, base, count=2):
        self.base, self.count = base, count

    def __call__(self, image):
        return [self.base(image) for _ in range(self.count)]

    def first_two(self, image):
        return self.base(image), self.base(image)


class Crops(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.large = v2.RandomResizedCrop(8)
        self.small = torch.nn.ModuleList([v2.RandomCrop(4), v2.RandomCrop(5)])

    def forward(self, image):
        return {"large": self.large(image), "small": [crop(image) for crop in self.small]}


def twice(image, steps):
    return steps(image), steps(image)


def enclosing(steps):
    return lambda image: [steps(image), steps(image)]


@pytest.mark.parametrize(
    ("transform", "cached_steps", "count"),
    [
        (Views(augmentation(), 3), [], 3),
        (Views(v1.Compose([v1.Resize(11), augmentation()])), ["Resize"], 2),
        (Views(Views(augmentation())), [], 4),
        (Views(augmentation()).first_two, [], 2),
        (Crops(), [], 3),
        (v1.Compose([v1.Resize(11), Views(augmentation())]), ["Resize"], 2),
        (v1.Compose([Views(augmentation()), torch.stack]), [], 3),
        (v1.Compose([v1.Resize(11), v1.Lambda(enclosing(augmentation()))]), ["Resize"], 2),
        (lambda image: [GLOBAL_STEPS(image.convert("RGB")), GLOBAL_STEPS(image)], [], 2),
        (functools.partial(twice, steps=augmentation()), [], 2),
    ],
)
def test_each_call_inside_a_callable_is_deferred_on_its_own(transform, cached_steps, count):
    dataset = Listed(pictures(), transform)
    cached = cache(dataset)
    assert (cached.explain().cached, calls(cached)) == (cached_steps, count)
    assert_same_samples(cached, dataset)


def test_views_differ_from_each_other_and_between_epochs():
    batches = loader(cache(Listed(pictures(), Views(augmentation()))), 12)
    views = [view for _ in range(2) for view in next(iter(batches))[0]]
    assert len({view.numpy().tobytes() for view in views}) == 4


class Stacked(Views):
    def __call__(self, image):
        return torch.stack(super().__call__(image))


class Sometimes(Views):
    def __call__(self, image):
        return self.base(image) if random.random() < 0.5 else image


class Once(Views):
    def __call__(self, image):
        return self.base(image.rotate(90 * random.random()) if image.width == 15 else image)


class Remembering(Views):
    def __call__(self, image):
        self.latest = self.base(image)
        return self.latest


@pytest.mark.parametrize(
    ("transform", "live"),
    [
        (Stacked(augmentation()), ["Stacked"]),
        (Sometimes(augmentation()), ["Sometimes"]),
        (Once(augmentation()), ["Once"]),
        (Remembering(augmentation()), ["Remembering"]),
        (stochastic(Views(augmentation())), ["Views"]),
        (v1.Compose([v1.ColorJitter(0.5), Views(augmentation())]), ["ColorJitter", "Views"]),
        (Views(Stacked(augmentation())), ["Stacked"]),
    ],
)
def test_a_callable_that_cannot_be_traced_into_stays_one_step(transform, live, tmp_path):
    items = pictures(30)
    items[17] = items[17].resize((15, 12))
    dataset = Listed(items, transform)
    cached = cache(dataset, path=tmp_path)
    assert cached.explain().live == live
    assert_same_samples(cached, dataset)
    dataset.reads.clear()
    assert cache(dataset, path=tmp_path)._found


def test_a_cache_on_disk_depends_on_a_callables_own_state_and_not_on_its_live_steps(tmp_path):
    def found(transform):
        dataset = Listed(pictures(), transform)
        cached = cache(dataset, path=tmp_path)
        assert_same_samples(cached, dataset)
        return cached._found

    assert not found(Views(v1.Compose([v1.Resize(11), v1.RandomCrop(8)])))
    assert found(Views(v1.Compose([v1.Resize(11), v1.RandomCrop(9)])))
    assert not found(Views(v1.Compose([v1.Resize(11), v1.RandomCrop(9)]), 3))
    assert not found(Views(v1.Compose([v1.Resize(10), v1.RandomCrop(9)])))
