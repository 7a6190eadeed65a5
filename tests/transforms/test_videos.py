"""Videos, and other tensors of four dimensions, whose frames share their draws."""

import pytest
import torch
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from cachedata import stochastic
from cachedata.transforms.registry import bind
from cachedata.transforms.rule import NoRule
from cachedata.transforms.specs import spec_of
from tests.support import gpus
from tests.support.catalogue import CASES, Numbers, numbers_for, photo
from tests.support.common import Custom, Listed, as_kind, assert_same, cache, forking, loader
from tests.transforms import test_targets
from tests.transforms.test_targets import as_one, both, once

pytestmark = pytest.mark.usefixtures("one_thread", "one_probe")
numbered = test_targets.numbered

SHAPES = [(2, 24, 31), (1, 37, 20), (3, 26, 26), (2, 45, 52)]
KINDS = [(v1, "chw", torch.Tensor, 3), (v2, "float", tv_tensors.Video, 3), (v2, "chw", tv_tensors.Video, 1)]
TAIL = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])]


def videos(shapes=SHAPES, kind="chw", cls=tv_tensors.Video, channels=3):
    return [
        torch.stack([as_kind(photo(*size, channels, 9 * n + t), kind) for t in range(count)]).as_subclass(cls)
        for n, (count, *size) in enumerate(shapes)
    ]


@pytest.mark.parametrize("case", {case.name: case for case in CASES}.values(), ids=lambda case: case.name)
def test_every_step_does_to_a_video_what_torchvision_does(numbered, case):
    taken = []
    for module, kind, cls, channels in KINDS:
        step = case.make(module if module in case.modules else v2, 1 if kind == "float" else 255)
        items = videos(kind=kind, cls=cls, channels=channels)
        try:
            bind(step, spec_of(items[0]))
        except NoRule:
            continue
        taken.append(kind)
        for one, other in zip(*both(as_one, items, step, numbers_for(step))[:2], strict=True):
            assert (type(one), one.dtype, one.shape) == (type(other), other.dtype, other.shape)
            levels = 1e-5 if one.is_floating_point() else case.levels
            assert ((one.float() - other.float()).abs() > levels).any(dim=1).float().mean() <= case.strays
    assert taken or case.name in ("ToTensor", "PILToTensor", "ToPILImage")


def recipe(*more):
    crop = v2.RandomCrop(16, padding=3, fill={tv_tensors.Video: 7, "others": 0})
    return v2.Compose([crop, *more, v2.RandomHorizontalFlip(), v2.ColorJitter(contrast=0.5), *TAIL])


def in_a_dict(self, index):
    video = self.items[index]
    return self.transform({"video": video, "mask": tv_tensors.Mask(video[:, 0] // 9), "label": index})


@pytest.mark.parametrize("getitem", [once, in_a_dict])
@pytest.mark.parametrize(("more", "workers"), [((), 0), ((lambda clip: clip,), 0), ((lambda clip: clip,), 1)])
def test_a_batch_of_videos(numbered, getitem, more, workers):
    items = videos([(3, *size) for _, *size in SHAPES])
    ours, theirs, explanation = both(
        getitem, items, recipe(*more), Numbers(False), lambda c: next(iter(loader(c, 4, **forking(workers))))
    )
    assert explanation.count("per sample") == len(more)
    assert_same(ours, default_collate(theirs), 1e-5)


def test_volumes_are_cropped_and_flipped_slice_by_slice(numbered):
    step = v1.Compose([v1.RandomCrop(12), v1.RandomVerticalFlip()])
    for depths in ((7, 7), (7, 5)):  # The second runs as written.
        items = [videos(SHAPES[:1], "float", torch.Tensor, depth)[0] for depth in depths]
        cached = cache(Custom(as_one, items, step))
        with Numbers(False).ours(), Numbers(False).theirs(step) as call:
            expected = [call(n if depths[1] == 7 else 1, item) for n, item in enumerate(items)]
            assert_same(cached.__getitems__([0, 1]), expected)


def test_frames_get_other_noise_but_are_erased_alike():
    clips = [torch.zeros(4, 3, 30, 30)] * 2
    noisy, erased = (
        next(iter(loader(cache(Listed(clips, step)), 2, seed=0)))[0]
        for step in (v2.GaussianNoise(0, 1, clip=False), v2.RandomErasing(1, value="random"))
    )
    assert (noisy.view(8, -1).corrcoef() - torch.eye(8)).abs().max() < 0.08
    assert erased.any() and (erased == erased[:, :1]).all()


@pytest.mark.parametrize("device", ["cpu", "late", pytest.param("real", marks=pytest.mark.cuda)])
def test_videos_take_the_loaders_dtype_on_any_device(monkeypatch, device):
    cached = cache(Custom(in_a_dict, videos(SHAPES[:1] * 4), recipe()))
    expected = next(iter(loader(cached, 4, seed=0)))
    gpu = {"cpu": lambda: None, "late": lambda: gpus.Late(monkeypatch), "real": gpus.Real}[device]()
    batch = next(iter(loader(cached, 4, seed=0, dtype=torch.half, device=gpu.device if gpu else "cpu")))
    if gpu:
        batch = gpu.read(batch)
        gpu.synchronize()
    assert_same(batch, expected | {"video": expected["video"].half()}, 1e-2)


def test_what_treats_frames_in_another_way_runs_as_written():
    from timm.data.random_erasing import RandomErasing

    for step in (v2.AugMix(), v2.RandomApply([RandomErasing(device="cpu")])):
        cached = cache(Listed(videos(kind="float", cls=torch.Tensor), stochastic(step)))
        assert "no batched rule for videos" in str(cached.explain())
