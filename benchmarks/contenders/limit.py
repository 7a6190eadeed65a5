"""No loader at all: each core writes batches of float32 over a buffer of its own, and reads nothing."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from .common import CORES, Setting

DIFFERS = {}


def settings(data):
    buffers = [np.ones((data.batch_size, 3, data.side, data.side), np.float32) for _ in range(CORES)]

    def epoch(write, batches):
        def share(buffer):
            for _ in range(batches // CORES):
                write(buffer)

        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(share, buffers))
        return [(buffers[0], None)] * batches

    # Both release the GIL. memset may use string instructions, which need not read a line before writing it.
    yield Setting("vector stores", partial(epoch, lambda out: out.fill(0.3)), CORES)
    yield Setting("memset", partial(epoch, lambda out: ctypes.memset(out.ctypes.data, 63, out.nbytes)), CORES)
