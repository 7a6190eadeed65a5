"""No loader at all: each core reads a byte for each element of a batch, in sequence, and writes a float32."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from .common import CORES, Setting

DIFFERS = {}


def settings(data):
    buffers = [np.ones((data.batch_size, 3, data.side, data.side), np.float32) for _ in range(CORES)]
    store = np.ones((len(data.images) // data.batch_size, buffers[0].size), np.uint8)

    def epoch(make, batches):
        def share(core):
            for number in range(core, batches, CORES):
                make(store[number % len(store)], buffers[core])

        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(share, range(CORES)))
        return [(buffers[0], None)] * batches

    # All release the GIL. memset may use string instructions, which need not read a line before writing it.
    yield Setting("convert", partial(epoch, lambda pixels, out: np.copyto(out.reshape(-1), pixels)), CORES)
    yield Setting("scan, then memset", partial(epoch, _scan_and_set), CORES)
    yield Setting("memcpy, then memset", partial(epoch, _copy_and_set), CORES)


def _scan_and_set(pixels, out):
    ctypes.memset(out.ctypes.data, int(pixels.max()), out.nbytes)


def _copy_and_set(pixels, out):
    ctypes.memmove(out.ctypes.data, pixels.ctypes.data, pixels.nbytes)
    ctypes.memset(out.ctypes.data + pixels.nbytes, 63, out.nbytes - pixels.nbytes)
