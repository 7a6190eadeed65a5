"""Records the calls that pick, rearrange and join the planes of tensors, and those that write into a part."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ..kernels.primitives import Border
from . import steps
from .lower import Constant, Piece, Planes
from .steps import Step
from .tensors import RECORDED, DeferredTensor, State, deferred, require, state_of, value_of

Tensor = torch.Tensor


def records(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a recorder, which is given the function and the arguments. A name is a method of Tensor."""

    def register(record: Callable[..., Any]) -> Callable[..., Any]:
        RECORDED.update({getattr(Tensor, f) if isinstance(f, str) else f: record for f in functions})
        return record

    return register


def given(tensor: Any, *others: Any, **keywords: Any) -> Planes:
    """Return a stand-in's value, for a call that has no `others` or `keywords`."""
    value = value_of(tensor)
    require(value and not others and not keywords)
    assert value is not None
    return value


def like(tensor: Any, value: Planes) -> Any:
    return deferred(state_of(tensor).recording, value)


def then(value: Planes, step: Step, **changes: Any) -> Planes:
    """Return the value with one more step for each of its images."""
    require(all(type(piece) is Piece for piece in value.pieces))
    return value._replace(pieces=tuple(piece.then(step) for piece in value.pieces), **changes)  # type: ignore[union-attr]


def assign(tensor: Any, value: Planes) -> Any:
    """Give a stand-in another value, as a call in place does. Views of it follow."""
    state = state_of(tensor)
    require(state.independent())
    state.value, state.base = value, None
    return tensor


def _view(tensor: Any, select: Callable[[Planes], Planes | None], view: Callable[[Tensor], Tensor]) -> Any:
    value, base = select(whole := given(tensor)), state_of(tensor)
    require(value)
    assert value is not None
    state = State(base.recording, value)
    state.base, state.selected_from, state.select, state.view = base, whole, select, view
    base.views += 1
    return DeferredTensor.of(state, value.shape, value.dtype)


def _whole(number: Any) -> int:
    require(isinstance(number, int | np.integer) and not isinstance(number, bool))
    return int(number)


def _axis(dim: Any, ndim: int) -> int:
    require(-ndim <= _whole(dim) < ndim)
    return dim % ndim


def _span(index: Any, length: int) -> tuple[int, int]:
    require(type(index) is slice and index.step in (None, 1))
    first, end, _ = slice(*(None if n is None else _whole(n) for n in (index.start, index.stop))).indices(
        length
    )
    require(first < end)
    return first, end


def _parse(shape: tuple[int, ...], index: Any) -> tuple[int, tuple[int, ...], tuple[int, int]]:
    """Return the first plane that an index takes, the shape of its result, and its corner in each plane."""
    items = list(index) if type(index) is tuple else [index]
    require(all(item is None or item is ... or isinstance(item, slice | int | np.integer) for item in items))
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    require(spare >= 0 and sum(item is ... for item in items) < 2)
    at = next((n for n, item in enumerate(items) if item is ...), len(items))
    *leading, rows, columns = items[:at] + [slice(None)] * spare + items[at + 1 :]
    (top, bottom), (left, right) = _span(rows, shape[-2]), _span(columns, shape[-1])
    plane, lengths, sizes = 0, iter(shape), list[int]()
    for item in leading:
        if item is None:
            sizes.append(1)
            continue
        length = next(lengths)
        first, end = _span(item, length) if type(item) is slice else (n := _axis(item, length), n + 1)
        require(math.prod(sizes) == 1 or end - first == length)  # The planes follow each other.
        plane = plane * length + first
        sizes += [end - first] if type(item) is slice else []
    return plane, (*sizes, bottom - top, right - left), (top, left)


def _select(first: int, shape: tuple[int, ...], corner: tuple[int, int], value: Planes) -> Planes:
    end, pieces, at = first + math.prod(shape[:-2]), [], 0
    for piece in value.pieces:
        low, high, at = max(first - at, 0), min(end - at, piece.channels), at + piece.channels
        if low >= high:
            continue
        if isinstance(piece, Constant):
            piece = piece._replace(corner=(piece.corner[0] + corner[0], piece.corner[1] + corner[1]))
        else:
            piece = (
                piece.then(Step((steps.crop,), (*corner, *shape[-2:])))
                if shape[-2:] != value.shape[-2:]
                else piece
            )
            if high - low < piece.channels:
                piece = piece.then(Step((steps.pick, tuple(range(low, high)))))._replace(channels=high - low)
        pieces.append(piece)
    return Planes(tuple(pieces), shape, value.dtype, value.interleaved and shape[-3:-2] == value.shape[-3:-2])


