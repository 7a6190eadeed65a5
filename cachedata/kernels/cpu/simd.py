"""The inner loops that numba will not vectorize well, written with LLVM's portable vector types.

They check their bounds when numba does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

#: The most interleaved channels.
MAX_INTERLEAVED = 4
#: The elements of a vector. As floats they are one cache line.
WIDTH = 16
#: The pixels that `blend_columns` makes at once, and the fewest elements that `blend_rows` takes.
GROUP, BLOCK = WIDTH // MAX_INTERLEAVED, 4 * WIDTH
#: The elements of the output, over all its planes, that `finish_run` has prefetched and not yet written.
_AHEAD = 768

_BYTE, _INT32, _INDEX = ir.IntType(8), ir.IntType(32), types.int64
_INTS, _FLOATS = ir.VectorType(_INT32, WIDTH), ir.VectorType(ir.FloatType(), WIDTH)


class _Array:
    """A contiguous array argument, indexed flat."""

    def __init__(self, context: Any, builder: Any, type: Any, value: Any) -> None:
        self._context, self._builder = context, builder
        self._array = context.make_array(type)(context, builder, value)
        self._element = context.get_data_type(type.dtype)
        self.holds_bytes = type.dtype == types.uint8

    def pointer(self, index: Any, width: int) -> Any:
        builder = self._builder
        if self._context.enable_boundscheck:
            for end in (index, builder.add(index, index.type(width - 1))):
                cgutils.do_boundscheck(self._context, builder, end, self._array.nitems)
        address = builder.gep(self._array.data, [index])
        return builder.bitcast(address, ir.VectorType(self._element, width).as_pointer())

    def load(self, index: Any, width: int) -> Any:
        return self._builder.load(self.pointer(index, width), align=1)

    def scalar(self, index: Any) -> Any:
        return self._builder.extract_element(self.load(index, 1), _INT32(0))

    def broadcast(self, index: Any, width: int) -> Any:
        return _select(self._builder, self.load(index, 1), [0] * width)

    def store(self, index: Any, vector: Any) -> None:
        self._builder.store(vector, self.pointer(index, vector.type.count), align=1)

    def stream(self, index: Any, vector: Any) -> None:
        store = self._builder.store(vector, self.pointer(index, WIDTH), align=4 * WIDTH)
        store.set_metadata("nontemporal", self._builder.module.add_metadata([_INT32(1)]))

    def prefetch(self, index: Any) -> None:
        builder = self._builder
        address = builder.bitcast(builder.gep(self._array.data, [index]), cgutils.voidptr_t)
        _call(builder, "prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(2), _INT32(1))


def _arrays(context: Any, builder: Any, signature: Any, arguments: Any, count: int) -> list[_Array]:
    return [_Array(context, builder, signature.args[i], arguments[i]) for i in range(count)]


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, type, f"llvm.{name}"), arguments)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"fmuladd.v{a.type.count}f32", a.type, a, b, c)


def _plus(builder: Any, index: Any, steps: Any, step: int = 1) -> Any:
    steps = index.type(steps) if isinstance(steps, int) else steps
    return builder.add(index, builder.mul(steps, index.type(step)))


def _select(builder: Any, vector: Any, picks: list[int]) -> Any:
    """Pick elements of a vector. Those past its end are zero."""
    return builder.shuffle_vector(vector, vector.type(None), ir.VectorType(_INT32, len(picks))(picks))


def _joined(builder: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def pair(low: Any, high: Any) -> Any:
        picks = list(range(2 * low.type.count))
        return builder.shuffle_vector(low, high, ir.VectorType(_INT32, len(picks))(picks))

    return pair(pair(a, b), pair(c, d))


def _as_floats(builder: Any, vector: Any) -> Any:
    floats = ir.VectorType(ir.FloatType(), vector.type.count)
    if vector.type == floats:
        return vector
    return (builder.uitofp if vector.type.element == _BYTE else builder.sitofp)(vector, floats)


@contextmanager
def _spans(builder: Any, count: Any, width: int) -> Iterator[Any]:
    """Loop over `width` elements or more. The last span overlaps the one before, to save a remainder."""
    last = _plus(builder, count, -width)
    with cgutils.for_range_slice(builder, count.type(0), count, count.type(width)) as (x, _):
        yield builder.select(builder.icmp_signed("<", x, last), x, last)


@intrinsic
def blend_rows(
    typing: Any, out: Any, source: Any, weights: Any, row: Any, stride: Any, first: Any, taps: Any, count: Any
) -> Any:
    """Set `out[:count] = sum(weights.flat[first+k] * source[row+k*stride:][:count] for k in range(taps))`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, source, weights = _arrays(context, builder, signature, arguments, 3)
        row, stride, first, taps, count = arguments[3:]
        with _spans(builder, count, BLOCK) as x:
            totals = {i: cgutils.alloca_once_value(builder, _FLOATS(-0.0)) for i in range(0, BLOCK, WIDTH)}
            with cgutils.for_range(builder, taps) as loop:
                at = builder.add(builder.add(row, x), builder.mul(loop.index, stride))
                source.prefetch(builder.add(at, builder.mul(taps, stride)))
                weight = weights.broadcast(builder.add(first, loop.index), WIDTH)
                for i, total in totals.items():
                    values = _as_floats(builder, source.load(_plus(builder, at, i), WIDTH))
                    builder.store(_fma(builder, values, weight, builder.load(total)), total)
            for i, total in totals.items():
                out.store(_plus(builder, x, i), builder.load(total))

    return types.void(out, source, weights, *[_INDEX] * 5), generate


