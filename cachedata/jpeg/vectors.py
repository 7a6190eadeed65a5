"""The steps that numba cannot express, in LLVM's portable vectors. The arithmetic is libjpeg's, exactly."""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
#: The pixels that `to_rgb` and `upsample` write at once.
PIXELS = 16


class _Vector:
    """Lanes of int32, with operators."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def _lanes(self, other: Any) -> Any:
        return other.value if isinstance(other, _Vector) else self.value.type([other] * self.value.type.count)

    @staticmethod
    def _operator(name: str) -> Callable[["_Vector", Any], "_Vector"]:
        return lambda a, b: _Vector(a.builder, getattr(a.builder, name)(a.value, a._lanes(b)))

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")

    def clamped(self) -> "_Vector":
        builder, value = self.builder, self.value
        for test, bound in (("<", self._lanes(0)), (">", self._lanes(255))):
            value = builder.select(builder.icmp_signed(test, value, bound), bound, value)
        return _Vector(builder, value)

    def shuffled(self, other: "_Vector", lanes: Iterable[int]) -> "_Vector":
        mask = ir.VectorType(_I32, len(order := list(lanes)))(order)
        return _Vector(self.builder, self.builder.shuffle_vector(self.value, other.value, mask))

    def as_bytes(self) -> "_Vector":
        return _Vector(
            self.builder, self.builder.trunc(self.value, ir.VectorType(_I8, self.value.type.count))
        )


class _Memory:
    """Unaligned access to a flat array, which numba's bounds checks cover when they are on."""

    def __init__(self, context: Any, builder: Any, type: Any, array: Any) -> None:
        self._context, self._builder = context, builder
        self._array = context.make_array(type)(context, builder, array)
        self._element = context.get_data_type(type.dtype)

    def _pointer(self, at: Any, type: Any, count: int) -> Any:
        builder = self._builder
        if self._context.enable_boundscheck:
            for index in (at, builder.add(at, _I64(count - 1))):
                index = builder.select(builder.icmp_signed("<", index, _I64(0)), self._array.nitems, index)
                cgutils.do_boundscheck(self._context, builder, index, self._array.nitems)
        return builder.bitcast(builder.gep(self._array.data, [at]), type.as_pointer())

    def raw(self, at: Any, type: Any, count: int) -> Any:
        return self._builder.load(self._pointer(at, type, count), align=1)

    def load(self, at: Any, count: int) -> _Vector:
        value = self.raw(at, ir.VectorType(self._element, count), count)
        return _Vector(self._builder, self._builder.zext(value, ir.VectorType(_I32, count)))

    def store(self, at: Any, value: Any, count: int) -> None:
        self._builder.store(value, self._pointer(at, value.type, count), align=1)


def _lowered(result: Any, arguments: tuple[Any, ...], body: Callable[..., Any]) -> Any:
    """Return an intrinsic's signature and code. `body` gets the builder, arrays as _Memory, and int64s."""
    signature = result(*(type if isinstance(type, types.Array) else types.int64 for type in arguments))

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        given = (
            _Memory(context, builder, type, value) if isinstance(type, types.Array) else value
            for type, value in zip(signature.args, values, strict=True)
        )
        value = body(builder, *given)
        return context.get_dummy_value() if value is None else value

    return signature, generate


@intrinsic
def little_endian(typing: Any, data: Any, at: Any) -> Any:
    """Return the eight bytes at `at`."""
    return _lowered(types.int64, (data, at), lambda _, data, at: data.raw(at, _I64, 8))


@intrinsic
def big_endian(typing: Any, data: Any, at: Any) -> Any:
    return _lowered(types.int64, (data, at), lambda builder, data, at: builder.bswap(data.raw(at, _I64, 8)))


@intrinsic
def store_word(typing: Any, data: Any, at: Any, word: Any) -> Any:
    return _lowered(types.void, (data, at, word), lambda _, data, at, word: data.store(at, word, 8))


@intrinsic
def nonzero(typing: Any, coefficients: Any, at: Any) -> Any:
    """Return a bit for each of a block's coefficients."""

    def body(builder: Any, coefficients: _Memory, at: Any) -> Any:
        block = coefficients.raw(at, type := ir.VectorType(_I16, 64), 64)
        return builder.bitcast(builder.icmp_signed("!=", block, type(None)), _I64)

    return _lowered(types.int64, (coefficients, at), body)


