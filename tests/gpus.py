"""Stand-ins for a GPU: the CUDA kernel compiled as C++, streams that run late, and fake CUDA tensors."""

import ctypes
import shutil
import subprocess
import tempfile
import weakref
from collections import deque
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import get_worker_info

from cachedata.kernels import cuda, nvrtc, threads
from cachedata.kernels.boxes import cut_out
from cachedata.kernels.cargo import Cargo
from cachedata.kernels.runner import torch_kernel
from cachedata.kernels.stages import stages
from cachedata.loader import dataloader, link
from cachedata.loader.structure import Structure

AS_CPP = """
#include <algorithm>
#include <bit>
#include <cmath>
using std::max, std::min;
#define __device__
#define __global__
#define __float_as_uint std::bit_cast<unsigned>
#define to_float16(value) std::bit_cast<unsigned short>((_Float16)(value))
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
extern "C" { int SETTINGS; }
#include "windows.cu"
extern "C" void launch(unsigned blocks, unsigned threads, Arguments *arguments) {
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) window(*arguments);
}
""".replace("SETTINGS", ", ".join(cuda.Settings._fields).upper())
POISON = 0x7F


@cache
def _library():
    if not shutil.which("g++"):
        pytest.skip("running the CUDA kernel without a GPU needs g++")
    with tempfile.TemporaryDirectory() as folder:
        flags = "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{Path(cuda.__file__).parent}", "-xc++"
        subprocess.run(["g++", *flags, "-", "-o", f"{folder}/windows.so"], input=AS_CPP.encode(), check=True)
        return ctypes.CDLL(f"{folder}/windows.so")


def emulated(settings, blocks, fields):
    """The settings are variables here, so that one compilation serves for all."""
    for name, value in settings._asdict().items():
        ctypes.c_int.in_dll(_library(), name.upper()).value = value
    _library().launch(blocks, cuda.THREADS, (ctypes.c_int64 * len(fields))(*fields))


def _launch(device, launcher, runner, images, windows):
    images, first, copy = cut_out(images, windows[0], partial(torch.empty, dtype=torch.uint8))
    copy(0, len(images))
    planned, out = stages(images, (first, *windows[1:]), runner._buffers.take)
    data = images.data.to(device)
    for stage in planned:
        cargo = Cargo()
        kernel = launcher and cuda.prepare(stage, cargo, launcher)
        kernel = kernel or torch_kernel(stage, cargo, len(images))
        cargo.data = cargo.pack(torch.empty(cargo.nbytes, dtype=torch.uint8)).to(device)
        target = data if stage.out is stage.source else torch.full_like(stage.out.data, 77, device=device)
        kernel(data, target)
        data = target
    out.data.copy_(data)
    return out, []


def launch_emulated(runner, images, windows):
    """In place of `Runner.launch`: the GPU's way through every window, ragged ones too."""
    return _launch("cpu", lambda settings: partial(emulated, settings), runner, images, windows)


def launch_on_gpu(runner, images, windows):
    stream = link.side_stream(torch.device("cuda", 0))
    with torch.cuda.stream(stream):
        return _launch(
            "cuda:0", partial(nvrtc.launcher, stream) if runner._fused else None, runner, images, windows
        )


class Stream:
    """Does its work at once if it is `eager`, and otherwise only when something waits for it."""

    def __init__(self, eager=False):
        self.queue, self.eager = deque(), eager

    def put(self, work):
        work() if self.eager else self.queue.append(work)

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        self.put(event.finish)


class Event:
    def __init__(self, stream):
        self.stream, self.done = stream, False
        stream.put(partial(setattr, self, "done", True))

    def finish(self):
        while not self.done:
            self.stream.queue.popleft()()

    synchronize = finish