@intrinsic
def blend_columns(
    typing: Any, out: Any, values: Any, starts: Any, weights: Any, wanted: Any, interleaved: Any,
    count: Any, taps: Any, first: Any, pace: Any,
) -> Any:  # fmt: skip
    """Make `count` pixels, each from `taps` pixels of `values`. Bytes are rounded.

    `weights` is [group, tap, pixel, MAX_INTERLEAVED], since a pixel has that many elements of the vector.
    Spare ones hold rubbish, so `values` needs `MAX_INTERLEAVED` elements to spare, and `out` needs `WIDTH`.
    This leaves the memory bus idle, so it also prefetches `wanted[first:]`, `pace` elements for each pixel.
    """
    n = len(interleaved)
    used = [pixel * MAX_INTERLEAVED + c for pixel in range(GROUP) for c in range(n)]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, values, starts, weights, wanted = _arrays(context, builder, signature, arguments, 5)
        count, taps, first, pace = arguments[6:]
        with cgutils.for_range_slice(builder, count.type(0), count, count.type(GROUP)) as (x, _):
            wanted.prefetch(builder.add(first, builder.mul(x, pace)))
            indices = [starts.scalar(_plus(builder, x, pixel)) for pixel in range(GROUP)]
            group = builder.mul(builder.mul(x, taps), x.type(MAX_INTERLEAVED))
            total = cgutils.alloca_once_value(builder, _FLOATS(0.5 if out.holds_bytes else -0.0))
            with cgutils.for_range(builder, taps) as loop:
                pixels = [
                    values.load(_plus(builder, index, loop.index, n), MAX_INTERLEAVED) for index in indices
                ]
                weight = weights.load(_plus(builder, group, loop.index, WIDTH), WIDTH)
                after = _fma(builder, _joined(builder, *pixels), weight, before := builder.load(total))
                if not out.holds_bytes:  # A tap of weight zero must not bring a NaN along.
                    after = builder.select(builder.fcmp_ordered("==", weight, _FLOATS(0.0)), before, after)
                builder.store(after, total)
            result = builder.load(total)
            if out.holds_bytes:
                result = _call(builder, f"smax.v{WIDTH}i32", _INTS, builder.fptosi(result, _INTS), _INTS(0))
                result = _call(builder, f"smin.v{WIDTH}i32", _INTS, result, _INTS(255))
                result = builder.trunc(result, ir.VectorType(_BYTE, WIDTH))
            out.store(builder.mul(x, x.type(n)), _select(builder, result, (used + [WIDTH] * WIDTH)[:WIDTH]))

    return types.void(out, values, starts, weights, wanted, interleaved, *[_INDEX] * 4), generate