def _butterflies(x: list[_Vector], shift: int, centre: int) -> list[_Vector]:
    """Return the inverse DCT of Loeffler, Ligtenberg and Moschytz, with constants of 13 bits."""
    half = (1 << shift - 1) + (centre << shift)
    rotated = (x[2] + x[6]) * 4433
    inner, outer = rotated - x[6] * 15137, rotated + x[2] * 6270
    total, difference = (x[0] + x[4] << 13) + half, (x[0] - x[4] << 13) + half
    even = total + outer, difference + inner, difference - inner, total - outer
    common = (x[7] + x[3] + x[5] + x[1]) * 9633
    a, b = (x[7] + x[1]) * 7373, (x[5] + x[3]) * 20995
    c, d = common - (x[7] + x[3]) * 16069, common - (x[5] + x[1]) * 3196
    odd = x[1] * 12299 + d - a, x[3] * 25172 + c - b, x[5] * 16819 + d - b, x[7] * 2446 + c - a
    pairs = list(zip(even, odd, strict=True))
    return [e + o >> shift for e, o in pairs] + [e - o >> shift for e, o in reversed(pairs)]


def _transposed(rows: list[_Vector]) -> list[_Vector]:
    """Swap the corners of squares of 2, 4 and 8."""
    rows = list(rows)
    for bit in (1, 2, 4):
        for low in (row for row in range(8) if not row & bit):
            a, b = rows[low], rows[low + bit]
            rows[low] = a.shuffled(b, (8 + lane - bit if lane & bit else lane for lane in range(8)))
            rows[low + bit] = a.shuffled(b, (8 + lane if lane & bit else lane + bit for lane in range(8)))
    return rows


@intrinsic
def inverse_dct(typing: Any, blocks: Any, block: Any, steps: Any, out: Any, at: Any, stride: Any) -> Any:
    """Write a block's pixels, and clear it. It holds twice each magnitude, plus one for a minus sign."""

    def body(
        builder: Any, blocks: _Memory, block: Any, steps: _Memory, out: _Memory, at: Any, stride: Any
    ) -> None:
        rows = []
        for start in map(_I64, range(0, 64, 8)):
            folded = blocks.load(builder.add(block, start), 8)
            sign = folded << 31 >> 31
            rows.append(((folded >> 1 ^ sign) - sign) * steps.load(start, 8))
        blocks.store(block, ir.VectorType(_I16, 64)(None), 64)
        columns = [
            column.clamped() for column in _butterflies(_transposed(_butterflies(rows, 11, 0)), 18, 128)
        ]
        left, right = (a | b << 8 | c << 16 | d << 24 for a, b, c, d in (columns[:4], columns[4:]))
        for row in range(8):
            out.store(
                builder.add(at, builder.mul(stride, _I64(row))), left.shuffled(right, (row, row + 8)).value, 8
            )

    return _lowered(types.void, (blocks, block, steps, out, at, stride), body)


def _splat(builder: Any, number: Any, count: int) -> _Vector:
    lanes = ir.VectorType(_I32, count)(None)
    one = _Vector(builder, builder.insert_element(lanes, builder.trunc(number, _I32), _I32(0)))
    return one.shuffled(one, [0] * count)


@intrinsic
def upsample(typing: Any, data: Any, near: Any, far: Any, at: Any, even: Any, odd: Any) -> Any:
    """Double PIXELS samples with a triangle filter. It weighs the row at `near` 3 to 1 against that at `far`.

    `even` and `odd` are added before the division by 16.
    """

    def body(builder: Any, data: _Memory, near: Any, far: Any, at: Any, *biases: Any) -> None:
        before, own, after = (
            data.load(builder.add(near, step), PIXELS) * 3 + data.load(builder.add(far, step), PIXELS)
            for step in map(_I64, (-1, 0, 1))
        )
        first, second = (
            own * 3 + side + _splat(builder, bias, PIXELS) >> 4
            for side, bias in zip((before, after), biases, strict=True)
        )
        data.store(at, builder.trunc((first | second << 8).value, ir.VectorType(_I16, PIXELS)), 2 * PIXELS)

    return _lowered(types.void, (data, near, far, at, even, odd), body)


@intrinsic
def to_rgb(typing: Any, data: Any, y: Any, cb: Any, cr: Any, out: Any, at: Any, swapped: Any) -> Any:
    """Convert PIXELS pixels from three rows of `data`, and interleave them."""

    def body(
        builder: Any, data: _Memory, y: Any, cb: Any, cr: Any, out: _Memory, at: Any, swapped: Any
    ) -> None:
        luma, blue, red = data.load(y, PIXELS), data.load(cb, PIXELS) - 128, data.load(cr, PIXELS) - 128
        terms = red * 91881, blue * -22554 - red * 46802, blue * 116130
        r, g, b = ((luma + (term + 32768 >> 16)).clamped().as_bytes() for term in terms)
        swaps = builder.icmp_signed("!=", swapped, _I64(0))
        first, last = (_Vector(builder, builder.select(swaps, p.value, q.value)) for p, q in ((b, r), (r, b)))
        two, third = first.shuffled(g, range(2 * PIXELS)), last.shuffled(last, range(2 * PIXELS))
        order = (channel * PIXELS + pixel for pixel in range(PIXELS) for channel in range(3))
        out.store(at, two.shuffled(third, order).value, 3 * PIXELS)

    return _lowered(types.void, (data, y, cb, cr, out, at, swapped), body)
