"""A window's conversions and normalizations as a table or a formula, equal to torchvision's bit for bit."""

from functools import lru_cache

import numpy as np
import torch

from .primitives import Convert, Fill, Finish, Normalize, finished

# v1 divides by 255. A byte times the first 16 bits of 1/255 is exact, so adding the rest
# rounds just as the division does.
_HIGH = 0x8080 / 2**23
_SCALES = {"v1": (_HIGH, 1 / 255 - _HIGH), "v2": (1 / 255, 0), "none": (1, 0)}


@lru_cache(maxsize=64)
def table(finish: Finish, channels: int) -> torch.Tensor:
    """Return what becomes of each level of a uint8 source, as [channels, 256]."""
    levels = torch.arange(256, dtype=torch.uint8, device="cpu").expand(1, channels, 1, 256)
    return finished(levels, finish).reshape(channels, 256).contiguous()


@lru_cache(maxsize=64)
def formula(finish: Finish, dtype: torch.dtype, channels: int) -> torch.Tensor | None:
    """Return the terms of `(x * high + x * low - mean) / std` as [channels, 4], if the finish is just so."""
    terms = torch.tensor([1, 0, 0, 1], dtype=torch.float32, device="cpu").repeat(channels, 1)
    rest = list(finish)
    if dtype == torch.uint8 and rest and isinstance(first := rest[0], Convert):
        terms[:, :2], dtype = terms.new_tensor(_SCALES[first.scaling]), first.dtype
        del rest[0]
    if rest and isinstance(rest[0], Normalize):
        terms[:, 2:] = terms.new_tensor(rest.pop(0)).T
    return None if rest or dtype != torch.float32 else terms


def quick_formula(finish: Finish, dtype: torch.dtype, channels: int) -> np.ndarray | None:
    """Return `formula` and then `1 / std` in two parts, as float32 [channels, 6].

    For bytes, `fma(y, first, y * second)` replaces the slow `y / std`. That nearly always rounds alike,
    and there is no formula where it does not, for any level.
    """
    if (terms := formula(finish, dtype, channels)) is None:
        return None
    high, low, mean, std = terms.T[:, :, None]
    first = 1 / std
    second = (1 / std.double() - first).float()
    if dtype == torch.uint8:
        x = torch.arange(256, dtype=torch.float32, device="cpu")
        y = x * high + x * low - mean
        if not torch.equal((y.double() * first + y * second).float(), y / std):
            return None
    return torch.cat((terms, first, second), dim=1).numpy()


@lru_cache(maxsize=64)
def colour(fill: Fill) -> torch.Tensor:
    """Return the output's value in a constant border, for each channel."""
    values = torch.tensor(fill.values, dtype=fill.dtype, device="cpu")
    return finished(values.view(1, -1, 1, 1), fill.finish).flatten()
