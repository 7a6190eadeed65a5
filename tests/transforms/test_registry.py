"""An adapter is one file, and its rules do not exempt a step from the detectors."""

import importlib
import os
import textwrap
from unittest.mock import patch

import pytest
import torch
from timm.data import create_transform
from timm.data.transforms import RandomResizedCropAndInterpolation
from torchvision import transforms as v1
from torchvision.transforms import v2

from cachedata.transforms import adapters, registry
from cachedata.transforms.rule import RULES, nothing, register
from tests.support.common import Custom, Listed, assert_same, cache, loader, pictures

LIBRARY = """
    import os

    class Mirror:
        def __init__(self, asks_for_entropy=False):
            self.asks_for_entropy = asks_for_entropy

        def __call__(self, image):
            if self.asks_for_entropy:
                os.urandom(8)
            return image.transpose(0)
"""
ADAPTER = """
    from ..rule import register
    from . import Adapter

    @register("mirrors.Mirror")
    def mirror(step, spec):
        return lambda batch, rng: batch.flip(1, batch.among())

    ADAPTER = Adapter()
"""


@pytest.fixture
def mirrors(tmp_path, monkeypatch):
    """A library, and its adapter in a folder that counts as part of `adapters`."""
    for folder, text in (("library", LIBRARY), ("adapters", ADAPTER)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mirrors.py").write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path / "library")
    monkeypatch.setattr(adapters, "__path__", [*adapters.__path__, os.fspath(tmp_path / "adapters")])
    monkeypatch.setattr(adapters, "_LIBRARIES", adapters._LIBRARIES | {"mirrors"})
    return importlib.import_module("mirrors")


def test_one_file_batches_a_librarys_step_and_the_detectors_still_watch_it(mirrors):
    dataset = Listed(pictures(), v1.Compose([mirrors.Mirror(asks_for_entropy=True), v1.PILToTensor()]))
    cached = cache(dataset)
    line = next(line for line in str(cached.explain()).splitlines() if "Mirror" in line)
    assert "batched" in line and "a generator of its own" in line
    assert_same(next(iter(loader(cached, 12)))[0], torch.stack([dataset[n][0] for n in range(12)]))


def test_a_rule_that_is_registered_by_class_brings_no_trust():
    class Own:
        pass

    with patch.dict(RULES):
        register(Own)(lambda step, spec: nothing)
        assert registry.rule_for(Own())
        assert not registry.is_trusted(Own())


def test_two_views_of_timms_recipe_are_batched():
    recipe = create_transform(8, is_training=True, re_prob=1)
    cached = cache(Custom(lambda self, i: [self.transform(self.items[i]) for _ in "ab"], pictures(), recipe))
    assert "per sample" not in str(cached.explain())
    first, second = next(iter(loader(cached, 12)))
    assert not any(map(torch.equal, first, second))


class Described:
    note = "a mixin that adds a name of its own"

    def describe(self):
        return self.note


def preset(base, *arguments, **body):
    """An object of a subclass that takes no arguments."""
    body["__init__"] = lambda self: base.__init__(self, *arguments)
    return type("Preset", (Described, base), body)()


@pytest.mark.parametrize(
    ("base", "arguments"),
    [
        (v1.RandomVerticalFlip, ()),
        (v2.RandomResizedCrop, (8,)),
        (v1.TrivialAugmentWide, ()),
        (v1.RandomApply, ([v1.RandomRotation(30)],)),
        (RandomResizedCropAndInterpolation, (8,)),
    ],
)
def test_a_subclass_that_overrides_nothing_is_batched_like_its_base(base, arguments):
    step, batches = preset(base, *arguments), []
    for each in (step, base(*arguments)):
        cached = cache(Listed(pictures(), v1.Compose([each, v1.PILToTensor()])))
        assert "per sample" not in str(cached.explain())
        batches.append(next(iter(loader(cached, 12, seed=0))))
    assert_same(*batches)
    assert not registry.is_trusted(step)


@pytest.mark.parametrize(
    "body",
    [
        {"forward": lambda self, image: image},
        {"__call__": lambda self, image: image},
        {"make_params": lambda self, inputs: {}},
        {"_transformed_types": ()},
        {"size": property(lambda self: (3, 3), lambda self, value: None)},
        {"__getattribute__": lambda self, name: object.__getattribute__(self, name)},
    ],
    ids=lambda body: next(iter(body)),
)
def test_a_subclass_that_may_compute_something_else_has_no_rule(body):
    assert registry.rule_for(preset(v2.RandomCrop, 8))
    assert registry.rule_for(preset(v2.RandomCrop, 8, **body)) is None
