"""Compiles and launches windows.cu, through the NVRTC and the bindings that torch's CUDA builds bring."""

import ctypes
import warnings
from collections.abc import Sequence
from functools import cache
from importlib import import_module, resources
from typing import Any

import torch

from ..errors import CacheError, CacheWarning
from .cuda import THREADS, Launcher, Settings


@cache
def launcher(stream: torch.cuda.Stream, settings: Settings) -> Launcher | None:
    """Launches onto `stream`, whose device must be current. None if the kernel cannot be had there."""
    if torch.version.cuda is None:  # ROCm
        return None
    try:
        driver = import_module("cuda.bindings.driver")
        image = compiled(torch.cuda.get_device_capability(stream.device), settings)
        with torch.cuda.device(stream.device):
            stream.query()  # The driver needs a current context, which any call to the runtime makes.
            module = _checked(*driver.cuModuleLoadData(image))
            function = _checked(*driver.cuModuleGetFunction(module, b"window"))
    except (ImportError, OSError, RuntimeError) as error:
        warnings.warn(
            f"The fused CUDA kernel is not available, so batches are made with slower torch ops: {error}\n"
            "Install cuda-bindings for torch's CUDA version, or set CACHEDATA_KERNELS=torch to accept this.",
            CacheWarning,
            stacklevel=2,
        )
        return None
    handle = driver.CUstream(stream.cuda_stream)

    def launch(blocks: int, fields: Sequence[int]) -> None:
        arguments = (ctypes.c_int64 * len(fields))(*fields)
        pointer = ctypes.c_void_p(ctypes.addressof(arguments))
        grid = blocks, 1, 1, THREADS, 1, 1
        _checked(*driver.cuLaunchKernel(function, *grid, 0, handle, ctypes.addressof(pointer), 0))

    return launch


@cache
def compiled(capability: tuple[int, int], settings: Settings) -> bytes:
    """Machine code for one kind of GPU. This needs no GPU."""
    nvrtc = import_module("cuda.bindings.nvrtc")
    source = resources.files(__package__).joinpath("windows.cu").read_bytes()
    program = _checked(*nvrtc.nvrtcCreateProgram(source, b"windows.cu", 0, [], []))
    try:
        options = [b"-D%s=%d" % (name.upper().encode(), value) for name, value in settings._asdict().items()]
        options.append(b"--gpu-architecture=sm_%d%d" % capability)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status.value:
            log = bytearray(_checked(*nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CacheError(f"{status.name}: {log[:-1].decode(errors='replace')}")
        image = bytearray(_checked(*nvrtc.nvrtcGetCUBINSize(program)))
        _checked(*nvrtc.nvrtcGetCUBIN(program, image))
        return bytes(image)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(status: Any, result: Any = None) -> Any:
    if status.value:
        raise CacheError(f"CUDA reports {status.name}.")
    return result