class Decomposing(TorchDispatchMode):
    """In inference mode, `reshape` and its like arrive whole. This shows the operations that they run."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(
            op.name(), "CompositeImplicitAutograd"
        ):
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if op.is_view or op.namespace == "prim" or op is torch.ops.aten._unsafe_view.default:
            return op(*args, **kwargs)
        return self.handle(op, args, kwargs)


class Double(Decomposing):
    """What both stand-ins share. `uploads` has the bytes of each copy to the device."""

    free_memory = 1 << 40

    def __init__(self, monkeypatch, eager):
        super().__init__()
        self.side, self.consumer = Stream(eager), Stream()
        self.uploads, self.pageable, self.pinned = [], [], {}
        monkeypatch.setattr(link, "serves", lambda device: device == self.device)
        monkeypatch.setattr(link, "side_stream", lambda device: self.side)
        monkeypatch.setattr(link, "joined_bytes", lambda device: 1 << 25)
        monkeypatch.setattr(link, "pinned", self.pin)
        monkeypatch.setattr(dataloader, "check_device", lambda device: None)
        monkeypatch.setattr(torch.cuda, "stream", self.on_side_stream)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self.consumer)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (self.free_memory, 1 << 40))

    def pin(self, nbytes):
        assert get_worker_info() is None, "a worker uses the GPU"
        tensor = torch.full((nbytes,), POISON, dtype=torch.uint8)
        self.pinned[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    def note_upload(self, op, args, kwargs):
        assert op is torch.ops.aten._to_copy.default, f"{op} is given a tensor on the host"
        assert kwargs.get("non_blocking"), "a blocking upload"
        from_pinned = args[0].untyped_storage().data_ptr() in self.pinned
        (self.uploads if from_pinned else self.pageable).append(args[0].nbytes)


class Late(Double):
    """A device that really computes, as late as the waits allow, and spoils memory as soon as they allow.

    With `eager`, the side stream races ahead instead, and only the consumer is late.
    The host's threads never start, so gathering too happens only when it is waited for.
    """

    device = torch.device("cpu", 1)

    def __init__(self, monkeypatch, eager=False):
        super().__init__(monkeypatch, eager)
        self.memory, self.recorded = {}, set()
        self.used = self.peak = 0
        self.limit = 1 << 40
        monkeypatch.setattr(
            torch.Tensor, "clone", lambda tensor, clone=torch.Tensor.clone: self.clone(tensor, clone)
        )
        monkeypatch.setattr(threads.Crew, "submit", lambda crew, work: threads.Job(work, crew._queue))
        monkeypatch.setattr(
            nvrtc, "launcher", lambda _, s: lambda *a: self.side.put(partial(emulated, s, *a))
        )
        monkeypatch.setattr(
            torch.Tensor, "record_stream", lambda t, _: self.recorded.add(t.untyped_storage().data_ptr())
        )

    def on_side_stream(self, stream):
        assert (stream, get_worker_info()) == (self.side, None)
        return self

    def clone(self, tensor, clone):
        """Outside the side stream's block, a copy of the device's memory runs on the consumer's stream."""
        if not self.holds(tensor) or _get_current_dispatch_mode() is self:
            return clone(tensor)
        copy = self.allocate(torch.empty_like(tensor))
        self.recorded.add(copy.untyped_storage().data_ptr())
        self.consumer.put(partial(self.address(copy).copy_, self.address(tensor)))
        return copy

    def holds(self, tensor):
        return tensor.untyped_storage().data_ptr() in self.memory

    def allocate(self, like):
        nbytes = like.untyped_storage().nbytes()
        if self.used + nbytes > self.limit:
            self.synchronize()  # As torch's allocator does, for memory that streams were still using.
        if self.used + nbytes > self.limit:
            raise torch.OutOfMemoryError(f"Tried to allocate {nbytes} bytes")
        raw = np.full(nbytes + 8 - nbytes % 8, POISON, np.uint8)
        self.memory[raw.ctypes.data], self.used = raw, self.used + nbytes
        self.peak, lease = max(self.peak, self.used), raw[:]
        weakref.finalize(lease, self.free, raw, nbytes).atexit = False
        return torch.from_numpy(lease).view(like.dtype).as_strided(like.shape, like.stride()).data

    def free(self, raw, nbytes):
        """The side stream may reuse it at once, unless the consumer's stream is known to need it."""
        if raw.ctypes.data in self.recorded:
            self.consumer.put(lambda: (raw.fill(POISON), setattr(self, "used", self.used - nbytes)))
        else:
            self.used -= nbytes
            self.side.put(partial(raw.fill, POISON))

    def address(self, tensor):
        """The same memory, without keeping it allocated: all that a queued kernel has."""
        if not self.holds(tensor):
            return tensor
        raw = torch.from_numpy(self.memory[tensor.untyped_storage().data_ptr()])
        return raw.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def handle(self, op, args, kwargs):
        if not all(self.holds(x) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)):
            self.note_upload(op, args, kwargs)
        addresses = tree_map_only(torch.Tensor, self.address, (args, kwargs))
        if op._schema.is_mutable:
            self.side.put(torch.inference_mode()(lambda: op(*addresses[0], **addresses[1])))
            return kwargs.get("out", args[0])
        shapes = tree_map_only(
            torch.Tensor,
            lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"),
            args,
        )
        like = op(*shapes, **({**kwargs, "device": "meta"} if "device" in kwargs else kwargs))
        results = tree_map_only(torch.Tensor, self.allocate, like)
        if op is not torch.ops.aten.empty.memory_format:
            out = self.address(tree_leaves(results)[0])
            self.side.put(
                torch.inference_mode()(lambda: out.copy_(tree_leaves(op(*addresses[0], **addresses[1]))[0]))
            )
        return results

    def read(self, batch):
        """A copy, made on the consumer's stream. It is filled in by `synchronize`."""
        structure = Structure(batch)
        assert all(map(self.holds, structure.leaves))
        copies = [leaf.to("cpu", copy=True) for leaf in structure.leaves]
        for copy, leaf in zip(copies, structure.leaves, strict=True):
            self.consumer.put(partial(copy.copy_, self.address(leaf)))
        return structure.rebuilt(copies)

    def synchronize(self):
        self.consumer.record_event().finish()


