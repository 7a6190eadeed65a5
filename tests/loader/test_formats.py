"""`dtype=` and `memory_format=` on the CPU, against the same batches converted by torch."""

import collections
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision.transforms import v2

from cachedata import CacheError, CacheWarning, stochastic
from cachedata.kernels.runner import Runner
from cachedata.loader.formats import Format
from tests.support import gpus
from tests.support.common import (
    Custom,
    Listed,
    as_kind,
    as_written,
    assert_same,
    augmentation,
    cache,
    loader,
    moves,
    pictures,
    pixels,
    tail,
)

pytestmark = pytest.mark.usefixtures("one_probe")

LAST = torch.channels_last
Sample = collections.namedtuple("Sample", "mask picture")


def batches_if_valid(items, steps, batch_size, **arguments):
    try:
        cached = cache(Listed(items, stochastic(v2.Compose(steps))))
        return cached, list(loader(cached, batch_size, seed=0, **arguments))
    except CacheError:  # Torchvision refuses this pipeline.
        reject()


@settings(max_examples=40)
@given(
    st.data(),
    st.sampled_from(["pil", "chw", "float"]),
    st.sampled_from([1, 3]),
    st.sampled_from([None, torch.float16, torch.bfloat16, torch.float32]),
    st.sampled_from([None, LAST, LAST]),
)
def test_the_last_kernel_gives_what_torch_would(kernels, data, kind, channels, dtype, memory_format):
    steps = [*data.draw(st.lists(moves(v2), max_size=2)), v2.ToImage()]
    if data.draw(st.booleans()):
        steps.append(v2.RandomResizedCrop(11))
    if data.draw(st.booleans()):
        steps += tail(v2, kind, channels)
    items = pictures(6, (14, 20), kind, channels)
    cached, plain = batches_if_valid(items, steps, 2)
    with patch.object(Format, "of_tensor", side_effect=AssertionError("a pass of its own")):
        changed = list(loader(cached, 2, seed=0, dtype=dtype, memory_format=memory_format))
    assert_same(changed, [[images.to(dtype), labels] for images, labels in plain])
    assert changed[0][0].is_contiguous(memory_format=memory_format or torch.contiguous_format)


def changed_fields(dataset, **arguments):
    batch = next(iter(loader(dataset, **{"batch_size": 2, **arguments}, dtype=torch.float16)))
    return torch.utils._pytree.tree_map(lambda leaf: getattr(leaf, "dtype", None) == torch.float16, batch)


def floats(*shape):
    return torch.ones(shape)


def floats_for(label):
    return floats(3, 10, 10)


@pytest.mark.parametrize(
    ("sample", "changed"),
    [
        (lambda x: x(), True),
        (lambda x: (x(), 0.5, floats(5, 4), floats(3, 10, 10)), [True, False, False, False]),
        (lambda x: (7, floats(5, 4), x(), "name"), [False, False, True, (False, False)]),
        (lambda x: (x(), x(), floats(3, 10, 10)), [True, True, False]),
        (lambda x: ([x(), x(), floats(1, 10, 10)], 1), [[True, True, False], False]),
        (lambda x: {"depth_target": floats(3, 10, 10), "x": x()}, {"depth_target": False, "x": True}),
        (lambda x: (floats(5, 4), floats(1, 10, 10), x()), [False, False, True]),
        (lambda x: {"depth": floats(3, 10, 10), "unlabeled": x()}, {"depth": False, "unlabeled": True}),
        (lambda x: [{"x": x(), "normals": floats(3, 10, 10)}], [{"x": True, "normals": False}]),
        (lambda x: {"a": [x()], "b": [x()]}, {"a": [True], "b": [True]}),
        (lambda x: Sample(x(), x()), Sample(False, True)),
    ],
)
def test_only_the_images_change(sample, changed):
    dataset = Custom(
        lambda self, i: sample(lambda: self.transform(self.items[i])), pictures(), augmentation()
    )
    assert changed_fields(cache(dataset)) == changed


@pytest.mark.parametrize("wrap", [cache, lambda dataset: dataset])
@pytest.mark.parametrize(
    ("arguments", "changed"),
    [
        ({}, [True, False]),
        ({"num_workers": 1}, [True, False]),
        ({"batch_size": None}, [True, False]),
        ({"collate_fn": lambda samples: default_collate(samples)}, [True, False]),
        ({"collate_fn": lambda samples: tuple(zip(*samples, strict=True))}, ((True, True), (False, False))),
    ],
)
def test_images_that_no_kernel_makes(wrap, arguments, changed):
    steps = v1.Compose([augmentation(), as_written(v1.RandomErasing())])
    dataset = Listed(pictures(), steps, floats_for)
    assert changed_fields(wrap(dataset), **arguments) == changed


