"""Which work is found to recur, and so is stored."""

import random

import numpy as np
import pytest
from PIL import Image

from tests.support.recorded import Program, recorded


def stored(dataset):
    return [row for row in str(recorded(dataset).explain()).splitlines() if "under every seed" in row]


def test_a_resize_of_a_file_that_is_picked_at_random_recurs(photos):
    assert stored(Program(photos[:4], lambda _: Image.open(random.choice(photos)).resize((30, 20)).size))


@pytest.mark.parametrize("size", [lambda: (random.randint(9, 40), 20), lambda: (200, 200)])
def test_a_random_or_a_far_larger_size_does_not(photos, size):
    assert not stored(Program(photos, lambda path: Image.open(path).resize(size()).size))


@pytest.mark.parametrize("choices", [1, 1000])
def test_a_private_generators_draws_are_random(photos, choices):
    generator = np.random.default_rng(0)

    def rotated(path):
        return Image.open(path).rotate(1 + generator.integers(choices) / 100).size

    assert bool(stored(Program(photos, rotated))) == (choices == 1)
