"""Decoding a record gives back the value that was encoded, for every tag, without any store."""

import collections
import dataclasses
import enum
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import tv_tensors

from cachedata.records.decode import Decoder
from cachedata.records.encode import Encoder
from cachedata.records.extents import Extents
from cachedata.records.layout import ResultRef
from tests.support.common import assert_same, pixels

Pair = collections.namedtuple("Pair", "image label")
Box = dataclasses.make_dataclass("Box", ["content"])
Colour = enum.Enum("Colour", "RED")
#: Stands for the result of a deferred call, which is not stored.
RESULT, REF = object(), ResultRef(3)

int64s = st.integers(-(2**63), 2**63 - 1)
images = st.builds(pixels, st.integers(1, 4), st.integers(1, 4), st.just(3), st.integers(0, 99))
arrays = st.builds(
    lambda shape, dtype: np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(["?", "u1", "i2", "i8", "f2", "f4", "c8"]),
)
tensors = arrays.map(torch.from_numpy) | images.map(lambda image: torch.from_numpy(image).permute(2, 0, 1))
LEAVES = {
    "const": st.sampled_from([None, Colour.RED, torch.float16]),
    "bool": st.booleans(),
    "int": int64s,
    "float": st.floats(),
    "text": st.text(max_size=9) | st.integers(min_value=2**63) | st.sampled_from([2j, Path("a/b"), "\udc80"]),
    "bytes": st.binary(max_size=9),
    "numbers": st.lists(int64s, min_size=1, max_size=4) | st.lists(st.floats(), min_size=1, max_size=4),
    "scalar": st.floats(width=32).map(np.float32) | st.booleans().map(np.bool_),
    "array": arrays | arrays.map(np.transpose),
    "tensor": tensors,
    "typed": tensors.map(tv_tensors.Mask),
    "pil": st.builds(Image.Image.convert, images.map(Image.fromarray), st.sampled_from([*"1LPF", "RGBA"])),
    "hole": st.just(RESULT),
}
leaves = st.one_of(*LEAVES.values())


def containers(inner):
    return {
        "sequence": st.builds(Pair, inner, inner) | st.lists(inner, max_size=3).map(lambda xs: [*xs, None]),
        "mapping": st.dictionaries(st.text(max_size=2) | st.integers(0, 2), inner, max_size=3),
        "object": st.builds(Box, inner),
    }


trees = st.recursive(leaves, lambda inner: st.one_of(*containers(inner).values()), max_leaves=5)
BY_TAG = {**LEAVES, **containers(trees)}


def round_trip(value):
    """Return the value's schema and the decoded value. The record has to pass a store's checks too."""
    encoder = Encoder({id(RESULT): REF})
    schema = encoder.add(value)
    record = encoder.finish([schema])
    extents, data = Extents(record.schema), np.frombuffer(record.data, np.uint8)
    rows = extents.checked(data, np.array([0]), np.array([len(data)]), {})
    assert list(extents.records(rows)) == [record]
    resolve = {REF: RESULT}.__getitem__
    decoded = Decoder.of_record(record, resolve).read(schema)
    assert_same(Decoder.of_row(rows, 0, resolve).read(schema), decoded)
    return schema, decoded


@pytest.mark.parametrize("tag", BY_TAG)
@settings(max_examples=20)
@given(st.data())
def test_a_value_comes_back(tag, data):
    value = data.draw(BY_TAG[tag])
    schema, decoded = round_trip(value)
    assert schema.tag == tag
    assert_same(decoded, value)


@settings(max_examples=20)
@given(trees, arrays)
def test_an_object_that_occurs_twice_comes_back_as_one(earlier, shared):
    value = earlier, shared, {"again": shared}
    schema, decoded = round_trip(value)
    assert schema.children[2].children[0].tag == "again"
    assert_same(decoded, value)
    assert decoded[1] is decoded[2]["again"]
