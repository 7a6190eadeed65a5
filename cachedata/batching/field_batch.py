"""One field of a batch on its way through the live steps, in kernels where it can and in Python where not."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch

from ..kernels.primitives import Images, Pass, PendingImages, Window, common_size
from ..kernels.runner import Runner
from ..recording.array_tensors import settle_arrays
from ..recording.context import Recording
from ..records.decode import Decoder
from ..records.layout import RecordBatch, Schema
from ..runtime import rng
from ..transforms.batch_rng import BatchRNG
from ..transforms.batched import Batched, as_batched
from ..transforms.lowering import BadSample, Lowering
from ..transforms.registry import bind
from ..transforms.rule import Action, NoRule
from ..transforms.specs import InputSpec, Spec, common_spec, spec_of
from ..transforms.steps import Step
from . import recorded_steps
from .kernel_launch import KernelLaunch
from .packing import info_after, pack, unpack, view_stored


class FieldPlan(NamedTuple):
    """Where a field is stored, its live steps, and the random stream of each."""

    source: Schema
    steps: tuple[Step, ...]
    streams: tuple[int, ...]
    #: Whether the value is a tuple of arguments for each step, or a dict of keywords.
    spreads: bool = False
    #: The positions at which it parts from other fields that had the same steps and streams until then.
    forks: tuple[int, ...] = ()


class StepFailed(Exception):
    """A live step's failure on one row. The step's own error is this exception's cause."""

    def __init__(self, row: int, step: str | None) -> None:
        self.row, self.step = row, step


@dataclass
class FieldState:
    """How far a field has come. This alone crosses from a worker to the loader's process."""

    done: int = 0
    #: At most one of these two is set. With neither, the field is still in the store.
    values: list[Any] | None = None
    images: Images | None = None
    spec: InputSpec | None = None
    #: Whether `images` is a kernel's output, as opposed to values packed for one.
    computed: bool = False
    #: The PIL `info` of `images`, or "stored" while it is still that of the records.
    infos: list[dict[Any, Any]] | Literal["stored"] | None = "stored"
    #: For each sample, the Border that the kernels gave it, which decides what PIL would keep of `infos`.
    borders: np.ndarray | tuple[()] = ()
    #: The result of a last step that is marked `batched`, on its device, until `values` takes it apart.
    batch: torch.Tensor | None = None


class LoweredSteps(NamedTuple):
    """Work for the kernels, and the state that it leads to."""

    source: Images
    passes: list[Pass]
    done: int
    spec: InputSpec
    borders: np.ndarray

    @classmethod
    def of(cls, source: Images, batch: Lowering, done: int) -> "LoweredSteps":
        return cls(source, batch.passes(), done, batch.spec, batch.borders)

    @property
    def pending(self) -> PendingImages:
        return PendingImages(self.source, self.passes)

    def part(self, rows: slice) -> "LoweredSteps":
        passes = [work.part(rows) for work in self.passes]
        return LoweredSteps(self.source.part(rows), passes, self.done, self.spec, self.borders[rows])


