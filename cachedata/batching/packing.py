"""Moves images between the objects that Python steps take and the flat buffers that kernels take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision import tv_tensors

from ..jpeg.codec import Payloads
from ..kernels.primitives import Border, Images
from ..kernels.runner import Runner
from ..records.encoded import length_in, offset_in
from ..records.layout import RecordBatch, Schema
from ..transforms.specs import PIL_MODES, InputSpec, array_spec, pil_spec, tensor_spec


def view_stored(rows: RecordBatch, schema: Schema) -> tuple[InputSpec, Images] | None:
    """View the images at one node of some records. Return None if they do not all have one spec."""
    cls = torch.Tensor
    if schema.tag == "typed" and len(schema.children) == 1:
        cls, schema = schema.meta[0], schema.children[0]
    words = rows.words[schema.word :]
    if schema.tag == "pil":
        spec, sizes, planar = pil_spec(schema.meta), words[1:3], False
    elif schema.tag in ("tensor", "array"):
        shapes = words[1 : 1 + schema.meta[1]]
        shape = tuple(shapes[:, 0].tolist())
        if schema.tag == "tensor":
            spec, planar = tensor_spec(cls, schema.meta[0], shape), not schema.meta[2]
            sizes, channels = shapes[1:], shapes[:1]
        else:
            spec, planar = array_spec(schema.meta[0], shape), False
            sizes, channels = shapes[:2], shapes[2:]
        if spec is None or (channels != spec.channels).any():
            return None
    else:
        return None
    if spec is None:
        return None
    return spec, stored_images(rows, schema, spec.dtype, sizes, spec.channels, planar)


def stored_images(
    rows: RecordBatch, node: Schema, dtype: torch.dtype, sizes: np.ndarray, channels: int, planar: bool
) -> Images:
    """Return the kernels' view of one node's payloads, of which any may be encoded."""
    data, words = torch.from_numpy(rows.data).view(dtype), rows.words[node.word]
    if words.min() < 0:
        offsets = rows.starts + offset_in(words)
        return Payloads(data, offsets, sizes, channels, planar, length_in(words), rows.damaged)
    return Images(data, (rows.starts + words) // dtype.itemsize, sizes, channels, planar)


def pack(values: Sequence[Any], spec: InputSpec, runner: Runner) -> Images:
    if spec.is_tensor:
        sizes = [value.shape[1:] for value in values]
    else:
        sizes = [value.size[::-1] if spec.type == "pil" else value.shape[:2] for value in values]
    images = runner.allocate(np.array(sizes, np.int64).T.copy(), spec.channels, spec.dtype, spec.is_tensor)
    # Through numpy, since torch's copy would wake its thread pool for every image.
    flat = _as_numpy(images.data)
    for value, offset in zip(values, images.offsets.tolist(), strict=True):
        array = _as_numpy(value) if spec.is_tensor else np.asarray(value)
        flat[offset : offset + array.size].reshape(array.shape)[...] = array
    return images


def _as_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def unpack(images: Images, spec: InputSpec, infos: Sequence[dict[Any, Any]]) -> list[Any]:
    """Return a kernel's output as separate samples. Tensors are views, of which no two overlap."""
    spans = zip(images.offsets.tolist(), *images.sizes.tolist(), strict=True)
    if spec.type == "pil":
        flat, mode = images.data.numpy(), PIL_MODES[spec.channels]
        pictures = [
            Image.frombytes(mode, (w, h), flat[at : at + h * w * spec.channels]) for at, h, w in spans
        ]
        for picture, info in zip(pictures, infos, strict=False):
            picture.info = info
        return pictures
    if images.shape:
        tensors = list(images.stacked(images.data).unbind())
    else:
        tensors = [
            images.data[at : at + spec.channels * h * w].view(spec.channels, h, w) for at, h, w in spans
        ]
    return [tensor.as_subclass(tv_tensors.Image) for tensor in tensors] if spec.type == "image" else tensors


def info_after(info: dict[Any, Any], border: Border) -> dict[Any, Any]:
    """Return what torchvision's padding leaves of a PIL image's `info`. It depends on Pillow's version."""
    if not info or border != Border.CONSTANT:
        return info if border == Border.NONE else {}
    image = Image.new("RGB", (1, 1))
    image.info = info
    return ImageOps.expand(image, 1).info