@records("__getitem__")
def _index(function: Any, tensor: Any, index: Any) -> Any:
    value = given(tensor)
    channels = index[0] if type(index) is tuple and index and all(map(_is_everything, index[1:])) else index
    if type(channels) is list and len(value.shape) == 3 and len(value.pieces) == 1 and 0 < len(channels) < 5:
        require(type(index) is list or len(index) <= 3)
        picks = tuple(_axis(channel, value.shape[0]) for channel in channels)
        (piece,) = then(value, Step((steps.pick, picks))).pieces
        return like(
            tensor,
            Planes((piece._replace(channels=len(picks)),), (len(picks), *value.shape[1:]), value.dtype),
        )
    return _view(tensor, partial(_select, *_parse(value.shape, index)), lambda real: real[index])


def _is_everything(index: Any) -> bool:
    return index is ... or (type(index) is slice and index == slice(None))


@records("unbind", torch.unbind)
def _unbind(function: Any, tensor: Any, dim: Any = 0) -> Any:
    shape = given(tensor).shape
    require(len(shape) > 2 and _axis(dim, len(shape)) == 0)
    return tuple(_index(None, tensor, number) for number in range(shape[0]))


def _reshaped(tensor: Any, shape: Sequence[int], view: Callable[[Tensor], Tensor]) -> Any:
    value, shape = given(tensor), tuple(shape)
    require(shape[-2:] == value.shape[-2:] and math.prod(shape) == math.prod(value.shape) and min(shape) > 0)
    require(not value.interleaved or shape[-3:] == value.shape[-3:])
    return _view(tensor, lambda whole: whole._replace(shape=shape), view)


@records("unsqueeze", torch.unsqueeze)
def _unsqueeze(function: Any, tensor: Any = None, dim: Any = None, **others: Any) -> Any:
    shape = list(given(tensor, **others).shape)
    shape.insert(_axis(dim, len(shape) + 1), 1)
    return _reshaped(tensor, shape, lambda real: real.unsqueeze(dim))


@records("squeeze", torch.squeeze)
def _squeeze(function: Any, tensor: Any = None, dim: Any = None, **others: Any) -> Any:
    shape = given(tensor, **others).shape
    axes = range(len(shape)) if dim is None else [_axis(dim, len(shape))]
    kept = [length for axis, length in enumerate(shape) if length != 1 or axis not in axes]
    return _reshaped(tensor, kept, lambda real: real.squeeze(tuple(axes)))


@records("view", "reshape")
def _reshape(function: Any, tensor: Any, *sizes: Any, **others: Any) -> Any:
    count = math.prod(given(tensor, **others).shape)
    shape = [_whole(n) for n in (sizes[0] if sizes and isinstance(sizes[0], tuple | list) else sizes)]
    if shape.count(-1) == 1 and (rest := -math.prod(shape)) > 0:
        shape[shape.index(-1)] = count // rest
    return _reshaped(tensor, shape, lambda real: real.reshape(shape))


@records("contiguous")
def _contiguous(function: Any, tensor: Any, **others: Any) -> Any:
    value = given(tensor, **others)
    is_view = state_of(tensor).base is not None
    require(not is_view or state_of(tensor).independent())  # Else it matters whether this is a copy.
    return like(tensor, value._replace(interleaved=False)) if value.interleaved else tensor


@records("clone", torch.clone)
def _clone(function: Any, tensor: Any = None, **others: Any) -> Any:
    value = given(tensor, **others)
    require(all(type(piece) is Piece for piece in value.pieces))
    return like(tensor, value)


@records(torch.stack, torch.cat, torch.concat, torch.concatenate)
def join(function: Any, tensors: Any = (), dim: Any = 0, **others: Any) -> Any:
    require(type(tensors) in (list, tuple) and tensors)
    values = [given(tensor, **others) for tensor in tensors]
    shape, dtype = list(values[0].shape), values[0].dtype
    axis = _axis(dim, len(shape) + (function is torch.stack))
    shapes = [
        [*v.shape[:axis], 1, *v.shape[axis:]] if function is torch.stack else list(v.shape) for v in values
    ]
    rest = shapes[0][axis + 1 :]
    require(len(rest) >= 2 and all(value.dtype == dtype for value in values))
    require(all(each[:axis] == [1] * axis and each[axis + 1 :] == rest for each in shapes))
    pieces = tuple(piece for value in values for piece in value.pieces)
    require(all(type(piece) is Piece for piece in pieces))
    return like(tensors[0], Planes(pieces, (*[1] * axis, sum(each[axis] for each in shapes), *rest), dtype))


@records("flip", torch.flip)
def _flip(function: Any, tensor: Any = None, *axes: Any, dims: Any = None, **others: Any) -> Any:
    value = given(tensor, **others)
    require(bool(axes) != (dims is not None))
    axes = axes or (dims,)
    found = [
        _axis(axis, len(value.shape)) for axis in (axes[0] if isinstance(axes[0], tuple | list) else axes)
    ]
    require(len(set(found)) == len(found) and all(axis >= len(value.shape) - 2 for axis in found))
    for axis in found:
        value = then(value, Step((steps.flip, axis + 2 - len(value.shape))))
    return like(tensor, value)


