"""Substitutes for a GPU: the CUDA kernels compiled as C++, streams that run late, and fake CUDA tensors."""

import weakref
from collections import deque
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import get_worker_info

from cachedata.kernels import threads
from cachedata.kernels.boxes import cut_out
from cachedata.kernels.cuda import kernel_set, nvrtc, selftest
from cachedata.kernels.param_buffer import ParamBuffer
from cachedata.kernels.stages import stages
from cachedata.loader import dataloader, streams
from cachedata.loader.movable import movable_parts
from tests.support import emulator

POISON = 0x7F


def run_passes(device, kernels, runner, images, passes):
    images, first, copy = cut_out(images, passes[0], partial(torch.empty, dtype=torch.uint8))
    copy(0, len(images))
    planned, out = stages(images, (first, *passes[1:]), runner._buffers.take)
    data, params = images.data.to(device), ParamBuffer()
    prepared = kernels.prepare(planned, params, len(images))
    params.data = params.pack(torch.empty(params.nbytes, dtype=torch.uint8)).to(device)
    for kernel, made in prepared:
        target = data if made is None else torch.full_like(made.data, 77, device=device)
        kernel(data, target)
        data = target
    out.data.copy_(data)
    return out, []


@contextmanager
def emulating(using=None):
    """Yield a KernelSet whose device is the CPU, and whose fused kernels run in an emulator."""
    launch = (using or emulator.shared()).launch
    with (
        patch.object(nvrtc, "launcher", lambda stream, program: partial(launch, program)),
        patch.object(kernel_set, "on_stream", nullcontext),
    ):
        yield kernel_set.KernelSet(Stream(eager=True))


_SELF_TESTED = set()


def launch_emulated(runner, images, passes):
    """Replace `Runner.launch` with the GPU's version of every pass, for ragged images too."""
    with emulating() as kernels:
        kernels._tested = _SELF_TESTED
        return run_passes("cpu", kernels, runner, images, passes)


def launch_on_gpu(runner, images, passes):
    kernels = streams.kernel_set(Real.device)
    with kernel_set.on_stream(streams.side_stream(Real.device)):
        result = run_passes(Real.device, kernels, runner, images, passes)
    assert kernels.failure is None
    return result


class Stream:
    """A stream that works at once if it is `eager`, and otherwise only when something waits for it."""

    def __init__(self, eager=False, device="cpu"):
        self.queue, self.eager, self.device = deque(), eager, device

    def put(self, work):
        if self.eager:
            work()
        else:
            self.queue.append(work)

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
    """A mode that shows what `reshape` and its like run. In inference mode they arrive whole."""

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
    """The base of both substitutes. `uploads` has the bytes of each copy to the device.

    The kernels' self-test is left out, since it needs the results at once.
    """

    free_memory = 1 << 40

    def __init__(self, monkeypatch, eager):
        super().__init__()
        self.side, self.consumer = Stream(eager, self.device), Stream()
        self.selected = []
        self.uploads, self.pageable, self.pinned = [], [], {}
        monkeypatch.setattr(streams, "serves", lambda device: device == self.device)
        monkeypatch.setattr(streams, "side_stream", lambda device: self.side)
        kernels = kernel_set.KernelSet(self.side)
        monkeypatch.setattr(streams, "kernel_set", lambda device: kernels)
        monkeypatch.setattr(selftest, "agrees", lambda stage, run: True)
        monkeypatch.setattr(selftest, "agrees_in_one_launch", lambda stage, run: True)
        monkeypatch.setattr(nvrtc, "launcher", lambda stream, program: partial(self.launch, program))
        monkeypatch.setattr(torch.cuda, "device", self.select)
        monkeypatch.setattr(streams, "joined_bytes", lambda device: 1 << 25)
        monkeypatch.setattr(streams, "pinned", self.pin)
        monkeypatch.setattr(dataloader, "check_device", lambda device: None)
        monkeypatch.setattr(torch.cuda, "stream", self.on_side_stream)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self.consumer)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (self.free_memory, 1 << 40))

    @contextmanager
    def select(self, device):
        self.selected.append(device)
        try:
            yield
        finally:
            self.selected.pop()

    def pin(self, nbytes, device):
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
        monkeypatch.setattr(threads.ThreadPool, "submit", lambda pool, work: threads.Job(work, pool._queue))
        monkeypatch.setattr(
            torch.Tensor, "record_stream", lambda t, _: self.recorded.add(t.untyped_storage().data_ptr())
        )

    def on_side_stream(self, stream):
        assert (stream, get_worker_info()) == (self.side, None)
        assert self.selected[-1:] == [self.device], "leaving the stream would make a context on another GPU"
        return self

    def launch(self, program, blocks, tensors, numbers):
        assert all(map(self.holds, tensors))
        with _disable_current_modes():
            addresses = list(map(self.address, tensors))

        def run():
            with _disable_current_modes():
                emulator.shared().launch(program, blocks, addresses, numbers)

        self.side.put(run)

    def clone(self, tensor, clone):
        """Copy a tensor. Outside the side stream's block, the device does so on the consumer's stream."""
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
        """Let the side stream reuse memory at once, unless the consumer's stream is known to need it."""
        if raw.ctypes.data in self.recorded:
            self.consumer.put(lambda: (raw.fill(POISON), setattr(self, "used", self.used - nbytes)))
        else:
            self.used -= nbytes
            self.side.put(partial(raw.fill, POISON))

    def address(self, tensor):
        """Return the same memory, without keeping it allocated: all that a queued kernel has."""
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
        """Return a copy, made on the consumer's stream. It is filled in by `synchronize`."""
        tree = movable_parts(batch)
        assert all(map(self.holds, tree.leaves))
        copies = [leaf.to("cpu", copy=True) for leaf in tree.leaves]
        for copy, leaf in zip(copies, tree.leaves, strict=True):
            self.consumer.put(partial(copy.copy_, self.address(leaf)))
        return tree.unflatten(copies)

    def synchronize(self):
        self.consumer.record_event().finish()


class Real:
    """A real GPU, with the interface of `Late`. Its consumer's stream is kept busy."""

    device = torch.device("cuda", 0)

    def read(self, batch):
        tree = movable_parts(batch)
        assert all(leaf.device == self.device for leaf in tree.leaves)
        torch.cuda._sleep(2_000_000)
        return tree.unflatten(leaf.to("cpu", non_blocking=True) for leaf in tree.leaves)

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
        "neg remainder rsub sub sum": NUMBERS,
        "amax aminmax any ge gt le new_zeros": NUMBERS | {torch.bool},
        "addcdiv avg_pool2d cos floor log nan_to_num reciprocal round sin sqrt": FLOATS,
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
        if not torch.backends.cuda.is_built() or torch.__version__ < "2.11":
            pytest.skip("needs a recent build of torch with CUDA")
        super().__init__(monkeypatch, eager=True)
        self.fakes = FakeTensorMode(allow_non_fake_inputs=True)
        self.operations = []
        monkeypatch.setenv("CACHEDATA_KERNELS", "torch")
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)

    @contextmanager
    def on_side_stream(self, stream):
        with self.fakes, self:
            yield

    def launch(self, program, blocks, tensors, numbers):
        assert all(tensor.is_cuda for tensor in tensors)
        self.operations.append(program.name)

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
