"""The hash of `NOISE_ROUNDS` in torch ops. Indices and keys are int64."""

import math

import torch

from ..inplace_ops import NOISE_ROUNDS

Tensor = torch.Tensor


def _mixed(x: Tensor, number: int) -> Tensor:
    shift, factor = NOISE_ROUNDS[number]
    return (x ^ (x >> shift)) * factor & 0xFFFFFFFF


def _hashed(indices: Tensor, key: Tensor, other_key: Tensor) -> Tensor:
    return _mixed(_mixed((indices + key) & 0xFFFFFFFF, 0) ^ other_key, 1)


def uniform(indices: Tensor, key: Tensor, other_key: Tensor) -> Tensor:
    """Return float32 from -1 to 1."""
    return (_mixed(_hashed(indices, key, other_key), 2) >> 8).float() * 2**-23 - 1


def deviates(indices: Tensor, key: Tensor, other_key: Tensor) -> Tensor:
    bits = _hashed(indices >> 1, key, other_key)
    radius = (-2 * (((bits >> 8) | 1).float() * 2**-24).log()).sqrt()
    angle = ((_mixed(bits, 2) ^ 2**31) - 2**31).float() * (math.pi / 2**32)
    return radius * torch.where((indices & 1) == 0, angle.sin(), angle.cos() * (1 - ((bits >> 6) & 2)))
