"""Many small arrays as one buffer, so that they reach a device in one upload."""

from collections.abc import Callable

import numpy as np
import torch

_ALIGN = 16
_DTYPES = {np.dtype(name): getattr(torch, name) for name in ("int64", "float32", "float64", "bool", "uint8")}

#: Fills in the flat output from the flat source, on one device. Its parameters must be there.
Kernel = Callable[[torch.Tensor, torch.Tensor], None]


class ParamBuffer:
    """Kernels' parameters. `add` arrays, `pack` them, set `data` to the device's copy, and then index it."""

    data: torch.Tensor

    def __init__(self) -> None:
        self.nbytes = 0
        self._items: dict[int, np.ndarray | torch.Tensor] = {}

    def add(self, item: np.ndarray | torch.Tensor) -> int:
        """Add an array or a CPU tensor. Return its offset in bytes, by which it is looked up."""
        offset = self.nbytes
        self._items[offset] = item
        self.nbytes += item.nbytes // _ALIGN * _ALIGN + _ALIGN
        return offset

    def pack(self, buffer: torch.Tensor) -> torch.Tensor:
        flat = buffer.numpy()
        for offset, item in self._items.items():
            array = item if isinstance(item, np.ndarray) else as_bytes(item.contiguous()).numpy()
            np.ndarray(array.shape, array.dtype, flat, offset)[...] = array
        return buffer

    def __getitem__(self, offset: int) -> torch.Tensor:
        item = self._items[offset]
        dtype = _DTYPES[item.dtype] if isinstance(item, np.ndarray) else item.dtype
        return self.data[offset : offset + item.nbytes].view(dtype).view(item.shape)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a contiguous tensor's memory. `flatten` would keep the odd stride that one element may have."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
