"""Picks a GPU's kernels: the fused ones where they can do a stage and have passed their self-test."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import cast

import torch

from ...errors import CacheWarning
from ..inplace_ops import InPlaceOp, Patch
from ..param_buffer import Kernel, ParamBuffer
from ..primitives import Images
from ..runner import torch_kernel, wants_fused
from ..stages import Stage
from . import inplace_ops, nvrtc, selftest, windows
from .launch import Launcher, Program

#: Torch ops have large temporaries, so they take this many bytes of joined batches at a time, or one batch.
_TORCH_BYTES = 32 << 20


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Select a stream. `torch.cuda.stream` alone would make a context on the caller's device as it ends."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


class KernelSet:
    """The kernels of one stream. Once a fused one has failed, torch ops do everything."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._launchers: dict[Program, Launcher] = {}
        self._tested: set[tuple[object, ...]] = set()
        #: Why the fused kernels are not used.
        self.failure: str | None = None if torch.version.hip is None else "They are not made for ROCm."

    def prepare(
        self, stages: Sequence[Stage], params: ParamBuffer, batch_size: int
    ) -> list[tuple[Kernel, Images | None]]:
        """Return each kernel with the images that it needs memory for, or with None if it works in place."""
        kernels: list[tuple[Kernel, Images | None]] = []
        for (in_place, _), group in groupby(stages, lambda s: (isinstance(s.work, InPlaceOp), s.each)):
            for together in [list(group)] if in_place else [[stage] for stage in group]:
                out = None if in_place else together[0].out
                if launch := self._launcher(together):
                    kernels.append((_fused_kernel(together, params, launch), out))
                else:
                    kernels += [(torch_kernel(s, params, _at_once(s, batch_size)), out) for s in together]
        return kernels

    def _launcher(self, stages: list[Stage]) -> Launcher | None:
        if self.failure or not wants_fused():
            return None
        first = stages[0]
        in_place = isinstance(first.work, InPlaceOp)
        program = inplace_ops.program(first.source) if in_place else windows.program(first)
        if program is None:
            return None
        try:
            if program not in self._launchers:
                self._launchers[program] = nvrtc.launcher(self._stream, program)
            launch = self._launchers[program]
            if name := self._first_to_fail(program, stages, self._runner(launch)):
                self._give_up(f"The {name} kernel gives other pixels than torch does.", "Please report this")
                return None
        except torch.OutOfMemoryError:  # That is no fault of the kernel's, which is tested at its next use.
            return None
        except (ImportError, OSError) as error:
            self._give_up(str(error), "Install cuda-bindings and NVRTC for torch's CUDA version")
            return None
        except RuntimeError as error:
            self._give_up(str(error), "Run `cachedata check`, and report what it prints")
            return None
        return launch

    def _first_to_fail(self, program: Program, stages: list[Stage], run: selftest.Run) -> str | None:
        """Test each way through the program that has not been tested, and name the one that fails."""
        for stage in stages:
            if (variant := (program, *_branches(stage))) not in self._tested:
                if not selftest.agrees(stage, run):
                    return type(stage.work).__name__.lower()
                self._tested.add(variant)
        mixture = program, frozenset(type(stage.work) for stage in stages)
        if len(stages) > 1 and mixture not in self._tested:
            if not selftest.agrees_in_one_launch(stages, run):
                return "in-place"
            self._tested.add(mixture)
        return None

    def _runner(self, launch: Launcher) -> selftest.Run:
        def run(stages: Sequence[Stage]) -> torch.Tensor:
            params, device, stage = ParamBuffer(), self._stream.device, stages[0]
            kernel = _fused_kernel(stages, params, launch)
            numbers = params.pack(torch.empty(params.nbytes, dtype=torch.uint8, device="cpu"))
            with on_stream(self._stream):
                params.data, data, target = (
                    host.to(device, non_blocking=True, copy=True)
                    for host in (numbers, stage.source.data, stage.out.data)
                )
                kernel(data, target)
                result = (data if stage.out is stage.source else target).to("cpu", non_blocking=True)
                self._stream.record_event().synchronize()
            return result

        return run

    def _give_up(self, cause: str, fix: str) -> None:
        self.failure = cause
        warnings.warn(
            CacheWarning(
                f"The fused CUDA kernels cannot be used on {self._stream.device}, so batches are made with "
                "slower torch ops.",
                *cause.splitlines(),
                f"{fix}, or set CACHEDATA_KERNELS=torch to accept this.",
            ),
            stacklevel=2,
        )


def _fused_kernel(stages: Sequence[Stage], params: ParamBuffer, launch: Launcher) -> Kernel:
    if isinstance(stages[0].work, InPlaceOp):
        ops = [cast(InPlaceOp, stage.work) for stage in stages]
        return inplace_ops.prepare(stages[0].source, ops, params, launch)
    return windows.prepare(stages[0], params, launch)


def _branches(stage: Stage) -> tuple[object, ...]:
    """Return what picks a stage's way through its program. A window's is fixed when it is compiled."""
    work = stage.work
    if not isinstance(work, InPlaceOp):
        return ()
    is_noise = isinstance(work, Patch) and work.sigma > 0
    return type(work), stage.source.channels, *inplace_ops.settings(work), is_noise


def _at_once(stage: Stage, batch_size: int) -> int:
    source, _, out, each = stage
    pixels = max(1, *(int(images.sizes[0] @ images.sizes[1]) for images in (source, out)))
    as_floats = torch.float32.itemsize * source.channels * pixels
    return max(batch_size, _TORCH_BYTES * len(source) // (as_floats * each))
