"""A cache's copy in a GPU's memory, so that an epoch uploads no pixels."""

import warnings
import weakref

import numpy as np
import torch

from ..errors import CacheWarning
from ..kernels.boxes import EncodedImages
from ..kernels.cuda.kernel_set import on_stream
from ..kernels.primitives import Images
from ..records.layout import Store
from ..runtime.sizes import format_bytes
from . import streams

#: Of the GPU's free memory. It is small because the model's activations are not there yet when we look.
_SHARE = 0.05


class _Copy:
    def __init__(self, buffer: np.ndarray, data: torch.Tensor) -> None:
        self.buffer = buffer  # It keeps its id from being reused.
        self.data: torch.Tensor | None = data


#: Loaders of one cache share a copy, which lasts as long as one of them does.
_copies: "weakref.WeakValueDictionary[tuple[int, torch.device], _Copy]" = weakref.WeakValueDictionary()


class DeviceCache:
    """One loader's use of one store on one GPU. `resident` is the loader's argument."""

    def __init__(self, store: Store | None, device: torch.device, resident: bool | None) -> None:
        self._buffer = None if store is None or resident is False else store.buffer
        self._device, self._resident = device, resident
        self._copy: _Copy | None = None
        if resident and store is not None and self._buffer is None:
            _warn("A partial or compressed cache cannot be kept on the GPU")

    @property
    def data(self) -> torch.Tensor | None:
        return self._copy.data if self._copy else None

    def view(self, dtype: torch.dtype) -> torch.Tensor:
        assert self.data is not None
        return self.data.view(dtype)

    def holds(self, source: Images) -> bool:
        """Return whether `source` lies in the store and that is on the GPU. The first call uploads it."""
        if isinstance(source, EncodedImages) and self._buffer is not None:
            self._buffer = None
            if self._resident:
                _warn("A cache with encoded images cannot be kept on the GPU")
        if self._buffer is None or source.data.data_ptr() != self._buffer.ctypes.data:
            return False
        self._copy = self._copy or self._upload(self._buffer)
        if self.data is None:
            self._buffer = None
        return self.data is not None

    def evict(self) -> None:
        if self._copy is not None and self._copy.data is not None:
            self._copy.data = None
            _warn(f"{self._device} ran out of memory while it held the cache")

    def _upload(self, buffer: np.ndarray) -> _Copy | None:
        key = id(buffer), self._device
        if (copy := _copies.get(key)) and copy.data is not None:
            return copy
        if not self._resident and buffer.nbytes > _SHARE * torch.cuda.mem_get_info(self._device)[0]:
            return None
        pixels = torch.from_numpy(buffer)
        try:
            # Not through pinned memory: that would stay allocated, and nothing ever writes to a store.
            with on_stream(streams.side_stream(self._device)), torch.inference_mode(False):
                copy = _copies[key] = _Copy(buffer, streams.upload(pixels, self._device))
        except torch.OutOfMemoryError:
            _warn(f"The cache ({format_bytes(buffer.nbytes)}) does not fit on {self._device}")
            return None
        return copy


def _warn(cause: str) -> None:
    message = (
        f"{cause}, so its pixels are uploaded batch by batch. Pass resident=False to do that from the start."
    )
    warnings.warn(message, CacheWarning, stacklevel=3)
