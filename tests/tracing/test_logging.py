"""At debug level, the logger tells how a plan came about."""

import logging

import pytest
import torch
from torchvision import transforms as v1

from cachedata import CacheWarning, deterministic
from tests.support.common import Custom, Listed, cache
from tests.tracing.test_split import double, numbers


def noisy(x):
    return x + torch.rand(1)


def test_each_step_has_its_reason(caplog):
    caplog.set_level(logging.DEBUG, "cachedata")
    cache(Listed(numbers(), v1.Compose([double, deterministic(noisy), noisy, double])))
    assert "transform[0] double is cached: deterministic" in caplog.messages
    assert "transform[1] noisy is cached: marked deterministic; draws random numbers" in caplog.messages
    assert "transform[2] noisy is live: draws random numbers; not batched: " in caplog.text
    assert "transform[3] double is live: follows a live step" in caplog.text


def test_a_choice_of_sites_that_is_given_up_has_its_reason(caplog):
    caplog.set_level(logging.DEBUG, "cachedata")
    with pytest.warns(CacheWarning, match="runs uncached"):
        cache(Custom(lambda self, index: noisy(self.transform(self.items[index])), numbers(), double))
    assert "Gave up cutting at transform: its own code draws random numbers" in caplog.text


def test_nothing_is_logged_above_debug_level(caplog):
    caplog.set_level(logging.INFO, "cachedata")
    cache(Listed(numbers(), v1.Compose([double, noisy])))
    assert caplog.messages == []