def _channels(builder: Any, values: _Array, at: Any, n: int, order: range) -> list[Any]:
    """Return a vector for each channel of `WIDTH` interleaved pixels."""
    if n == 1 or not values.holds_bytes:
        pixels = values.load(at, WIDTH * n)
        return [_select(builder, pixels, [x * n + c for x in order]) for c in range(n)]
    # Bytes shuffle quickly only within 128 bits, so each four pixels are loaded to where they will end.
    starts = {x: min(x // 4 * 4 * n, WIDTH * n - 16) for x in order}
    pixels = _joined(builder, *(values.load(_plus(builder, at, starts[x]), 16) for x in order[::4]))
    indices = [i // 4 * 16 + x * n - starts[x] for i, x in enumerate(order)]
    picks = [[pick for index in indices for pick in (index + c, *[4 * WIDTH] * 3)] for c in range(n)]
    return [builder.bitcast(_select(builder, pixels, channel), _INTS) for channel in picks]


def _finished(builder: Any, value: Any, terms: list[Any], from_bytes: bool, fuses: bool) -> Any:
    """Apply the terms of `finishes.quick_formula`."""
    high, low, mean, std, inverse_high, inverse_low = terms
    value = _as_floats(builder, value)
    value = builder.fsub(_fma(builder, value, high, builder.fmul(value, low)) if from_bytes else value, mean)
    if from_bytes and fuses:
        return _fma(builder, value, inverse_high, builder.fmul(value, inverse_low))
    return builder.fdiv(value, std)


class Block(NamedTuple):
    """Rows of interleaved pixels, and where they go. All in elements, but for `rows` and `count`."""

    rows: int
    #: The pixels of a row.
    count: int  # type: ignore[assignment]
    #: The first pixel that is read, the distance to the next row's, and the distance to what to prefetch.
    start: int
    stride: int
    lead: int
    #: The same for the output, and then the distance to its next plane.
    to: int
    pitch: int
    apart: int


def _finish_run(backwards: bool, streaming: bool = False, planar: bool = True) -> Any:
    @intrinsic
    def finish_run(
        typing: Any, out: Any, values: Any, formula: Any, interleaved: Any, block: Any, plane: Any
    ) -> Any:
        n, order = len(interleaved), range(WIDTH)[:: -1 if backwards else 1]
        # The channel in each element of each vector that is stored.
        vectors = [[c] * WIDTH for c in range(n)] if planar else [list(range(n)) * WIDTH]

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            if formula == types.none and signature.args[0].dtype != signature.args[1].dtype:
                return  # There is a table, and numba compiles even the branches that this rules out.
            out, values = _arrays(context, builder, signature, arguments, 2)
            rows, count, start, stride, lead, to, pitch, apart = cgutils.unpack_tuple(builder, arguments[4])
            fuses, terms = "+fma" in context.codegen().magic_tuple()[2].split(","), []
            if formula != types.none:
                table = _Array(context, builder, formula, arguments[2])
                numbers = table.load(builder.mul(arguments[5], to.type(6)), 6 * n)
                terms = [
                    [_select(builder, numbers, [6 * c + i for c in v]) for i in range(6)] for v in vectors
                ]

            def read(at: Any) -> list[Any]:
                values.prefetch(builder.add(at, lead))
                if planar:
                    return _channels(builder, values, at, n, order)
                pixels = values.load(at, WIDTH * n)
                return [_select(builder, pixels, [x * n + c for x in order for c in range(n)])]

            def write(c: int, at: Any, value: Any) -> None:
                if terms:
                    value = _finished(builder, value, terms[c], values.holds_bytes, fuses)
                elif value.type == _INTS and out.holds_bytes:
                    value = builder.trunc(value, ir.VectorType(_BYTE, WIDTH))
                if streaming:
                    out.stream(at, value)
                    return
                for line in range(0, value.type.count, WIDTH):
                    out.prefetch(_plus(builder, at, _AHEAD // len(vectors) + line))
                out.store(at, value)

            with cgutils.for_range(builder, rows) as loop:
                row, line = (
                    builder.add(a, builder.mul(loop.index, b)) for a, b in ((start, stride), (to, pitch))
                )
                # A plane at a time when streaming: on Zen 3, three streams at once run at half the speed.
                for together in [[c] for c in range(n)] if streaming else [list(range(len(vectors)))]:
                    with _spans(builder, count, WIDTH) as x:
                        column = builder.sub(x.type(1 - WIDTH), x) if backwards else x
                        made = read(_plus(builder, row, column, n))
                        at = _plus(builder, line, x, 1 if planar else n)
                        for c in together:
                            write(c, _plus(builder, at, apart, c), made[c])

        return types.void(out, values, formula, interleaved, block, _INDEX), generate

    return finish_run


#: Each applies the formula, if any, to a block whose rows have WIDTH pixels or more, and writes it to planes.
#: The streaming ones bypass the CPU's caches, which spares it from reading memory that is about to be
#: overwritten; they need a formula, aligned rows, and a `fence` afterwards.
finish_forwards, finish_backwards = _finish_run(False), _finish_run(True)
stream_forwards, stream_backwards = _finish_run(False, streaming=True), _finish_run(True, streaming=True)
#: These write the pixels interleaved.
interleave_forwards, interleave_backwards = _finish_run(False, planar=False), _finish_run(True, planar=False)


@intrinsic
def copy_block(typing: Any, out: Any, values: Any, block: Any) -> Any:
    """Copy a block. Here a row's `count` is in elements, of which there are `2 * WIDTH` or more."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, values = _arrays(context, builder, signature, arguments, 2)
        rows, count, start, stride, lead, to, pitch, _ = cgutils.unpack_tuple(builder, arguments[2])
        with cgutils.for_range(builder, rows) as loop, _spans(builder, count, 2 * WIDTH) as x:
            at, index = (
                builder.add(builder.add(a, x), builder.mul(loop.index, b))
                for a, b in ((start, stride), (to, pitch))
            )
            values.prefetch(builder.add(at, lead))
            out.store(index, values.load(at, 2 * WIDTH))

    return types.void(out, values, block), generate


@intrinsic
def fence(typing: Any) -> Any:
    """Make streamed stores visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate
