"""An image with its masks, boxes and key points; and several views of one image."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from cachedata import stochastic
from cachedata.batching.pipeline import Pipeline
from cachedata.transforms.registry import RULES
from tests.support.catalogue import CASES, Numbers, numbers_for, photo
from tests.support.common import (
    HAS_KEY_POINTS,
    Custom,
    as_kind,
    assert_same,
    cache,
    forking,
    key_points,
    loader,
)

pytestmark = pytest.mark.usefixtures("one_thread")

NEAREST = v2.InterpolationMode.NEAREST
SIZES = [(24, 31), (37, 20), (26, 26), (45, 52)] * 2
FILLS = {tv_tensors.Image: (9, 8, 7), tv_tensors.Mask: 255, "others": 0}
GEOMETRY = [
    case
    for case in CASES
    if RULES[getattr(v2, case.name)].targets and "Augment" not in case.name and "reflect" not in str(case)
]


def annotated(number, size, kind="typed"):
    """From none to three objects."""
    generator, count = torch.Generator().manual_seed(number), number % 4
    corners = torch.rand(count, 2, generator=generator) * 10
    boxes = torch.cat([corners, corners + 3 + torch.rand(count, 2, generator=generator) * 7], dim=1)
    image = as_kind(photo(*size, 3, number), kind.replace("typed", "chw"))
    return tv_tensors.Image(image) if kind == "typed" else image, {
        "labels": torch.arange(count),
        "classes": tv_tensors.Mask(torch.randint(0, 1000, size, generator=generator)),
        "objects": tv_tensors.Mask(torch.randint(0, 2, (count, *size), generator=generator).byte()),
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size),
        "whole": tv_tensors.BoundingBoxes([[2, 3, 9, 8]], format="XYWH", canvas_size=size),
        "points": key_points(torch.rand(2, 3, 2, generator=generator) * 19, size),
        "name": f"sample {number}",
    }


def jointly(self, index):
    return self.transform(*self.items[index])


def as_one(self, index):
    return self.transform(self.items[index])


def unpacked(self, index):
    image, target = self.transform(*self.items[index])
    return {"image": image, "target": target, "index": index}


@pytest.fixture
def numbered(monkeypatch):
    """A sample's key is its index, and none is replayed whole."""
    monkeypatch.setattr(
        "cachedata.batching.batch.sample_keys", lambda key, at, indices: indices.astype(np.uint64)
    )
    monkeypatch.setattr(Pipeline, "sample", lambda *_: pytest.fail("a sample ran whole"))


def both(getitem, items, step, numbers, run=None, **options):
    cached = cache(Custom(getitem, items, stochastic(step)))
    with numbers.ours():
        ours = run(cached) if run else cached.__getitems__(range(len(items)))
    with numbers.theirs(step) as call:
        sources = (Custom(getitem, items, lambda *given, n=n: call(n, *given)) for n in range(len(items)))
        return ours, [source[n] for n, source in enumerate(sources)], str(cached.explain())


def assert_same_targets(ours, theirs):
    assert list(ours) == list(theirs)
    for name in ours:
        assert_same(ours[name], theirs[name], 1e-3 if name in ("boxes", "points") else 0)


@pytest.mark.parametrize("case", GEOMETRY, ids=lambda case: case.name)
def test_targets_follow_their_image(numbered, case):
    step, items = case.make(v2), [annotated(*pair) for pair in enumerate(SIZES)]
    if getattr(step, "expand", False):  # Torchvision leaves the canvas of an empty set of boxes as it was.
        items = [item for item in items if len(item[1]["boxes"])]
    ours, theirs, explanation = both(jointly, items, step, numbers_for(step))
    assert "per sample" not in explanation
    for one, other in zip(ours, theirs, strict=True):
        assert_same(one[0], other[0], case.levels)
        assert_same_targets(one[1], other[1])


def segmentation(*more):
    return v2.Compose(
        [
            v2.RandomRotation(30, fill=dict(FILLS)),
            v2.RandomCrop(30, pad_if_needed=True, fill=dict(FILLS)),
            *more,
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.4, 0.4),
            v2.ToImage(),
            v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
            v2.Normalize([0.5], [0.2]),
        ]
    )


def pairs(kind="pil", dtype=torch.uint8, leading=()):
    masks = (torch.from_numpy(photo(*size, 1, 0)).view(*leading, *size) for size in SIZES)
    return [
        (annotated(n, size, kind)[0], tv_tensors.Mask(mask > 90 if dtype == torch.bool else mask.to(dtype)))
        for n, (size, mask) in enumerate(zip(SIZES, masks, strict=True))
    ]


