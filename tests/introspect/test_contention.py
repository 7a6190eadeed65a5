"""Another thread draws from a global generator while a dataset is wrapped."""

import random
import time

import numpy as np
import pytest
import torch
from torchvision import transforms as v1

from cachedata import CacheWarning
from tests.introspect.test_callers import meanwhile
from tests.support.common import Custom, Listed, cache, seed_all

DRAWS = {
    "random": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
    "torch": lambda: torch.rand(1).item(),
}
each_generator = pytest.mark.parametrize("draw", DRAWS.values(), ids=list(DRAWS))


def slow(x):
    time.sleep(0.001)
    return x


@each_generator
def test_its_draws_are_neither_blamed_on_a_step_nor_repeated(draw):
    def rare(x):
        return x + (draw() < 1e-9)

    def take():
        drawn.append((draw(), draw()))

    dataset, drawn = Listed(range(8), v1.Compose([slow, rare])), []
    seed_all(0)
    with meanwhile(take):
        explanation = cache(dataset).explain()
    assert (explanation.cached, explanation.live) == (["slow"], ["rare"])
    assert len(set(drawn)) == len(drawn) > 0


@each_generator
def test_the_datasets_own_draw_for_one_sample_is_still_seen(draw):
    dataset = Custom(lambda self, i: slow(i) + (i == 13 and draw() < 1e-9), range(20))
    with meanwhile(lambda: draw()), pytest.warns(CacheWarning, match="own code draws.*sample 13"):
        cache(dataset)
