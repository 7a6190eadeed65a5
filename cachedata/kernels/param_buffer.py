"""Many small arrays as one buffer, so that they reach a device in one upload."""

from collections.abc import Callable

import numpy as np
import torch

_ALIGN = 16
_DTYPES = {np.dtype(name): getattr(torch, name) for name in ("int64", "float32", "float64", "bool")}

#: Given the flat source and the flat output on one device, fills in the output. Its cargo must have arrived.
Kernel = Callable[[torch.Tensor, torch.Tensor], None]


class ParamBuffer:
    """`add` the arrays, `pack` them, and set `data` to the copy on the device. Then tickets can be used."""

    data: torch.Tensor

    def __init__(self) -> None:
        self.nbytes = 0
        self._items: dict[int, np.ndarray | torch.Tensor] = {}

    def add(self, item: np.ndarray | torch.Tensor) -> int:
        """Takes an array, or a CPU tensor. The ticket is its offset in bytes."""
        ticket = self.nbytes
        self._items[ticket] = item
        self.nbytes += item.nbytes // _ALIGN * _ALIGN + _ALIGN
        return ticket

    def pack(self, buffer: torch.Tensor) -> torch.Tensor:
        flat = buffer.numpy()
        for ticket, item in self._items.items():
            array = item if isinstance(item, np.ndarray) else as_bytes(item.contiguous()).numpy()
            np.ndarray(array.shape, array.dtype, flat, ticket)[...] = array
        return buffer

    def __getitem__(self, ticket: int) -> torch.Tensor:
        item = self._items[ticket]
        dtype = _DTYPES[item.dtype] if isinstance(item, np.ndarray) else item.dtype
        return self.data[ticket : ticket + item.nbytes].view(dtype).view(item.shape)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's memory. `flatten` would keep the odd stride that one element may have."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
