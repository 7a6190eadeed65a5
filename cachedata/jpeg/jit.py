"""Names the codec's loops by the files that they share, of which numba's disk cache would miss a change."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..kernels.cpu import jit

_SHARED = "layout.py", "vectors.py", "writing.py"
_CHECKSUM = zlib.crc32(b"".join((Path(__file__).parent / name).read_bytes() for name in _SHARED))


def entry_point(loop: Callable[..., Any]) -> Callable[..., Any]:
    loop.__qualname__ += f"_{_CHECKSUM:08x}"
    return jit.entry_point(loop)