@dataclass
class FieldBatch:
    plan: FieldPlan
    rows: RecordBatch
    keys: np.ndarray
    state: FieldState = field(default_factory=FieldState)
    _lowered: LoweredSteps | None = None
    _launch: KernelLaunch | None = None
    #: Whether a field of the batch already holds the output.
    _taken: bool = False

    @property
    def finished(self) -> bool:
        return self.state.done == len(self.plan.steps)

    def part(self, rows: slice) -> Self:
        """Return some rows of a field that has not been launched."""
        lowered = self._lowered and self._lowered.part(rows)
        return type(self)(self.plan, self.rows.part(rows), self.keys[rows], FieldState(), lowered)

    def lower(self, runner: Runner) -> LoweredSteps | None:
        """Draw for as many of the next steps as have rules. This runs none of the user's code."""
        self._lowered = self._lowered or self._lower(runner)
        return self._lowered

    def launch(self, runner: Runner) -> None:
        """Start the kernels of the next steps that have rules, or defer them."""
        if lowered := self.lower(runner):
            self.start(lowered, runner)

    def start(self, lowered: LoweredSteps, runner: Runner) -> None:
        state, self._lowered = self.state, None
        self._launch = KernelLaunch(lowered.pending, runner, runner.defers and self._ends_stacked(lowered))
        state.done, state.spec, state.computed = lowered.done, lowered.spec, True
        state.images, state.borders = None, lowered.borders

    def stacked(self) -> torch.Tensor | PendingImages | None:
        """Return the finished field as one batch, if the kernels make it so."""
        if self._launch and (pending := self._launch.deferred):
            return pending
        images, spec = self.output(), self.state.spec
        batch = images.stacked(images.data) if images and images.shape and spec and spec.is_tensor else None
        batch = self.state.batch if batch is None else batch
        # One result may land in two fields, as an autoencoder's input and target. They must not share memory.
        taken, self._taken = self._taken, True
        return batch.clone() if taken and batch is not None else batch

    def bytes_each(self) -> int | None:
        """Return a sample's mean bytes at their most, if what is lowered ends in a stack of tensors."""
        if self._lowered is None or not self._ends_stacked(self._lowered):
            return None
        source, windows = self._lowered.source, [p for p in self._lowered.passes if isinstance(p, Window)]
        stages = [(windows[0].extent, source.data.dtype), *((w.size, w.dtype) for w in windows)]
        plane_bytes = max(int(size[0] @ size[1]) * dtype.itemsize for size, dtype in stages)
        return max(source.channels, self._lowered.spec.channels) * plane_bytes // len(source)

    def _ends_stacked(self, lowered: LoweredSteps) -> bool:
        last = lowered.done == len(self.plan.steps) and lowered.spec.is_tensor
        return last and all(common_size(lowered.pending.last_window.size) or (0,))

    def only_kernels_left(self, runner: Runner) -> bool:
        """Return whether the kernels can finish the field, or take it to a step that is marked `batched`."""
        position = (self.lower(runner) or self.state).done
        return position == len(self.plan.steps) or self.batched_step(position) is not None

    def batched_step(self, position: int) -> Batched | None:
        return as_batched(self.plan.steps[position].function)

    def _lower(self, runner: Runner) -> LoweredSteps | None:
        state, steps = self.state, self.plan.steps
        if state.computed or (self.finished and (steps or state.values)):
            return None
        if state.values and not self.action(state.done, spec_of(state.values[0])):
            return None
        if (source := self.source(runner)) is None:
            return None
        spec, images = source
        batch, position = Lowering(spec, images.sizes, images.planar), state.done
        while action := self.action(position, batch.spec):
            self.apply(action, batch, position)
            position += 1
        return None if steps and position == state.done else LoweredSteps.of(images, batch, position)

    def apply(self, action: Action, batch: Lowering, position: int) -> None:
        try:
            action(batch, BatchRNG(self.keys, self.plan.streams[position]))
        except BadSample as error:
            raise StepFailed(error.row, self.plan.steps[position].name) from error

    def source(self, runner: Runner) -> tuple[InputSpec, Images] | None:
        """Return what the next kernel would read. Python's values go in one buffer, if they are alike."""
        state = self.state
        if (values := state.values) and (spec := common_spec(values)):
            state.infos = [value.info for value in values] if spec.type == "pil" else None
            images = recorded_steps.computed(values, spec, runner) or pack(values, spec, runner)
            state.values, state.images, state.spec = None, images, spec
        if state.spec and state.images:
            return state.spec, state.images
        return view_stored(self.rows, self.plan.source) if state.values is None else None

    def stack(self, runner: Runner) -> None:
        """Move the last Python step's tensors into a recycled buffer; `torch.stack` takes a new one."""
        state = self.state
        if (values := state.values) and (spec := common_spec(values)) and spec.is_tensor:
            state.values, state.images, state.spec = None, pack(values, spec, runner), spec
            state.computed, state.infos = True, None

    def output(self) -> Images | None:
        """Wait for the latest kernel, and return its output."""
        if self._launch:
            self.state.images, self._launch = self._launch.output(), None
        return self.state.images if self.state.computed else None

    def values(self, recording: Recording | None = None) -> list[Any]:
        """Return the field as separate samples, as far as it has come. A `recording` gets stand-ins."""
        state, source = self.state, self.plan.source
        if state.batch is not None:
            state.values, state.batch = list(state.batch.cpu()), None
        if state.values is None:
            decoders = (Decoder.of_row(self.rows, row) for row in range(len(self.rows)))
            if (images := self.output()) is None or state.spec is None:
                if recording:
                    within = recorded_steps.RecordingDecoder.within
                    decoders = (within(recording, self.rows, row) for row in range(len(self.rows)))
                state.values = [decoder.read(source) for decoder in decoders]
            else:
                if (kept := state.infos) == "stored":
                    is_pil = state.spec.type == source.tag == "pil"
                    kept = [decoder.pil_info(source) for decoder in decoders] if is_pil else None
                infos = list(map(info_after, kept or (), state.borders))
                if recording and recorded_steps.is_worth_recording(images, state.spec):
                    state.values = recorded_steps.stand_ins(recording, images, infos)
                else:
                    state.values = unpack(images, state.spec, infos)
            state.images, state.spec, state.computed = None, None, False
        return state.values

    def python_steps(self, recording: Recording) -> Iterator[None]:
        """Run the next steps as written, up to one that has a rule. Yield after each sample.

        The caller has an exclusive turn, and is inside `fork_rng`.
        """
        values, steps, first = self.values(recording), self.plan.steps, self.state.done
        seeds = {p: BatchRNG(self.keys, self.plan.streams[p]).seeds() for p in (first, *self.plan.forks)}
        end = None
        for row in range(len(values)):
            for position in range(first, end or len(steps)):
                if position in seeds:
                    rng.seed_globals(seeds[position][row])
                try:
                    values[row] = recording.run(self._call, position, values[row])
                except Exception as error:
                    raise StepFailed(row, steps[position].name) from error
                settle_arrays(recording)
                if end is None and (
                    position + 1 == len(steps)
                    or self.batched_step(position + 1)
                    or self.action(position + 1, spec_of(values[row]))
                ):
                    self.state.done = end = position + 1
                    break
            yield

    def _call(self, position: int, value: Any) -> Any:
        step = self.plan.steps[position]
        if not self.plan.spreads:
            return step.function(value)
        result = step.function(*value)
        return result if position + 1 == len(self.plan.steps) else tuple(result)

    def action(self, position: int, spec: Spec | None) -> Action | None:
        """Return what the step at `position` does to a batch, or None if there is none or no rule fits."""
        try:
            return bind(self.plan.steps[position].function, spec) if position < len(self.plan.steps) else None
        except NoRule:
            return None
