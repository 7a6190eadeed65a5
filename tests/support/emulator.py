"""The CUDA kernels, compiled as C++ and run in a process of their own under the sanitizers."""

import atexit
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from cachedata.kernels import cuda
from cachedata.kernels.param_buffer import as_bytes

SOURCES = Path(cuda.__file__).parent
MACROS = (
    *("SOURCE_BYTES", "SOURCE_PLANAR", "CHANNELS", "FILTER", "BORDER", "FINISHING"),
    *("OUT_BYTES", "OUT_PLANAR", "TO_BFLOAT16", "ROWS", "ELEMENT"),
)
FLAGS = (
    *("-std=c++20", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-Wno-unknown-pragmas"),
    *("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
    # The macros are variables here, so that one compilation serves for all.
    *(f"-D{name}=(int)macros[{index}]" for index, name in enumerate(MACROS)),
)


class Emulator:
    """An in-place op's block has `threads` threads, or with None as many as on a GPU, which is slow."""

    threads = 5

    def __init__(self, sources=SOURCES):
        if not shutil.which("g++"):
            pytest.skip("running the CUDA kernels without a GPU needs g++")
        self.folder = tempfile.TemporaryDirectory()
        self.program, self.process = f"{self.folder.name}/emulator", None
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run(["g++", *FLAGS, f"-I{sources}", source, "-o", self.program], check=True)
        atexit.register(self.folder.cleanup)
        atexit.register(self.stop)

    def launch(self, program, blocks, tensors, numbers):
        if self.process is None:
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            self.process = subprocess.Popen([self.program], **pipes)
        in_place, macros = program.name == "inplace_ops", dict(program.macros)
        assert set(macros) <= set(MACROS)
        buffers, result = [as_bytes(tensor).numpy() for tensor in tensors], 1 if in_place else 2
        request = np.zeros(7 + 16 + 32, np.int64)
        threads = self.threads if in_place and self.threads else program.threads
        request[:7] = in_place, blocks, threads, result, *map(len, buffers)
        request[7 : 7 + len(MACROS)] = [macros.get(name, 0) for name in MACROS]
        request[26 : 26 + len(numbers)] = numbers
        self.process.stdin.writelines((request, *buffers))
        self.process.stdin.flush()
        if not self.process.stdout.read(1):
            report = self.process.stderr.read().decode()
            self.stop()
            raise AssertionError(report)
        self.process.stdout.readinto(buffers[result])

    def stop(self):
        process, self.process = self.process, None
        if process:
            process.kill()  # Forked workers may hold its input open.
            process.communicate()


shared = cache(Emulator)