@pytest.mark.parametrize("getitem", [jointly, as_one, unpacked])
@pytest.mark.parametrize("more", [(), (v2.ToPureTensor(),)])
@pytest.mark.parametrize(("kind", "leading"), [("pil", ()), ("typed", (1,))])
def test_a_segmentation_batch(numbered, kernels, getitem, more, kind, leading):
    step = v2.Compose([*segmentation().transforms, *more])
    ours, theirs, explanation = both(
        getitem,
        pairs(kind, leading=leading),
        step,
        Numbers(False),
        lambda cached: next(iter(loader(cached, 8))),
    )
    assert "per sample" not in explanation
    assert_same(ours, default_collate(theirs), 1e-5)


def test_dtype_leaves_the_mask_alone(numbered):
    ours, theirs, _ = both(
        jointly,
        pairs(leading=(1,)),
        v2.Compose([v2.RandomCrop(16), v2.ToImage(), v2.RandomErasing()]),
        Numbers(False),
        lambda cached: next(iter(loader(cached, 8, dtype=torch.float16, memory_format=torch.channels_last))),
    )
    images, masks = default_collate(theirs)
    assert_same(ours, [images.half(), masks])
    assert ours[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float32])
def test_masks_of_other_dtypes(numbered, monkeypatch, dtype):
    monkeypatch.setenv("CACHEDATA_KERNELS", "torch" if dtype == torch.int32 else "numba")
    step = v2.Compose([v2.Pad(2, fill=1), v2.RandomAffine(20, fill=1), v2.Resize(17, NEAREST)])
    assert_same(*both(jointly, pairs("typed", dtype), step, Numbers(False))[:2])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_python_step_among_joint_steps(numbered, workers):
    def swap_sides(image, mask):
        return v2.functional.vertical_flip(image), tv_tensors.wrap(mask.flip(-2), like=mask)

    ours, theirs, explanation = both(
        jointly,
        pairs(),
        segmentation(swap_sides),
        Numbers(False),
        lambda cached: next(iter(loader(cached, 8, **forking(workers)))),
    )
    assert explanation.count("per sample") == 1
    assert_same(ours, default_collate(theirs), 1e-5)


def test_a_detection_recipe(numbered):
    steps = [
        v2.RandomZoomOut(dict(FILLS)),
        v2.RandomCrop(18),
        v2.SanitizeBoundingBoxes(),
        v2.RandomHorizontalFlip(),
    ]
    items = [annotated(*pair) for pair in enumerate(SIZES)]
    items = [
        (image, {name: target[name] for name in ("boxes", "objects", "labels")}) for image, target in items
    ]
    ours, theirs, _ = both(jointly, items, v2.Compose(steps), Numbers(False))
    assert {len(target["labels"]) for _, target in ours} != {len(target["labels"]) for _, target in items}
    assert_same(ours, theirs, 1e-4)


@pytest.mark.skipif(not HAS_KEY_POINTS, reason="needs torchvision 0.23")
@pytest.mark.parametrize("name", ["boxes", "points", "format", "mode"])
def test_clean_ups_of_boxes_and_key_points(numbered, name):
    step = {
        "boxes": v2.ClampBoundingBoxes("hard"),
        "points": v2.ClampKeyPoints(),
        "format": v2.ConvertBoundingBoxFormat("CXCYWH"),
        "mode": v2.RandomApply([v2.SetClampingMode("hard")]),
    }[name]
    steps = v2.Compose([v2.SetClampingMode(None), v2.RandomCrop(9), step, v2.RandomHorizontalFlip()])
    items = [annotated(*pair) for pair in enumerate(SIZES)]
    ours, theirs, explanation = both(jointly, items, steps, Numbers(False))
    assert "per sample" not in explanation
    assert_same(ours, theirs, 1e-4)


def test_with_real_draws_a_mask_still_fits_its_image():
    items = [(tv_tensors.Image(mask[None]), mask) for _, mask in pairs()]
    steps = [
        v2.RandomResizedCrop(20, interpolation=NEAREST),
        v2.RandomChoice([v2.RandomPerspective(interpolation=NEAREST), v2.RandomAffine(40, (0.2, 0.2))]),
        v2.RandomVerticalFlip(),
        v2.ElasticTransform(9.0, 1.0, NEAREST),
    ]
    images, masks = next(iter(loader(cache(Custom(jointly, items, v2.Compose(steps))), 64, sampler=[0] * 64)))
    assert torch.equal(images[:, 0], masks)
    assert len(masks.unique(dim=0)) > 60


def test_members_of_different_sizes_are_left_to_torchvision():
    image, mask = pairs("typed")[0]
    items = [(image, tv_tensors.Mask(mask[::2, ::2]))] * 4
    step = v2.Compose([v2.RandomHorizontalFlip(1), v2.CenterCrop(8)])
    assert_same(cache(Custom(jointly, items, step)).__getitems__(range(4)), [step(*items[0])] * 4)


