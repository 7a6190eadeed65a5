"""The fastest CRC-32 that the process has. Pillow's wheels bring zlib-ng, whose is several times Python's."""

import ctypes
import zlib
from collections.abc import Callable
from functools import cache


@cache
def native_crc32() -> Callable[[int, int, int], int] | None:
    """Return a function of the checksum so far, an address and a length, or None. It releases the GIL."""
    try:
        from PIL import _imaging

        function = ctypes.CDLL(_imaging.__file__).crc32_z
    except (ImportError, OSError, AttributeError):
        return None
    function.restype, function.argtypes = ctypes.c_ulong, (ctypes.c_ulong, ctypes.c_void_p, ctypes.c_size_t)
    trial = bytes(range(251)) * 33
    return function if function(7, trial, len(trial)) == zlib.crc32(trial, 7) else None