def test_a_grey_mask_that_shares_the_images_transform_is_left_alone():
    dataset = Custom(
        lambda self, i: (*map(self.transform, self.items[i : i + 2]),), pictures(channels=1), v1.ToTensor()
    )
    assert changed_fields(cache(dataset)) == [True, False]


@pytest.mark.parametrize(
    ("sample", "changed"),
    [
        ((floats(5, 4), floats(3, 8, 8)), [False, True]),
        ({"depth": floats(1, 8, 8), "pixel_values": floats(3, 8, 8)}, {"depth": False, "pixel_values": True}),
    ],
)
def test_without_a_transform_names_and_shapes_decide(sample, changed):
    assert changed_fields([sample] * 2) == changed


def noise(channels, scale=1):
    return torch.rand(channels, 12, 12, generator=torch.Generator().manual_seed(channels)) * scale


MASK = (noise(1) > 0.5).float()
NORMALS = torch.nn.functional.normalize(noise(3) - 0.5, dim=0)


@pytest.mark.parametrize("wrap", [cache, lambda dataset: dataset])
@pytest.mark.parametrize(
    ("sample", "changed"),
    [
        ((noise(3), noise(1, 9e4)), [True, False]),
        ((noise(3, 255), MASK), [True, False]),
        ((noise(1), noise(1, 80)), [True, False]),
        ((noise(1, 2000), MASK), [True, False]),
        ((noise(1), torch.cat([MASK, 1 - MASK, 0 * MASK])), [True, False]),
        ((noise(3), NORMALS), [True, False]),
        ({"depth_image": noise(1), "rgb": noise(3)}, {"depth_image": False, "rgb": True}),
        ({"flowImg": noise(2), "x": noise(1)}, {"flowImg": False, "x": True}),
        ({"depth": noise(1, 80), "label": 3}, {"depth": True, "label": False}),
    ],
)
def test_the_photo_is_told_from_what_lies_beside_it(wrap, sample, changed):
    assert changed_fields(wrap([sample] * 2)) == changed


@pytest.mark.parametrize(
    "sample",
    [
        (noise(1), noise(3)),
        (noise(2, 9), noise(3)),
        (noise(1, 80), noise(1)),
        (noise(1), noise(1).flip(1)),
        (noise(3), noise(3).flip(1)),
        (MASK, noise(1)),
        (NORMALS, noise(3)),
        ([noise(1), noise(1, 80)], 0),
        {"range_image": noise(1, 80), "camera": noise(3)},
    ],
)
def test_a_choice_that_may_be_wrong_is_refused(sample):
    with pytest.raises(CacheError, match=r"(?s)cannot tell.*batch\[.*batch\[.*Return a dict"):
        changed_fields(cache([sample] * 2))


@pytest.mark.parametrize("photo", [noise(3), noise(1)])
def test_a_depth_map_is_no_image_for_going_through_a_transform(photo):
    def read(self, n):
        return self.transform(self.items[n]), photo

    with pytest.raises(CacheError, match="cannot tell"):
        changed_fields(cache(Custom(read, [noise(1, 80)] * 2, v2.RandomHorizontalFlip())))


def test_later_batches_go_by_the_first():
    samples = [(noise(1), noise(1, 80)), (0 * noise(1), noise(1))]
    assert [images.dtype for images, _ in loader(samples, dtype=torch.float16)] == [torch.float16] * 2


def test_channels_last_after_a_python_step():
    cached = cache(Listed(pictures(), v1.Compose([augmentation(), as_written(v1.RandomErasing())])))
    changed = list(loader(cached, 5, seed=0, memory_format=LAST))
    assert_same(changed, list(loader(cached, 5, seed=0)))
    assert all(images.is_contiguous(memory_format=LAST) for images, _ in changed)


def test_a_batch_with_no_images_is_left_alone():
    with pytest.warns(CacheWarning, match="no images"):
        assert changed_fields(cache([{"audio": floats(100), "boxes": floats(2, 3, 4)}] * 2)) == {
            "audio": False,
            "boxes": False,
        }


@pytest.mark.parametrize(
    "arguments",
    [{"dtype": torch.int64}, {"dtype": "float16"}, {"memory_format": "nhwc"}, {"resident": "yes"}],
)
def test_bad_arguments(arguments):
    with pytest.raises(CacheError, match=f"{next(iter(arguments))} is .* leave it out"):
        loader([1], **arguments)


@settings(max_examples=40)
@given(st.lists(moves(v2), min_size=1, max_size=3), st.sampled_from(["pil", "chw", "float"]))
def test_boxes_hold_all_that_a_window_reads(steps, kind):
    items = [as_kind(pixels(30 + 9 * n, 60 - 7 * n, 3, n), kind) for n in range(4)]
    cached, expected = batches_if_valid(items, steps, 4, collate_fn=list)
    with patch.object(Runner, "launch", gpus.launch_emulated):
        assert_same(list(loader(cached, 4, seed=0, collate_fn=list)), expected)
