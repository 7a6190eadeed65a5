"""An adapter is one file, and its rules do not exempt a step from the detectors."""

import importlib
import os
import textwrap
from unittest.mock import patch

import pytest
import torch
from timm.data import create_transform
from torchvision import transforms as v1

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
