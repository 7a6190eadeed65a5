"""The encoder, which turns values into a record, exactly and without pickle."""

import dataclasses
import datetime
import enum
import struct
import uuid
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.tv_tensors import TVTensor

from . import pil
from .decode import Decoder
from .layout import ALIGN, Record, Schema, make_schema
from .objects import Parts, attributes_of, is_named, take_apart

_INT64 = range(-(2**63), 2**63)
_MAX_DEPTH = 100
_COMMON_TYPES = np.ndarray, torch.Tensor, Image.Image, dict, list
_NUMPY_DTYPES = frozenset({torch.uint8, torch.int32, torch.int64, torch.float32})
#: Nothing shows whether two of these are one object, so each is stored on its own.
_IMMUTABLE = datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, uuid.UUID, frozenset, np.dtype
#: These compare identities, or items that are checked one by one and may be NaN.
_NOTHING_TO_ADD = object.__eq__, dict.__eq__, list.__eq__, Mapping.__eq__, OrderedDict.__eq__, deque.__eq__
#: Each of a long file's frames may be a sample, and then none can have a copy of the file.
_LONG_FILE, _MOST_FRAMES = 1 << 20, 16
_KEYS_ON_DISK = frozenset({type(None), bool, int, str, float, bytes, np.str_, torch.dtype})


