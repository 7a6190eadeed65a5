"""`short_side=`, against torchvision's Resize."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from cachedata import CachedDataset, CacheError, CacheWarning
from cachedata.builder.probing import spread
from cachedata.cli import main
from cachedata.runtime.platform import limits
from tests.golden.fixtures.make import Ramps
from tests.support.common import (
    Custom,
    Listed,
    as_kind,
    assert_same,
    assert_same_samples,
    cache,
    key_points,
    loader,
    pictures,
    pixels,
    tail,
)
from tests.support.disk import every_store, folder_of, lasting, needs, read_manifest

pytestmark = pytest.mark.filterwarnings("error::cachedata.CacheWarning")

SIZES = [(40, 60), (61, 33), (20, 50), (12, 9), (48, 48)]


def mixed(kind="pil"):
    return [as_kind(pixels(*size, 3, n), kind) for n, size in enumerate(SIZES)]


def shrunk(image, side=20, module=v1):
    return module.Resize(side)(image) if min(v2.functional.get_size(image)) > side else image


def train():
    return v1.Compose([v1.RandomResizedCrop(12), *tail(v1, "pil", 3)])


def beside(extra, count=4):
    """An image that goes through the transform, and something that does not."""
    return Custom(lambda self, n: (self.transform(self.items[n]), extra), pictures(count, (40, 60)), train())


def boxes(count):
    return tv_tensors.BoundingBoxes([[2, 2, 10, 10]] * count, format="XYXY", canvas_size=(40, 60))


@every_store
def test_it_equals_a_dataset_of_resized_images(tmp_path, kind):
    cached = lasting(Listed(mixed(), train()), tmp_path, kind, short_side=20)
    truth = Listed([shrunk(image) for image in mixed()], train())
    assert_same_samples(cached, truth)
    assert_same(list(loader(cached, 3, seed=0)), list(loader(cache(truth), 3, seed=0)))
    assert cached.explain().short_side == cached.explain().as_dict()["short_side"] == 20
    assert re.search("short_side=20.*changes what a crop sees", str(cached.explain()))


@pytest.mark.parametrize("kind", ["hwc", "chw", "float", "array"])
def test_tensors_and_arrays_are_scaled(kind):
    cached = cache(Listed(mixed(kind)), short_side=20)
    for (image, _), original in zip(cached, mixed("hwc" if kind == "array" else kind), strict=True):
        expected = shrunk(original, module=v2)
        assert_same(image, expected.permute(1, 2, 0).numpy() if kind == "array" else expected)


def test_samples_beyond_a_budget_are_scaled_alike():
    dataset = Listed(mixed() * 3, train())
    whole, part = cache(dataset, short_side=20), cache(dataset, short_side=20, max_bytes=5000, num_workers=2)
    assert part.explain().computed
    assert_same(list(loader(part, 4, seed=0)), list(loader(whole, 4, seed=0)))


@dataclass
class Target:
    boxes: object
    labels: object
    points: object
    masks: object


@pytest.mark.parametrize("through", [True, False])
def test_typed_targets_scale_as_under_resize(through):
    def sample(n):
        target = {
            "boxes": tv_tensors.BoundingBoxes(
                [[3.0, 6, 30 + n, 21]] * 2, format="XYXY", canvas_size=(40, 60)
            ),
            "labels": torch.tensor([7, 9]),
            "points": key_points([[[12.0, 30]]], (40, 60)),
            "masks": tv_tensors.Mask(pixels(40, 60, 2, n).transpose(2, 0, 1) // 128),
        }
        return as_kind(pixels(40, 60, 3, n), "pil"), target

    def read(self, n):
        image, target = self.items[n]
        return self.transform(image, target) if through else (self.transform(image), Target(**target))

    flip, samples = v2.RandomHorizontalFlip(), [sample(n) for n in range(4)]
    truth = Custom(read, [v2.Resize(20)(*pair) for pair in samples], flip)
    assert_same_samples(cache(Custom(read, samples, flip), short_side=20), truth)


def _palette(labels):
    image = Image.fromarray(labels).convert("P")
    image.putpalette([0, 0, 0, 9, 9, 9] * 128)
    return image


@pytest.mark.parametrize(
    "make",
    [
        Image.fromarray,
        _palette,
        lambda labels: Image.fromarray(labels).convert("RGB"),
        lambda labels: labels,
        lambda labels: labels[None][:0],
        lambda labels: np.stack([labels] * 3, 2),
        lambda labels: torch.from_numpy(labels).long(),
        lambda labels: torch.from_numpy(labels)[None].float(),
    ],
)
def test_plain_masks_keep_their_values_and_their_place(make):
    labels = pixels(40, 60, 1)[:, :, 0] // 128 * 200
    expected = np.array(Image.fromarray(labels).resize((30, 20), Image.Resampling.NEAREST))
    assert_same(cache(beside(make(labels)), short_side=20)[1][1], make(expected))


@pytest.mark.parametrize(
    ("image", "make"),
    [
        (pixels(40, 60, 1)[:, :, 0], Image.fromarray),
        (pixels(40, 60, 1)[:, :, 0], lambda labels: labels[:, :, None]),
        (torch.from_numpy(pixels(40, 60, 13)).permute(2, 0, 1), lambda labels: labels),
        (torch.from_numpy(pixels(40, 60, 3)).permute(2, 0, 1)[:, None].repeat(1, 5, 1, 1), torch.from_numpy),
        (pictures(1, (40, 60))[0], Image.fromarray),
    ],
)
def test_a_mask_is_not_taken_for_the_image(image, make):
    labels = pixels(40, 60, 1, 1)[:, :, 0] // 128 * 200
    expected = make(np.array(Image.fromarray(labels).resize((30, 20), Image.Resampling.NEAREST)))
    for first, second in ((0, 1), (1, 0), ("x", "mask"), ("input", "gt_img")):
        sample = {first: image, second: make(labels)}
        stored = cache([sample if isinstance(first, str) else (sample[0], sample[1])], short_side=20)[0]
        assert_same(stored[second], expected)
        assert {20, 30} <= set(np.shape(stored[first]))


def test_a_clip_is_scaled_frame_by_frame():
    frames = pictures(5, (40, 60), "chw")
    expected = torch.stack([v2.Resize(20)(frame) for frame in frames])
    assert_same(cache([torch.stack(frames)], short_side=20)[0], expected)


@pytest.mark.parametrize("value", [torch.rand(30, 30, 30), torch.ones(40, 40).long(), torch.rand(500)])
def test_what_is_no_image_is_left_alone_with_a_warning(value):
    with pytest.warns(CacheWarning, match="no sample has an image"):
        assert_same(cache([(value, 1)], short_side=20)[0], (value, 1))


def test_a_second_photograph_is_scaled_as_the_first():
    image = pictures(1, (40, 60))[0]
    assert_same(cache(beside(image), short_side=20)[0][1], shrunk(image))

    def pair(self, n):
        return self.transform(self.items[n]), self.transform(self.items[n - 1])

    truth = Custom(pair, [shrunk(image) for image in mixed()], train())
    assert_same_samples(cache(Custom(pair, mixed(), train()), short_side=20), truth)


@pytest.mark.parametrize(
    "extra",
    [
        [{"bbox": [3.0, 4.0, 20.0, 10.0], "category_id": 3}],
        {"annotation": {"object": [{"name": "cat", "bndbox": {"xmin": "12", "ymin": "7"}}]}},
        {"boxes": torch.tensor([[3, 4, 20, 10]])},
        {"labels": np.array([[1, 3, 4, 20, 10]])},
        {"x": 17, "y": 5},
        {"centerX": 17, "centerY": 5},
        [{"row": 17, "col": 5}],
        torch.tensor([17, 5]),
        (3, 4, 20, 10),
        {"left": 3, "top": 4},
        {"bbox": "3 4 20 10"},
        "(17, 5)",
        {"u": np.int64(17), "v": np.int64(5)},
        {"label": (torch.tensor([17]), torch.tensor([5]))},
        {"a": [17], "b": [5]},
        np.array([17 + 5j]),
        (boxes(1), np.array([17, 5])),
        (boxes(3), [3, 4, 20, 10]),
        {"objects": boxes(2), "gaze": torch.tensor([17, 5])},
        np.ones((10, 15), np.uint8),
        torch.ones(2, 10, 15, dtype=torch.bool),
        np.full((2, 40, 60), 2.5, np.float32),
        {"density": np.zeros((40, 60))},
        Image.new("RGB", (120, 80)),
        tv_tensors.Mask(torch.zeros(10, 15)),
        tv_tensors.BoundingBoxes([[1, 1, 2, 2]], format="XYXY", canvas_size=(9, 9)),
    ],
)
def test_what_might_not_line_up_is_refused(extra):
    with pytest.raises(CacheError, match=r"short_side=20 cannot be used.*sample\[1\]"):
        cache(beside(extra), short_side=20, on_error="skip")


@pytest.mark.parametrize("counts", [[3] * 30, [2] * 11 + [1] + [2] * 18])
def test_a_label_for_each_typed_box_is_kept(counts):
    image = pictures(1, (40, 60))[0]
    cached = cache([(image, boxes(count), torch.arange(5, 5 + count)) for count in counts], short_side=20)
    assert_same(cached[0][2], torch.arange(5, 5 + counts[0]))


@pytest.mark.parametrize("count", [2, 4])
def test_numbers_that_are_always_as_many_as_a_point_or_a_box_has_are_refused(count):
    with pytest.raises(CacheError, match=r"sample\[1\]\[1\] may be a label for each box, or a position"):
        cache(beside((boxes(count), torch.arange(5, 5 + count))), short_side=20)


def test_a_label_and_the_index_are_no_point():
    dataset = [(image, 7, index) for index, image in enumerate(mixed())]
    assert [sample[1:] for sample in cache(dataset, short_side=20)] == [sample[1:] for sample in dataset]


def test_points_are_not_taken_for_a_grey_image():
    with pytest.raises(CacheError, match=r"sample\[1\] may hold positions"):
        cache([(pixels(40, 60, 1)[:, :, 0], np.full((2, 17, 3), 9.5))] * 3, short_side=20)


def test_a_table_with_named_columns_is_refused():
    with pytest.raises(CacheError, match="may hold positions"):
        cache(beside(np.full(2, 9, [("xmin", "f4"), ("ymin", "f4")])), short_side=20)


@pytest.mark.parametrize(
    "rest", [(17, 9), (3, 4, 20, 10), tuple(np.array([3, 4, 20, 10])), (7.5, 2.5), ([("cat", 3, 4, 20, 10)],)]
)
def test_loose_corners_are_refused(rest):
    with pytest.raises(CacheError, match="loose numbers"):
        cache([(image, *rest) for image in mixed()], short_side=20)


@pytest.mark.parametrize(
    "extra",
    [
        ("a cat", 812, 2.5, None),
        torch.tensor([0, 1, 1, 0]),
        {"y": 7, "orig_width": 60},
        {"label": 7, "camera_id": 5, "age": 33, "taken": "2020-01-01", "other": 12},
        {"keypoints": np.full((12, 17, 3), 0.5), "embedding": np.ones((12, 16))},
        {"boxes": np.array([[0.1, 0.2, 0.5, 0.5]]), "image_id": 42, "input_ids": [101, 7592, 102]},
    ],
)
def test_what_holds_at_any_scale_is_kept(extra):
    assert_same(cache(beside(extra), short_side=20)[2][1], extra)


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"on_error": "skip"}, {"max_bytes": 0}])
def test_boxes_that_no_probe_has_are_refused_too(options):
    rare = max(set(range(100)).difference(*(spread(100, count) for count in (2, 4, 64))))
    image = Image.new("L", (9, 9))
    dataset = [(image, [[1, 1, 5, 5]] * (n == rare)) for n in range(100)]
    with pytest.raises(CacheError, match="short_side=4 cannot be used"):
        cache(dataset, short_side=4, **options)[rare]


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        ([v1.RandomCrop(8)], "RandomCrop"),
        ([v2.RandomHorizontalFlip(), v2.CenterCrop(8)], "CenterCrop"),
        ([v1.RandomApply([v1.GaussianBlur(3)]), v1.RandomResizedCrop(8)], "GaussianBlur"),
        ([v1.RandomVerticalFlip(), v1.Resize(30)], "Resize"),
        ([v1.RandomResizedCrop(12), v1.RandomCrop(8), v1.GaussianBlur(3)], None),
    ],
)
def test_a_step_that_is_measured_in_pixels_gets_a_warning(steps, name):
    dataset = Listed(mixed(), v1.Compose(steps))
    if name is None:
        assert cache(dataset, short_side=20).explain().short_side == 20
        return
    with pytest.warns(CacheWarning, match=f"^{name} is measured in pixels") as caught:
        cache(dataset, short_side=20)
    assert [warning.filename for warning in caught] == [cache.__code__.co_filename]


@needs("albumentations")
def test_albumentations_masks_scale_and_its_crops_get_the_warning():
    import albumentations

    def read(self, n):
        image = self.items[n]
        return self.transform(image=image, mask=image[:, :, 0] // 128 * 200)

    steps = albumentations.Compose([albumentations.RandomCrop(20, 20)])
    with pytest.warns(CacheWarning, match="RandomCrop is measured in pixels"):
        cached = cache(Custom(read, pictures(3, (40, 40), "array"), steps), short_side=20)
    assert np.isin(cached[0]["mask"], [0, 200]).all()
    assert np.abs(cached[0]["image"] - np.array(shrunk(pictures(1, (40, 40))[0]), int)).max() <= 1


def test_it_never_changes_a_size_that_a_cached_step_has_set():
    dataset = Listed(mixed(), v1.Compose([v1.Resize(32), v1.CenterCrop(28), v1.ToTensor()]))
    with pytest.warns(CacheWarning, match="no effect: the cached step CenterCrop"):
        cached = cache(dataset, short_side=20)
    assert_same_samples(cached, dataset)
    assert cached.explain().short_side is None
    cached.transform = v1.Compose([*dataset.transform.transforms[:2], train()])
    assert cached.explain().nbytes < 5 * 3 * 21 * 21


def test_it_is_part_of_the_fingerprint_and_open_says_so(tmp_path, capsys):
    def wrap(side):
        return lasting(Listed(mixed(), train()), tmp_path, short_side=side)

    folders = [folder_of(wrap(side)) for side in (20, None, 16)]
    assert "short_side" in capsys.readouterr().err
    assert [folder_of(wrap(side)) for side in (20, None, 16)] == folders
    assert [read_manifest(folder)["format"] for folder in folders] == [2, 1, 2]
    opened = CachedDataset.open(folders[0])
    assert "short_side=20" in capsys.readouterr().err
    assert "short_side=20" in str(opened.explain())
    assert_same_samples(opened, Listed([shrunk(image) for image in mixed()]))


def test_a_released_cache_opens():
    opened = CachedDataset.open(Path(__file__).parents[1] / "golden" / "fixtures" / "2-short-side")
    assert opened.explain().short_side == 4
    assert_same(list(opened), [(shrunk(Ramps()[n][0], 4), n) for n in range(10) if n != 8], 1)


def test_the_commands_take_it(tmp_path, folder, capsys):
    def run(*words):
        assert main([*words, str(folder), "--short-side", "20", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    built = run("build", "--path", str(tmp_path), "--backend", "zarr", "--num-workers", "0")
    assert run("explain")["nbytes"] < built["nbytes"] < 60_000
    assert lasting(ImageFolder(folder, train()), tmp_path, short_side=20)._found
    assert main(["ls", str(tmp_path)]) == 0
    assert "short_side=20" in capsys.readouterr().out


def test_it_is_suggested_where_it_would_help_and_can_be_used(monkeypatch, capsys):
    monkeypatch.setattr(limits, "free_memory", lambda: 2_000_000)
    dataset = Listed([Image.new("RGB", (420 + 90 * n, 280 + 60 * n)) for n in range(5)], train())
    assert cache(dataset).explain().computed
    assert "short_side=256, which changes the samples" in capsys.readouterr().err
    assert cache([(image, [5, 5, 9, 9]) for image in dataset.items]).explain().computed
    assert "short_side" not in capsys.readouterr().err


def test_uses_that_make_no_sense():
    for wrong in (0, -1, 2.5, "256", True, (8, 8)):
        with pytest.raises(CacheError, match="whole number of pixels"):
            cache(range(3), short_side=wrong)
    with pytest.raises(CacheError, match="cannot be used with only="):
        cache(Listed(mixed()), only="load", short_side=20)
