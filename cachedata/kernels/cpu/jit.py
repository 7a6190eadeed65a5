"""How the numba loops are compiled, and the few things that they need to know about a dtype."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int32, njit, types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic, overload

from ...runtime.log import ignoring_errors
from ...runtime.platform import forks
from .disk_cache import LoopCache

Array = np.ndarray

# A child forked while another thread compiles would inherit the lock, held for ever.
forks.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)

# Without wrappers for Python, which take a third of the time to compile. `fastmath` is spelled out because a
# function would otherwise inherit its first caller's.
_INNER = {"nogil": True, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
allocating = njit(fastmath=False, _nrt=True, **_INNER)
# The others make no arrays, and so are spared an atomic count of references for each slice.
exact = njit(fastmath=False, _nrt=False, **_INNER)
inlined = njit(fastmath=False, _nrt=False, forceinline=True, **_INNER)
contracted = njit(fastmath={"contract"}, _nrt=False, **_INNER)
#: For reductions, which vectorize only if they may be reordered.
reordered = njit(fastmath={"reassoc", "nnan", "nsz"}, _nrt=False, **_INNER)

_SHARED = "../inplace_ops.py", "../primitives.py", "colour.py", "finish.py", "jit.py", "simd.py", "warp.py"
_CHECKSUM = zlib.crc32(b"".join((Path(__file__).parent / name).read_bytes() for name in _SHARED))


def entry_point(loop: Callable[..., None]) -> Callable[..., None]:
    # Numba's disk cache notices changes to a loop's own file alone, so the shared ones' checksum names it.
    loop.__qualname__ += f"_{_CHECKSUM:08x}"
    dispatcher = njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(loop)
    with ignoring_errors("looking for a writable folder for compiled loops"):
        dispatcher._cache = LoopCache(loop)
    return dispatcher


def _constant(of_type: Callable[[Any], Any]) -> Callable[[Array], Any]:
    """Make a function of an array whose value is known at compile time, so that branches on it vanish."""

    @intrinsic
    def constant(typing: Any, array: Any) -> Any:
        type, value = of_type(array.dtype)
        return type(array), lambda context, *_: context.get_constant(type, value)

    return constant


holds_bytes = _constant(lambda dtype: (types.boolean, dtype == types.uint8))
#: The value of white, as a float32.
white = _constant(lambda dtype: (types.float32, 255.0 if dtype == types.uint8 else 1.0))


def stored(value: Any, array: Array) -> Any:
    """Return a float as an element of `array`: truncated, if that holds bytes."""
    return array.dtype.type(value)


@overload(stored)
def _stored(value: Any, array: Any) -> Any:
    def as_byte(value: Any, array: Any) -> Any:
        return np.uint8(int32(value))

    def as_float(value: Any, array: Any) -> Any:
        return float32(value)

    return as_byte if array.dtype == types.uint8 else as_float


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c` in float32, rounded once wherever torch's would be."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        single = arguments[0].type
        type = ir.FunctionType(single, [single] * 3)
        return builder.call(builder.module.declare_intrinsic("llvm.fmuladd", [single], type), arguments)

    return float32(float32, float32, float32), generate


@inlined
def clamp(value: Any, low: Any, high: Any) -> Any:
    """Clamp a value but keep NaN, as torch does."""
    value = low if value < low else value
    return high if value > high else value