class Unstorable(Exception):
    """A value that no record can hold."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what
        self.field = ""


class ChangedSince(Exception):
    """An object was added, then changed, then added again: no single copy can stand for both."""


class Encoder:
    """A builder of one record. `add` copies a value as it is at that moment.

    Objects whose `id` is in `refs` are not stored: the reader fills them in. A record that stays
    `in_memory` may hold any object that is shown to come back equal. Others hold what the disk can.
    """

    def __init__(self, refs: Mapping[int, Any] | None = None, in_memory: bool = False) -> None:
        self._refs = {} if refs is None else refs
        self._in_memory = in_memory
        #: Whether an image's other frames are wanted. Without them, its current frame stands for it.
        self.keeps_frames = True
        #: The objects added so far that equal nothing but themselves.
        self.known_by_identity: list[Any] = []
        self._checks_copies = True
        self._referred: dict[Any, Any] = {}
        self._words: list[int] = []
        self._offset_words: list[int] = []
        self._payloads: list[bytes] = []
        self._size = 0
        self._depth = 0
        # By id: an object's number, the object (so that its id is not reused), and its words and payloads.
        self._seen: dict[int, tuple[int, Any, int, int, int, int]] = {}
        self._objects = 0

    def finish(self, children: Iterable[Schema]) -> Record:
        words = list(self._words)
        for position in self._offset_words:
            words[position] += ALIGN * len(words)
        data = b"".join([struct.pack(f"{len(words)}q", *words), *self._payloads])
        return Record(make_schema(("record", len(words), tuple(children), 0)), data)

    def add(self, value: Any) -> Schema:
        cls = type(value)
        if cls in _COMMON_TYPES:
            return self._add_once(value)
        if cls is tuple:
            return make_schema(("sequence", cls, self._children(enumerate(value), "[{!r}]"), 0))
        if cls is bool or (cls is int and value in _INT64):
            return self._node(cls.__name__, None, int(value))
        if id(value) in self._refs:
            self._referred[self._refs[id(value)]] = value
            return make_schema(("hole", self._refs[id(value)], (), 0))
        if cls is float:
            return self._node("float", None, *struct.unpack("q", struct.pack("d", value)))
        if value is None or isinstance(value, enum.Enum | torch.dtype):
            return Schema("const", value)
        if cls in (int, complex, str, np.str_) or isinstance(value, PurePath):
            text = (value.as_posix() if isinstance(value, Path) else str(value)).encode(
                errors="surrogatepass"
            )
            return self._payload("text", cls, text, len(text))
        if cls is bytes:
            return self._payload("bytes", cls, value, len(value))
        if isinstance(value, np.generic):
            return self._array("scalar", np.asarray(value))
        if cls is torch.Size or (isinstance(value, tuple) and hasattr(cls, "_make")):
            return Schema("sequence", cls, self._children(enumerate(value), "[{!r}]"))
        if self._in_memory and is_named(value):
            return Schema("const", value)
        return self._add_once(value)

    def _fresh(self) -> "Encoder":
        """Return an encoder for values that are only to be compared."""
        fresh = Encoder(self._refs, self._in_memory)
        fresh.keeps_frames, fresh._checks_copies = self.keeps_frames, False
        return fresh

    def _record_of(self, value: Any) -> Record:
        fresh = self._fresh()
        return fresh.finish([fresh.add(value)])

    def _add_once(self, value: Any) -> Schema:
        if id(value) in self._seen and not isinstance(value, _IMMUTABLE):
            number, _, *span = self._seen[id(value)]
            fresh = self._fresh()
            fresh._mutable(value)
            if fresh._content(0, len(fresh._words), 0, len(fresh._payloads)) != self._content(*span):
                raise ChangedSince(type(value).__name__)
            return Schema("again", number)
        word, payload = len(self._words), len(self._payloads)
        schema = self._mutable(value)
        self._seen[id(value)] = (self._objects, value, word, len(self._words), payload, len(self._payloads))
        self._objects += 1
        return schema

    def _content(self, word: int, end_word: int, payload: int, end_payload: int) -> tuple[object, ...]:
        offsets = set(self._offset_words)
        numbers = [self._words[position] for position in range(word, end_word) if position not in offsets]
        return numbers, self._payloads[payload:end_payload]

    def _mutable(self, value: Any) -> Schema:
        cls = type(value)
        if isinstance(value, Image.Image):
            if cls is not Image.Image and self.keeps_frames and (whole := self._frames(value)):
                return whole
            pixels, extras = value.tobytes(), pil.pack_extras(value)
            schema = self._payload("pil", value.mode, pixels, value.height, value.width, len(pixels))
            self._payload("pil", None, extras, len(extras))
            return schema
        if cls is torch.Tensor and not (self._in_memory and value.layout != torch.strided):
            return self._tensor(value)
        if isinstance(value, TVTensor):
            plain = self._tensor(value.as_subclass(torch.Tensor))
            return Schema("typed", (cls, tuple(vars(value))), (plain, *self._children(vars(value).items())))
        if cls in (np.ndarray, np.memmap) and not (self._in_memory and value.dtype.hasobject):
            return self._array("array", value)
        if cls is list:
            return self._list(value)
        if cls in (dict, OrderedDict):
            if not self._in_memory:
                _check_keys(value)
            return Schema("mapping", (cls, tuple(value)), self._children(value.items(), "[{!r}]"))
        if cls is SimpleNamespace or (dataclasses.is_dataclass(cls) and not issubclass(cls, dict | list)):
            names = tuple(getattr(value, "__dict__", None) or getattr(cls, "__slots__", ()))
            return Schema("object", (cls, names), self._children((n, getattr(value, n)) for n in names))
        if not self._in_memory:
            raise Unstorable(_named(cls))
        try:
            return self._object(value)
        except (Unstorable, ChangedSince, MemoryError):
            raise
        except Exception as error:
            raise Unstorable(f"{_named(cls)} that cannot be copied") from error

    def _frames(self, image: Image.Image) -> Schema | None:
        """Add an image as its whole file, or return None if it has just one frame."""
        what = "an image with several frames"
        try:
            if (data := pil.file_with_frames(image)) is None:
                return None
        except OSError as error:
            raise Unstorable(f"{what} whose file cannot be read") from error
        if not self._in_memory:
            raise Unstorable(what)
        if image.tell() and len(data) > max(_LONG_FILE, _MOST_FRAMES * len(image.tobytes())):
            raise Unstorable("a frame of a long file, whose other frames can still be read")
        parts, single = Parts(pil.open_at, (data, image.tell())), Encoder()
        single.keeps_frames = False
        if self._checks_copies and single._record_of(parts.build()) != single._record_of(image):
            raise Unstorable(f"{what} that was changed after it was opened")
        return self._parts(parts)

    def _object(self, value: Any) -> Schema:
        parts, is_whole = take_apart(value)
        if type(value).__eq__ is object.__eq__ and not isinstance(value, _IMMUTABLE):
            self.known_by_identity.append(value)
        schema = self._parts(parts)
        if self._checks_copies and not self._comes_back(value, is_whole):
            raise Unstorable(f"{_named(type(value))} whose copy differs from it")
        return schema

    def _parts(self, parts: Parts) -> Schema:
        used = {name: part for name, part in vars(parts).items() if part is not None}
        # A tuple's positions would only confuse the name of a field.
        args = Schema("sequence", tuple, self._children(enumerate(used.pop("args")), ""))
        return Schema("object", (Parts, ("args", *used)), (args, *self._children(used.items(), "")))

    def _comes_back(self, value: Any, is_whole: bool) -> bool:
        """Return whether a copy has the same type, parts and attributes, and is not said to be unequal."""
        # What has a shape compares item by item, which for a sparse matrix may not fit in memory.
        compares = type(value).__eq__ not in _NOTHING_TO_ADD and not hasattr(type(value), "shape")
        if is_whole and not compares:
            return True
        record = self._record_of(value)
        if any(node.tag == "hole" for node in record.schema.walk()):  # Those may not be looked at.
            if is_whole:
                return True
            compares = False
        copy = Decoder.of_record(record, self._referred.__getitem__).read(record.schema.children[0])
        if copy is value:
            return True
        if type(copy) is not type(value) or (compares and _is_unequal(copy, value)):
            return False
        if is_whole:
            return True
        same_attributes = self._record_of(attributes_of(copy)) == self._record_of(attributes_of(value))
        return same_attributes and self._record_of(copy) == record

    def _list(self, value: list[Any]) -> Schema:
        # Token lists come in every length, and should not need a schema for each.
        types = set(map(type, value))
        if types == {float} or (types == {int} and min(value) in _INT64 and max(value) in _INT64):
            dtype = "float64" if types == {float} else "int64"
            return self._payload("numbers", dtype, np.array(value, dtype).tobytes(), len(value))
        return Schema("sequence", list, self._children(enumerate(value), "[{!r}]"))

    def _tensor(self, tensor: torch.Tensor) -> Schema:
        if tensor.requires_grad:
            raise Unstorable("a tensor that requires grad")
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise Unstorable("a tensor that is not dense and on the CPU")
        if tensor.dtype in _NUMPY_DTYPES and tensor.is_contiguous() and not tensor.is_neg():
            array = tensor.numpy()
            if array.ndim != 3 or array.strides[0] >= array.strides[2]:
                meta = tensor.dtype, array.ndim, False
                return self._payload("tensor", meta, array.tobytes(), *array.shape)
        # The layout is kept, because torch picks kernels by strides and their results differ in the last bit.
        hwc = tensor.ndim == 3 and tensor.stride(0) < tensor.stride(2) < tensor.stride(1)
        dense = (tensor.permute(1, 2, 0) if hwc else tensor).resolve_conj().resolve_neg()
        flat = dense.contiguous().as_strided((tensor.numel(),), (1,))
        data = flat.view(torch.uint8).numpy().tobytes()
        return self._payload("tensor", (tensor.dtype, tensor.ndim, hwc), data, *tensor.shape)

    def _array(self, tag: str, array: np.ndarray) -> Schema:
        if array.dtype.hasobject:
            raise Unstorable("a numpy array of objects")
        return self._payload(tag, (array.dtype, array.ndim), array.tobytes(), *array.shape)

    def _children(self, items: Iterable[tuple[Any, Any]], template: str = ".{}") -> tuple[Schema, ...]:
        if self._depth == _MAX_DEPTH:
            raise Unstorable(f"nested more than {_MAX_DEPTH} deep, or contains itself")
        self._depth += 1
        schemas = []
        for key, child in items:
            try:
                schemas.append(self.add(child))
            except Unstorable as error:
                error.field = template.format(key) + error.field
                raise
        self._depth -= 1
        return tuple(schemas)

    def _payload(self, tag: str, meta: Any, data: bytes, *words: int) -> Schema:
        self._offset_words.append(len(self._words))
        schema = self._node(tag, meta, self._size, *words)
        padding = -len(data) % ALIGN
        self._payloads += (data, bytes(padding))
        self._size += len(data) + padding
        return schema

    def _node(self, tag: str, meta: Any, *words: int) -> Schema:
        schema = make_schema((tag, meta, (), len(self._words)))
        self._words += words
        return schema


def _named(cls: type) -> str:
    return f"a {cls.__module__}.{cls.__qualname__}".replace("builtins.", "")


def _is_unequal(one: Any, other: Any) -> bool:
    try:
        equal = one == other
    except (RuntimeError, ValueError):  # It holds arrays, which have no one truth value.
        return False
    return isinstance(equal, bool | np.bool_) and not equal


def _check_keys(keys: Iterable[Any]) -> None:
    """Raise Unstorable for a key that a table of schemas has no way to write."""
    for key in keys:
        if (cls := type(key)) in _KEYS_ON_DISK:
            continue
        if cls is tuple:
            _check_keys(key)
        elif not issubclass(cls, enum.Enum | PurePath | np.number | np.bool_ | np.dtype):
            raise Unstorable(f"a dict with {_named(cls)} as a key")
