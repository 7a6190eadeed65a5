"""Computes the checksums of records where they lie, without copying them."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from torch.utils.data import get_worker_info

from ..records.layout import ALIGN
from ..runtime import machine
from ..runtime.platform.crc import native_crc32
from .backends.protocol import Fetched

#: Below this many bytes, calling the native function costs more than it saves.
_NATIVE_BYTES = 2048
_BYTES_FOR_A_THREAD = 2 << 20
_MOST_THREADS = 8


def checksums_of(fetched: Fetched, lengths: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the CRC-32 that these rows had as whole records. Their headers have been checked."""
    parts = _parts(fetched, lengths, rows)
    most = min(int(parts[:, :, 1].sum()) // _BYTES_FOR_A_THREAD, len(rows), _MOST_THREADS)
    if most < 2 or get_worker_info() is not None or (threads := min(most, machine.cores())) < 2:
        return _checksums(fetched.data, parts)
    with ThreadPoolExecutor(threads, "cachedata-checksums") as pool:
        shares = pool.map(partial(_checksums, fetched.data), np.array_split(parts, threads, axis=1))
        return np.concatenate(list(shares))


def _parts(fetched: Fetched, lengths: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return [part, row, 3]: what is in the record, with each payload that left it put back in between."""
    starts, words = fetched.starts[rows], fetched.data.view(np.int64)
    parts, done, moved = [], np.zeros_like(starts), 0
    for word, (addresses, nbytes) in sorted(fetched.apart.items()):
        gap, padding = words[starts // ALIGN + word] - moved, -nbytes % ALIGN
        parts += [(starts + done, gap - done, 0), (addresses[rows], nbytes, padding)]
        done, moved = gap, moved + nbytes + padding
    parts.append((starts + done, lengths[rows] - done, 0))
    return np.stack([np.stack(np.broadcast_arrays(*part), axis=1) for part in parts])


def _checksums(data: np.ndarray, parts: np.ndarray) -> np.ndarray:
    view, address, native = data.data, data.ctypes.data, native_crc32()
    sums = [0] * parts.shape[1]
    for part in parts:
        for row, (start, length, zeros) in enumerate(zip(*part.T.tolist(), strict=True)):
            if native and length >= _NATIVE_BYTES and 0 <= start <= len(view) - length:
                sums[row] = native(sums[row], address + start, length)
            elif length:
                sums[row] = zlib.crc32(view[start : start + length], sums[row])
            if zeros:
                sums[row] = zlib.crc32(bytes(zeros), sums[row])
    return np.array(sums, np.uint32)
