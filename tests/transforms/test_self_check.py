"""On a newer torchvision, a rule is used only where it still does what its step does."""

import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from cachedata.transforms import self_check
from cachedata.transforms.registry import bind
from cachedata.transforms.rule import NoRule
from cachedata.transforms.specs import InputSpec
from tests.support.catalogue import CASES
from tests.support.common import Listed, assert_same, cache, loader, next_draws, pictures, seed_all

PIL, FLOATS = InputSpec("pil", torch.uint8, 3), InputSpec("tensor", torch.float32, 3)
pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(autouse=True)
def newer(monkeypatch):
    monkeypatch.setattr(self_check, "IS_NEWER", True)
    monkeypatch.setattr(self_check, "_verdicts", {})


def has_rule(step, spec):
    try:
        bind(step, spec)
    except NoRule:
        return False
    return True


@pytest.mark.parametrize("case", {case.name: case for case in CASES}.values(), ids=lambda case: case.name)
def test_every_rule_passes_on_this_release(case, monkeypatch):
    module, checked = case.modules[len(case.name) % len(case.modules)], 0
    for spec, white in (PIL, 255), (FLOATS, 1):
        monkeypatch.setattr(self_check, "IS_NEWER", False)
        if not checked and has_rule(step := case.make(module, white), spec):
            monkeypatch.setattr(self_check, "IS_NEWER", True)
            checked += 1
            bind(step, spec)
    assert checked


@pytest.mark.parametrize(
    ("step", "spec"),
    [
        (v1.ToTensor(), PIL),
        (v2.ToImage(), InputSpec("array", torch.uint8, 3)),
        (v1.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.4)), FLOATS),
        (v2.ToDtype(torch.float32, scale=True), InputSpec("image", torch.uint8, 3)),
        (v2.RandomResizedCrop(12), InputSpec("mask", torch.uint8, 1)),
        (v1.RandomApply([v1.RandomInvert(), v1.RandomHorizontalFlip()]), PIL),
    ],
)
def test_so_do_conversions_masks_and_containers_without_a_draw(step, spec):
    seed_all(0)
    expected = next_draws()
    seed_all(0)
    bind(step, spec)
    assert_same(next_draws(), expected)


F = v1.functional
CHANGES = {
    "chance": (v1.RandomHorizontalFlip(), lambda self, x: F.hflip(x) if torch.rand(1) < 0.2 else x),
    "axis": (v1.RandomHorizontalFlip(), lambda self, x: F.vflip(x) if torch.rand(1) < 0.5 else x),
    "rounding": (v1.CenterCrop(20), lambda self, x: F.crop(x, 10, 15, 20, 20)),
    "antialias": (v1.Resize(11), lambda self, x: F.resize(x, 11, antialias=False)),
    "range": (v1.ColorJitter(0.2), lambda self, x: F.adjust_brightness(x, 0.6 + 0.8 * torch.rand(1).item())),
    "dtype": (v1.RandomInvert(1), lambda self, x: F.invert(x).double()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_rule_yields_to_a_step_that_has_changed(name, monkeypatch):
    step, forward = CHANGES[name]
    monkeypatch.setattr(type(step), "forward", forward)
    with pytest.raises(NoRule, match="not shown to match torchvision"):
        bind(step, FLOATS)


def test_batches_follow_the_changed_step(monkeypatch):
    monkeypatch.setattr(
        v1.RandomVerticalFlip, "forward", lambda self, x: F.hflip(x) if torch.rand(1) < 1 else x
    )
    dataset = Listed(pictures(), v1.Compose([v1.RandomVerticalFlip(1), v1.PILToTensor()]))
    assert_same(list(loader(cached := cache(dataset), 4)), list(torch.utils.data.DataLoader(dataset, 4)))
    assert "not shown to match" in str(cached.explain())