class Real:
    """A real GPU, with the interface of `Late`. Its consumer's stream is kept busy."""

    device = torch.device("cuda", 0)

    def read(self, batch):
        structure = Structure(batch)
        assert all(leaf.device == self.device for leaf in structure.leaves)
        torch.cuda._sleep(2_000_000)
        return structure.rebuilt(leaf.to("cpu", non_blocking=True) for leaf in structure.leaves)

    def synchronize(self):
        torch.cuda.synchronize()


FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
NUMBERS = FLOATS | {torch.uint8, torch.int64}
#: The dtypes of input that each operation's CUDA kernel is known to take. Fake tensors accept any.
SUPPORTED = {
    name: dtypes
    for names, dtypes in {
        "_to_copy arange clone copy empty gather index index_put where": NUMBERS | {torch.bool},
        "abs add addcmul clamp div eq floor_divide lt minimum mul ne": NUMBERS | {torch.bool},
        "remainder rsub sub sum": NUMBERS,
        "amax amin ge gt le new_zeros ones_like roll": NUMBERS | {torch.bool},
        "cos floor log nan_to_num reciprocal round sin sqrt": FLOATS,
        "bitwise_and bitwise_xor bitwise_or __rshift cumsum scatter_add": {torch.int64, torch.bool},
        "logical_or": {torch.bool},
        "_embedding_bag_forward_only": FLOATS | {torch.int64},
    }.items()
    for name in names.split()
}


class Fake(Double):
    """CUDA tensors with no memory. Mixing devices, synchronizing and blocking copies are errors."""

    device = torch.device("cuda", 0)

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch, eager=True)
        self.fakes = FakeTensorMode(allow_non_fake_inputs=True)
        self.operations = []
        monkeypatch.setattr(nvrtc, "launcher", lambda stream, settings: None)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)

    @contextmanager
    def on_side_stream(self, stream):
        with self.fakes, self:
            yield

    def handle(self, op, args, kwargs):
        name = op.overloadpacket.__name__.rstrip("_")
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        # A Python number arrives as a tensor of no dimensions, and travels with the launch.
        if tensors and all(x.is_cpu and not x.ndim for x in tensors):
            return op(*args, **kwargs)
        if any(x.is_cpu and x.ndim for x in tensors):
            self.note_upload(op, args, kwargs)
        else:
            assert name in SUPPORTED, f"find out which dtypes {op} takes on CUDA, and whether it synchronizes"
            assert {x.dtype for x in tensors} <= SUPPORTED[name], (op, tensors)
        result = op(*args, **kwargs)
        assert all(x.is_cuda for x in tree_leaves(result)), f"{op} makes a tensor on the host"
        if name != "empty":
            self.operations.append(name)
        return result
