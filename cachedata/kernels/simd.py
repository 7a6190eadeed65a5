"""The inner loops that numba will not vectorize well, written with LLVM's portable vector types.

They check their bounds when numba does.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

#: The most interleaved channels, and the width of `blend`'s vectors.
MAX_LANES = 4
#: The pixels that `finish_run` handles at once.
PIXELS = 8

_INT32, _INDEX = ir.IntType(32), types.int64


class _Array:
    """A contiguous array argument, indexed flat."""

    def __init__(self, context: Any, builder: Any, type: Any, value: Any) -> None:
        self._context, self._builder = context, builder
        self._array = context.make_array(type)(context, builder, value)
        self._element = context.get_data_type(type.dtype)

    def pointer(self, index: Any, width: int) -> Any:
        builder = self._builder
        if self._context.enable_boundscheck:
            for end in (index, builder.add(index, index.type(width - 1))):
                cgutils.do_boundscheck(self._context, builder, end, self._array.nitems)
        address = builder.gep(self._array.data, [index])
        return builder.bitcast(address, ir.VectorType(self._element, width).as_pointer())

    def load(self, index: Any, width: int) -> Any:
        return self._builder.load(self.pointer(index, width), align=1)

    def broadcast(self, index: Any, width: int) -> Any:
        return _select(self._builder, self.load(index, 1), [0] * width)


def _select(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, len(lanes))(lanes))


@intrinsic
def blend(
    typing: Any, out: Any, values: Any, weights: Any, to: Any, start: Any, step: Any, first: Any, taps: Any
) -> Any:
    """`out[to:to+4] = sum(weights.flat[first+k] * values[start+k*step:][:4] for k in range(taps))`

    All of a pixel's channels share one register. Spare lanes hold rubbish that the next pixel overwrites,
    so `out` and `values` need `MAX_LANES` elements to spare.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, values, weights = (_Array(context, builder, signature.args[i], arguments[i]) for i in range(3))
        to, start, step, first, taps = arguments[3:]
        total = cgutils.alloca_once_value(
            builder, ir.VectorType(ir.FloatType(), MAX_LANES)([-0.0] * MAX_LANES)
        )
        with cgutils.for_range(builder, taps) as loop:
            pixel = values.load(builder.add(start, builder.mul(loop.index, step)), MAX_LANES)
            weight = weights.broadcast(builder.add(first, loop.index), MAX_LANES)
            product = builder.fmul(pixel, weight, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        builder.store(builder.load(total), out.pointer(to, MAX_LANES), align=4)

    return types.void(out, values, weights, *[_INDEX] * 5), generate


def _finish_run(backwards: bool, streaming: bool = False, planar: bool = True) -> Any:
    @intrinsic
    def finish_run(
        typing: Any, out: Any, values: Any, formula: Any, source: Any, lanes: Any,
        to: Any, area: Any, start: Any, plane: Any, count: Any,
    ) -> Any:  # fmt: skip
        n, scales = len(lanes), source.dtype == types.uint8
        order = range(PIXELS)[:: -1 if backwards else 1]
        # The channel and the source element of each lane, for each vector that is stored.
        vectors = [[(c, x * n + c) for x in order] for c in range(n)]
        if not planar:
            vectors = [[(c, x * n + c) for x in order for c in range(n)]]
        width = len(vectors[0])
        floats = ir.VectorType(ir.FloatType(), width)

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            out, values, formula = (
                _Array(context, builder, signature.args[i], arguments[i]) for i in range(3)
            )
            to, area, start, plane, count = arguments[5:]
            index = to.type
            numbers = formula.load(builder.mul(plane, index(4)), 4 * n)
            terms = [
                [_select(builder, numbers, [4 * c + i for c, _ in v]) for i in range(4)] for v in vectors
            ]
            last = builder.sub(count, index(PIXELS))

            def write(c: int, x: Any, pixels: Any) -> None:
                high, low, mean, std = terms[c]
                value = _select(builder, pixels, [element for _, element in vectors[c]])
                value = value if value.type == floats else builder.uitofp(value, floats)
                if scales:
                    value = builder.fadd(builder.fmul(value, high), builder.fmul(value, low))
                value = builder.fdiv(builder.fsub(value, mean), std)
                ahead = builder.add(x, builder.mul(area, index(c))) if planar else builder.mul(x, index(n))
                pointer = out.pointer(builder.add(to, ahead), width)
                store = builder.store(value, pointer, align=4 * PIXELS if streaming else 4)
                if streaming:
                    store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

            # A plane at a time when streaming: on Zen 3, three streams at once run at half the speed.
            for together in [[c] for c in range(n)] if streaming else [list(range(len(vectors)))]:
                with cgutils.for_range_slice(builder, index(0), count, index(PIXELS)) as (x, _):
                    # The last vector overlaps the one before it, which saves a scalar remainder.
                    x = builder.select(builder.icmp_signed("<", x, last), x, last)
                    pixel = builder.sub(index(1 - PIXELS), x) if backwards else x
                    pixels = values.load(builder.add(start, builder.mul(pixel, index(n))), PIXELS * n)
                    for c in together:
                        write(c, x, pixels)

        return types.void(out, values, formula, source, lanes, *[_INDEX] * 5), generate

    return finish_run


#: Each applies the formula to `count` interleaved pixels, at least PIXELS, and writes them to planes that are
#: `area` apart. Only the dtype of `source` is used. The streaming ones bypass the CPU's caches, which spares
#: it from reading memory that is about to be overwritten; they need aligned planes, and a `fence` afterwards.
finish_forwards, finish_backwards = _finish_run(False), _finish_run(True)
stream_forwards, stream_backwards = _finish_run(False, streaming=True), _finish_run(True, streaming=True)
#: These write the pixels interleaved.
interleave_forwards, interleave_backwards = _finish_run(False, planar=False), _finish_run(True, planar=False)


@intrinsic
def fence(typing: Any) -> Any:
    """Makes streamed stores visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Asks for a cache line that will be read soon. Any index is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        hint = cgutils.get_or_insert_function(builder.module, type, "llvm.prefetch.p0")
        builder.call(hint, [address, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, _INDEX), generate
