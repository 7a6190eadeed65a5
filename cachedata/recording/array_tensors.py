"""Records the calls that turn an array of bytes into a tensor of another dtype.

`torch.from_numpy` shares the array's memory, so its result stays a real tensor. Only its class is another,
until the sample has been read. The first call that would copy the bytes makes a stand-in of such a copy.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_leaves

from ..introspect.hooks import Hook
from .context import FEWEST_PIXELS, Recording
from .lower import Piece, Planes
from .results import Pixels
from .tensor_calls import COPYING, deferring
from .tensors import RECORDED, Unfit, deferred, require

Tensor = torch.Tensor
_VIEWS = {Tensor.permute, Tensor.transpose, Tensor.unsqueeze, Tensor.squeeze, Tensor.__getitem__}
_VIEWS |= {torch.permute, torch.transpose, torch.unsqueeze, torch.squeeze}
#: `Parameter` compares the class of `detach`'s result with its input's.
_NAMING_THE_CLASS = {Tensor.__repr__, Tensor.__format__, Tensor.detach}


class ArrayTensor(Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs = deferring() if args and type(args[0]) is cls else None, kwargs or {}
        is_alone = all(each is cls or each is Tensor for each in types)
        if not is_alone or function in _NAMING_THE_CLASS:
            held = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is cls]
            for tensor in held:
                _unmark(tensor)
            return function(*args, **kwargs) if held else NotImplemented
        with DisableTorchFunctionSubclass():
            if recording and function in COPYING:
                with suppress(Unfit, TypeError):
                    copy = _stand_in(recording, args[0])
                    if (result := RECORDED[function](function, copy, *args[1:], **kwargs)) is not copy:
                        return result
            result = function(*args, **kwargs)
            return _marked(recording, result) if recording and function in _VIEWS else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        _unmark(self)
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        _unmark(self)
        return self.__deepcopy__(memo)


def _marked(recording: Recording, tensor: Any) -> Any:
    if type(tensor) is Tensor and tensor.dtype == torch.uint8 and tensor.numel() >= FEWEST_PIXELS:
        tensor.__class__ = ArrayTensor
        recording.arrays.append(weakref.ref(tensor))
    return tensor


def _unmark(tensor: Any) -> None:
    tensor.__class__ = Tensor


def settle_arrays(recording: Recording) -> None:
    for reference in recording.arrays:
        if type(tensor := reference()) is ArrayTensor:
            _unmark(tensor)
    recording.arrays.clear()


def _stand_in(recording: Recording, tensor: Tensor) -> Any:
    """Copy a plane, or an image whose channels come first but lie last."""
    array = tensor.numpy()
    require(array.dtype == np.uint8 and array.ndim in (2, 3) and min(array.shape[-2:]) > 4)
    image = array[:, :, None] if array.ndim == 2 else array.transpose(1, 2, 0)
    height, width, channels = image.shape
    require(channels <= 4 and image[0].flags.c_contiguous and image.strides[0] >= width * channels)
    piece = Piece(Pixels.of(image.tobytes()), (height, width, channels), (), channels)
    return deferred(recording, Planes((piece,), array.shape, torch.uint8, channels > 1))


def _from_numpy(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    tensor = original(*args, **kwargs)
    return _marked(recording, tensor) if (recording := deferring()) else tensor


def _converted(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Serve `torch.tensor` and `torch.as_tensor`."""
    recording, array = deferring(), args[0] if len(args) == 1 else None
    if not recording or type(array) is not np.ndarray or array.dtype != np.uint8 or kwargs.keys() - {"dtype"}:
        return original(*args, **kwargs)
    tensor = _marked(recording, original(array))
    return tensor if (dtype := kwargs.get("dtype")) is None else tensor.to(dtype)


HOOKS = [
    Hook("torch:from_numpy", _from_numpy),
    Hook("torch:as_tensor", _converted),
    Hook("torch:tensor", _converted),
]
