"""Rules for the steps that hold others. Each child runs on the whole batch, for the samples that drew it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from ..batch_rng import BatchRNG
from ..lowering import Lowering
from ..rule import Action, NoRule, sometimes


def children(step: Any) -> Sequence[Any]:
    return list(step if isinstance(step, torch.nn.Sequential) else step.transforms)


def _in_turn(step: Any, actions: list[Action]) -> Action:
    def run(batch: Lowering, rng: BatchRNG) -> None:
        for number, action in enumerate(actions):
            action(batch, rng.of(number))

    return run


def _one_each(actions: list[Action], numbers: np.ndarray, batch: Lowering, rng: BatchRNG) -> None:
    for number, action in enumerate(actions):
        with batch.only(numbers == number):
            action(batch, rng.of(number))


def _choice(step: Any, actions: list[Action]) -> Action:
    weights = np.array([1] * len(actions) if step.p is None else step.p, np.float64)
    if weights.shape != (len(actions),) or not ((weights >= 0).all() and 0 < weights.sum() < np.inf):
        raise NoRule("its p is not one weight for each step")
    ends = weights.cumsum() / weights.sum()
    return lambda batch, rng: _one_each(
        actions, ends[:-1].searchsorted(rng.uniform(1)[0], "right"), batch, rng
    )


def _order(step: Any, actions: list[Action]) -> Action:
    def run(batch: Lowering, rng: BatchRNG) -> None:
        for numbers in rng.order(len(actions)):
            _one_each(actions, numbers, batch, rng)

    return run


#: From a container and its children's actions to its own.
CONTAINERS: dict[type, Callable[[Any, list[Action]], Action]] = {
    **dict.fromkeys((v1.Compose, v2.Compose, torch.nn.Sequential), _in_turn),
    **dict.fromkeys(
        (v1.RandomApply, v2.RandomApply), lambda step, acts: sometimes(step.p, _in_turn(step, acts))
    ),
    **dict.fromkeys((v1.RandomChoice, v2.RandomChoice), _choice),
    **dict.fromkeys((v1.RandomOrder, v2.RandomOrder), _order),
}
