"""Moves images between the forms that Python steps take and the flat buffers that kernels take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision import tv_tensors

from ..kernels.primitives import Border, Images
from ..kernels.runner import Runner
from ..records.layout import RecordBatch, Schema
from ..transforms.specs import PIL_MODES, InputSpec, array_spec, pil_spec, tensor_spec


def view_stored(rows: RecordBatch, schema: Schema) -> tuple[InputSpec, Images] | None:
    """The images at one node of some records, where they lie. None if they are not all of one kind."""
    cls = torch.Tensor
    if schema.tag == "typed" and len(schema.children) == 1:
        cls, schema = schema.meta[0], schema.children[0]
    words = rows.words[schema.word :]
    if schema.tag == "pil":
        kind, sizes, planar = pil_spec(schema.meta), words[1:3], False
    elif schema.tag in ("tensor", "array"):
        shapes = words[1 : 1 + schema.meta[1]]
        shape = tuple(shapes[:, 0].tolist())
        if schema.tag == "tensor":
            kind, planar = tensor_spec(cls, schema.meta[0], shape), not schema.meta[2]
            sizes, channels = shapes[1:], shapes[:1]
        else:
            kind, planar = array_spec(schema.meta[0], shape), False
            sizes, channels = shapes[:2], shapes[2:]
        if kind is None or (channels != kind.channels).any():
            return None
    else:
        return None
    if kind is None:
        return None
    data = torch.from_numpy(rows.data).view(kind.dtype)
    return kind, Images(data, (rows.starts + words[0]) // kind.dtype.itemsize, sizes, kind.channels, planar)


def pack(values: Sequence[Any], kind: InputSpec, runner: Runner) -> Images:
    if kind.is_tensor:
        sizes = [value.shape[1:] for value in values]
    else:
        sizes = [value.size[::-1] if kind.type == "pil" else value.shape[:2] for value in values]
    images = runner.allocate(np.array(sizes, np.int64).T.copy(), kind.channels, kind.dtype, kind.is_tensor)
    # Through numpy, since torch's copy would wake its thread pool for every image.
    flat = _as_numpy(images.data)
    for value, offset in zip(values, images.offsets.tolist(), strict=True):
        array = _as_numpy(value) if kind.is_tensor else np.asarray(value)
        flat[offset : offset + array.size].reshape(array.shape)[...] = array
    return images


def _as_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def unpack(images: Images, kind: InputSpec, infos: Sequence[dict[Any, Any]]) -> list[Any]:
    """A kernel's output as separate samples. Tensors are views, of which no two overlap."""
    places = zip(images.offsets.tolist(), *images.sizes.tolist(), strict=True)
    if kind.type == "pil":
        flat, mode = images.data.numpy(), PIL_MODES[kind.channels]
        pictures = [
            Image.frombytes(mode, (w, h), flat[at : at + h * w * kind.channels]) for at, h, w in places
        ]
        for picture, info in zip(pictures, infos, strict=False):
            picture.info = info
        return pictures
    if images.shape:
        tensors = list(images.stacked(images.data).unbind())
    else:
        tensors = [
            images.data[at : at + kind.channels * h * w].view(kind.channels, h, w) for at, h, w in places
        ]
    return [tensor.as_subclass(tv_tensors.Image) for tensor in tensors] if kind.type == "image" else tensors


def info_after(info: dict[Any, Any], border: Border) -> dict[Any, Any]:
    """What torchvision's padding leaves of a PIL image's `info`. That depends on the version of Pillow."""
    if not info or border != Border.CONSTANT:
        return info if border == Border.NONE else {}
    image = Image.new("RGB", (1, 1))
    image.info = info
    return ImageOps.expand(image, 1).info