class Views:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, image):
        return [transform(image) for transform in self.transforms]


def view(size, *more):
    crop = v1.RandomResizedCrop(size, interpolation=v1.InterpolationMode.NEAREST)
    return v1.Compose([crop, v1.RandomApply([v1.ColorJitter(0.4, 0.4)], 0.8), *more, v1.ToTensor()])


def twice(self, index):
    image = self.items[index]
    return self.transform(image), self.transform(image), index


def once(self, index):
    return self.transform(self.items[index]), index


@pytest.mark.parametrize(
    ("getitem", "transform"),
    [
        (twice, view(12)),
        (twice, view(12, lambda image: image.rotate(90))),
        (once, Views(*[view(12)] * 2)),
        (once, Views(view(16), view(16, v1.RandomSolarize(128)), *[view(8)] * 3)),
    ],
)
def test_views_are_batched_one_by_one(numbered, getitem, transform):
    items = [image for image, _ in pairs()]
    cached, numbers = cache(Custom(getitem, items, transform)), Numbers(False)
    with numbers.ours():
        ours = next(iter(loader(cached, 8, num_workers=0)))
    with numbers.theirs(Custom(getitem, items, transform).__getitem__) as call:
        assert_same(ours, default_collate([call(n, n) for n in range(8)]))


def test_each_view_has_draws_of_its_own():
    one, other, _ = next(iter(loader(cache(Custom(twice, [pairs()[0][0]], view(12))), 32, sampler=[0] * 32)))
    assert len(torch.cat([one, other]).unique(dim=0)) == 64


@pytest.mark.parametrize("antialias", [True, False])
def test_views_of_a_shared_random_base(antialias):
    """Without antialiasing both steps run as written, one straight after the other."""

    def getitem(self, index):
        base = self.transform[0](self.items[index])
        return base, self.transform[1](base), self.transform[1](base), self.transform[2](base)

    steps = [v2.RandomResizedCrop(side, antialias=antialias) for side in (24, 16)] + [
        v2.RandomVerticalFlip(1)
    ]
    cached = cache(Custom(getitem, [as_kind(photo(40, 40, 3, 0), "float")], steps))
    base, one, other, flipped = next(iter(loader(cached, 16, sampler=[0] * 16, seed=0)))
    assert len(torch.cat([one, other]).unique(dim=0)) == 32
    assert torch.equal(base.flip(2), flipped)


def test_dtype_leaves_alone_a_mask_that_comes_first_through_a_python_step():
    items = [(mask, image) for image, mask in pairs("typed", leading=(1,))]
    cached = cache(Custom(jointly, items, v2.Compose([v2.RandomCrop(16), lambda *both: both])))
    assert [field.dtype for field in next(iter(loader(cached, 8, dtype=torch.half)))] == [
        torch.uint8,
        torch.half,
    ]


@pytest.mark.parametrize("step", [v2.RandomErasing(1, inplace=True), stochastic(lambda image: image.add_(1))])
def test_a_view_sees_what_the_one_before_wrote_into_their_image(step):
    def fresh_twice(self, index):
        image = self.items[index].clone()
        return self.transform(image), self.transform(image)

    dataset = Custom(fresh_twice, [torch.ones(3, 20, 20)] * 4, step)
    with patch.object(Pipeline, "sample", autospec=True, side_effect=Pipeline.sample) as whole:
        one, other = next(iter(loader(cache(dataset), 4, num_workers=0)))
    assert whole.call_count == 4
    assert torch.equal(one, other)


@pytest.mark.parametrize("mix", [v2.MixUp(num_classes=8), v2.CutMix(num_classes=8)])
@pytest.mark.parametrize("workers", [None, 0, 1])
def test_mixing_in_a_collate_fn_or_in_the_loop(mix, workers):
    items = [torch.full((3, 40, 40), 10 * n, dtype=torch.uint8) for n in range(8)]
    cached = cache(Custom(once, items, v2.Compose([v2.RandomCrop(32), v2.ToDtype(torch.float32)])))
    if workers is None:
        batches = [mix(*batch) for _ in range(3) for batch in loader(cached, 4, shuffle=True)]
    else:
        mixed = loader(
            cached, 4, True, num_workers=workers, collate_fn=lambda batch: mix(*default_collate(batch))
        )
        batches = [batch for _ in range(3) for batch in mixed]
    for images, labels in batches:
        torch.testing.assert_close(
            images.mean((1, 2, 3)), labels @ (10.0 * torch.arange(8)), rtol=0, atol=1e-3
        )
    assert len({labels.max().item() for _, labels in batches}) > 3
