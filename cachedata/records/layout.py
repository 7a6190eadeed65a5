"""The record layout, and the protocol of a store.

A record is one sample's bytes: a header of int64 *words*, then payloads, each at a multiple of 8.
Its `Schema` says how to read it. Schemas hold what many samples share (structure, dtypes, image modes) and
words hold what differs (numbers, sizes, payload offsets), so a whole dataset usually has one schema,
and a batch's labels and image positions come from a single look-up.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..jpeg.codec import undecodable
from .conversions import convert

ALIGN = 8


class Schema(NamedTuple):
    """One node of a record's structure. `word` is the index of its first word in the header.

    | tag                    | meta                        | words                           |
    |------------------------|-----------------------------|---------------------------------|
    | const                  | the value                   |                                 |
    | bool, int, float       |                             | the value's bits                |
    | text, bytes            | class                       | offset, length                  |
    | numbers                | "int64" or "float64"        | offset, length                  |
    | scalar, array          | dtype, dimensions           | offset, shape                   |
    | tensor                 | dtype, dimensions, HWC?     | offset, shape                   |
    | pil                    | mode                        | offset, height, width, length;  |
    |                        |                             | offset and length of the extras |
    | sequence               | class                       | children only                   |
    | mapping, object, typed | class, keys                 | children only                   |
    | hole                   | a ResultRef                 | (filled in by the reader)       |
    | again                  | number of an earlier object |                                 |

    "typed" is a tv_tensor: the plain tensor, then its attributes. A mutable object that occurs twice is
    stored once, and "again" after that. The root is a "record", whose meta is the header's length.

    An image's pixels may be encoded, which its offset word says (`encoded.py`).

    In memory, any other object is an "object" of the class `Parts`, and a "const" may be a class or a
    function.
    """

    tag: str
    meta: Any = None
    children: tuple["Schema", ...] = ()
    word: int = 0

    def walk(self) -> Iterator["Schema"]:
        yield self
        for child in self.children:
            yield from child.walk()


#: Makes a Schema from a tuple of all four fields, in half the time. A build makes several for each sample.
make_schema: Callable[[tuple[Any, ...]], Schema] = partial(tuple.__new__, Schema)


class Pick(NamedTuple):
    """One step into a result: `result[key]`, or the `key`th of `length` values that the dataset unpacked.

    A string with a `length` is one of the keys of a dict that has so many. With `arguments`, it is the name
    of one of the methods in conversions.py.
    """

    key: int | str
    length: int | None = None
    arguments: tuple[int | str, ...] | None = None


class ResultRef(NamedTuple):
    """A reference from a sample to the result of a deferred call, or to a part of it."""

    call: int
    path: tuple[Pick, ...] = ()

    def select(self, value: Any, may_share: bool = False) -> Any:
        """Return the part of the call's result that this refers to."""
        for key, length, arguments in self.path:
            if arguments is not None:
                value = convert(value, str(key), arguments, may_share)
                continue
            if length is not None:
                value = value if type(key) is str else tuple(value)
                if len(value) != length:
                    raise ValueError(f"the transform returned {len(value)} values, not {length}")
            value = value[key]
        return value


class Record(NamedTuple):
    schema: Schema
    data: bytes


@dataclass
class RecordBatch:
    """Some records of one schema, as they lie in a store's buffer."""

    schema: Schema
    data: np.ndarray
    starts: np.ndarray
    #: int64 [word, row]
    words: np.ndarray
    #: Makes the error for an encoded image that cannot be decoded, from its place in `data`.
    damaged: Callable[[int], Exception] = undecodable

    @classmethod
    def at(cls, schema: Schema, data: np.ndarray, starts: np.ndarray) -> "RecordBatch":
        words = data.view(np.int64).take(starts // ALIGN + np.arange(schema.meta)[:, None])
        return cls(schema, data, starts, words)

    def __len__(self) -> int:
        return len(self.starts)

    def part(self, rows: slice) -> "RecordBatch":
        return RecordBatch(self.schema, self.data, self.starts[rows], self.words[:, rows], self.damaged)


def row_at(starts: np.ndarray, place: int) -> int:
    """Return the row whose record has this place of the buffer in it."""
    return int(np.where(starts <= place, starts, -1).argmax())


class Store(Protocol):
    @property
    def schemas(self) -> Sequence[Schema]: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def buffer(self) -> np.ndarray | None:
        """The `data` of all its rows, if that is always the same array. Only then can it live on a GPU."""

    def schema_ids(self, indices: np.ndarray) -> np.ndarray:
        """Return the index in `schemas` of each sample's schema."""

    def rows(self, indices: np.ndarray) -> RecordBatch:
        """Return the records of samples that share a schema. Callers must not write to them."""