@records(torch.nn.functional.pad)
def _pad(function: Any, tensor: Any, pad: Any, mode: Any = "constant", value: Any = None) -> Any:
    planes, margins = given(tensor), [_whole(margin) for margin in pad]
    require(mode == "constant" and len(margins) % 2 == 0 and 0 < len(margins) <= 2 * len(planes.shape))
    require(min(margins) >= 0 and not any(margins[4:]))
    left, right, top, bottom = (*margins, 0, 0)[:4]
    shape = *planes.shape[:-2], planes.shape[-2] + top + bottom, planes.shape[-1] + left + right
    step = Step(
        (steps.pad, Border.CONSTANT, (fitting(value or 0, planes.dtype),)), (top, left, bottom, right)
    )
    return like(tensor, then(planes, step, shape=shape, interleaved=False))


def fitting(number: Any, dtype: torch.dtype) -> Any:
    """Return a fill that means the same to torch and to the kernels."""
    require(type(number) in (int, float) and abs(number) < 6e4)
    require(
        dtype.is_floating_point
        or (number == int(number) and 0 <= number <= (1 if dtype == torch.bool else 255))
    )
    require(dtype != torch.int8)
    return number


@records("copy_")
def _copy(function: Any, target: Any, source: Any, **others: Any) -> Any:
    """Record an image that is copied into a part of a constant tensor, as a `collate_fn` does to pad it."""
    part, image, root = given(target, **others), given(source), state_of(target)
    require((part.shape, part.dtype) == (image.shape, image.dtype))
    constants = [piece for piece in part.pieces if isinstance(piece, Constant)]
    require(len(constants) == len(part.pieces) and len({piece.value for piece in constants}) == 1)
    while root.base is not None:
        root = root.base
    whole, (top, left), (height, width) = root.value, constants[0].corner, part.shape[-2:]
    assert whole is not None
    margins = top, left, whole.shape[-2] - top - height, whole.shape[-1] - left - width
    padded = then(image, Step((steps.pad, Border.CONSTANT, (constants[0].value,)), margins))
    at = next(
        n for n, p in enumerate(whole.pieces) if isinstance(p, Constant) and p.number == constants[0].number
    )
    root.value = whole._replace(
        pieces=whole.pieces[:at] + padded.pieces + whole.pieces[at + len(constants) :]
    )
    return target


@records("__setitem__")
def _set(function: Any, tensor: Any, index: Any, source: Any) -> None:
    value = given(tensor)
    if type(source) is DeferredTensor:
        _parse(value.shape, index)
        _copy(None, _index(None, tensor, index), source)
        return
    _, shape, corner = _parse(value.shape, index)
    require(
        shape[:-2] == value.shape[:-2]
        and len(value.pieces) == 1
        and value.dtype in (torch.uint8, torch.float32)
    )
    channels, numbers = value.pieces[0].channels, [source]
    if type(source) is Tensor:
        require(
            source.shape in ((), (1, 1, 1), (channels, 1, 1)) and len(shape) >= 3 and shape[-3] == channels
        )
        numbers = source.reshape(-1).tolist()
    fill = tuple(float(fitting(number, value.dtype)) for number in numbers) * (channels // len(numbers))
    assign(tensor, then(value, Step((steps.erase, fill), (*corner, *shape[-2:]))))


def constant(recording: Any, shape: Sequence[int], number: Any, dtype: torch.dtype) -> Any:
    planes = tuple(Constant(number, n) for n in range(math.prod(shape[:-2])))
    return deferred(recording, Planes(planes, tuple(shape), dtype))


@records("new", "new_empty", "new_zeros", "new_full")
def _new(function: Any, tensor: Any, *sizes: Any, fill_value: Any = 0, **others: Any) -> Any:
    dtype = given(tensor, **others).dtype
    if function is Tensor.new_full and len(sizes) == 2:
        fill_value, sizes = sizes[1], sizes[:1]
    if function is not Tensor.new and len(sizes) == 1 and isinstance(sizes[0], tuple | list):
        sizes = tuple(sizes[0])
    shape = [_whole(size) for size in sizes]
    require(is_canvas(shape))
    return constant(state_of(tensor).recording, shape, fitting(fill_value, dtype), dtype)


@records("fill_", "zero_")
def _fill(function: Any, tensor: Any, number: Any = 0, **others: Any) -> Any:
    value = given(tensor, **others)
    require(state_of(tensor).base is None and all(type(piece) is Constant for piece in value.pieces))
    number = fitting(number, value.dtype)
    return assign(tensor, value._replace(pieces=tuple(Constant(number, n) for n in range(len(value.pieces)))))


def is_canvas(shape: Sequence[int]) -> bool:
    """Return whether a constant tensor of this shape is likely to take images, and worth putting off."""
    return (
        len(shape) in (3, 4, 5) and min(shape) > 0 and min(shape[-2:]) >= 16 and math.prod(shape[:-2]) <= 4096
    )
