"""Compiles and launches the kernels, through the NVRTC and the bindings that torch's CUDA builds bring.

The sources include no header but their own, so no toolkit is needed.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from importlib import import_module, resources
from typing import Any, NamedTuple

import torch

from ...errors import CacheError
from .launch import Launcher, Program


class Compiled(NamedTuple):
    #: Machine code, or PTX for the driver to compile.
    image: bytes
    #: With machine code, it has the registers and the spills.
    log: str


def launcher(stream: torch.cuda.Stream, program: Program) -> Launcher:
    """Return a function that launches the program onto `stream`, whose device must be current by then.

    Raises:
        ImportError, OSError, RuntimeError: The kernel cannot be had on that device.
    """
    driver = import_module("cuda.bindings.driver")
    image = compiled(torch.cuda.get_device_capability(stream.device), program).image
    with torch.cuda.device(stream.device):
        stream.query()  # The driver needs a current context, which any call to the runtime makes.
        module = _checked(*driver.cuModuleLoadData(image))
        function = _checked(*driver.cuModuleGetFunction(module, program.name.encode()))
    handle = driver.CUstream(stream.cuda_stream)

    def launch(blocks: int, tensors: Sequence[torch.Tensor], numbers: Sequence[int]) -> None:
        fields = [*(tensor.data_ptr() for tensor in tensors), *numbers]
        arguments = (ctypes.c_int64 * len(fields))(*fields)
        pointer = ctypes.c_void_p(ctypes.addressof(arguments))
        grid = blocks, 1, 1, program.threads, 1, 1
        _checked(*driver.cuLaunchKernel(function, *grid, 0, handle, ctypes.addressof(pointer), 0))

    return launch


@cache
def compiled(capability: tuple[int, int], program: Program) -> Compiled:
    """Compile for a GPU, or to PTX for an earlier one if NVRTC does not know it. This needs no GPU."""
    nvrtc = import_module("cuda.bindings.nvrtc")
    wanted, known = 10 * capability[0] + capability[1], _checked(*nvrtc.nvrtcGetSupportedArchs())
    if wanted < min(known):
        raise CacheError(f"This GPU (sm_{wanted}) is older than any that torch's NVRTC compiles for.")
    nearest = max(architecture for architecture in known if architecture <= wanted)
    options = [
        f"--gpu-architecture={'sm' if nearest == wanted else 'compute'}_{nearest}",
        f"--fmad={str(program.contracts).lower()}",
        "--std=c++17",
        "--device-as-default-execution-space",
        "--ptxas-options=--verbose",
        *(f"-D{name}={value:d}" for name, value in program.macros),
    ]
    folder, name = resources.files(__package__), f"{program.name}.cu"
    headers = {
        file.name.encode(): file.read_bytes() for file in folder.iterdir() if file.name.endswith(".cuh")
    }
    source = folder.joinpath(name).read_bytes()
    handle = _checked(
        *nvrtc.nvrtcCreateProgram(source, name.encode(), len(headers), [*headers.values()], [*headers])
    )

    def output(kind: str) -> bytes:
        buffer = bytearray(_checked(*getattr(nvrtc, f"nvrtcGet{kind}Size")(handle)))
        _checked(*getattr(nvrtc, f"nvrtcGet{kind}")(handle, buffer))
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), [option.encode() for option in options])
        log = output("ProgramLog").replace(b"\0", b"").decode(errors="replace")
        if status.value:
            raise CacheError(f"{status.name}: {log}")
        return Compiled(output("CUBIN" if nearest == wanted else "PTX"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _checked(status: Any, result: Any = None) -> Any:
    if status.value:
        raise CacheError(f"CUDA reports {status.name}.")
    return result
