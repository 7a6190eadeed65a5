"""One field of a batch on its way through the live steps, in kernels where it can and in Python where not."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch

from ..kernels.primitives import Images, Pass, PendingImages, Window, common_size
from ..kernels.runner import Runner
from ..records.decode import Decoder
from ..records.layout import RecordBatch, Schema
from ..runtime import rng
from ..transforms.batch_rng import BatchRNG
from ..transforms.lowering import BadSample, Lowering
from ..transforms.registry import bind
from ..transforms.rule import Action, NoRule
from ..transforms.specs import InputSpec, JointSpec, common_spec, spec_of
from ..transforms.steps import Step
from .packing import info_after, pack, unpack, view_stored
from .run import Run


class FieldPlan(NamedTuple):
    """Where a field is stored, its live steps, and the random stream of each."""

    source: Schema
    steps: tuple[Step, ...]
    streams: tuple[int, ...]
    #: Whether the value is a tuple of arguments for each step.
    spreads: bool = False
    #: The places at which it parts from other routes that had the same steps and streams until then.
    forks: tuple[int, ...] = ()


class StepFailed(Exception):
    """The error is this exception's cause."""

    def __init__(self, row: int, step: str | None) -> None:
        self.row, self.step = row, step


@dataclass
class Progress:
    """How far a lane has come. This alone crosses from a worker to the loader's process."""

    done: int = 0
    #: At most one of these two is set. With neither, the field is still in the store.
    values: list[Any] | None = None
    images: Images | None = None
    kind: InputSpec | None = None
    #: Whether `images` is a kernel's output, as opposed to values packed for one.
    computed: bool = False
    #: The PIL `info` of `images`, or "stored" while it is still that of the records.
    infos: list[dict[Any, Any]] | Literal["stored"] | None = "stored"
    #: For each sample, the Border that the kernels gave it, which decides what PIL would keep of `infos`.
    borders: Any = ()


class Lowered(NamedTuple):
    """Work for the kernels, and the state that it leads to."""

    source: Images
    passes: list[Pass]
    done: int
    kind: InputSpec
    borders: np.ndarray

    @classmethod
    def of(cls, source: Images, batch: Lowering, done: int) -> "Lowered":
        return cls(source, batch.passes(), done, batch.kind, batch.borders)

    @property
    def recipe(self) -> PendingImages:
        return PendingImages(self.source, self.passes)

    def part(self, rows: slice) -> "Lowered":
        return Lowered(
            self.source.part(rows),
            [work.part(rows) for work in self.passes],
            self.done,
            self.kind,
            self.borders[rows],
        )


@dataclass
class FieldBatch:
    route: FieldPlan
    rows: RecordBatch
    keys: np.ndarray
    state: Progress = field(default_factory=Progress)
    _lowered: Lowered | None = None
    _run: Run | None = None
    #: Whether a field of the batch already holds the output.
    _taken: bool = False

    @property
    def finished(self) -> bool:
        return self.state.done == len(self.route.steps)

    def part(self, rows: slice) -> Self:
        """Some rows of a lane that has not been launched."""
        lowered = self._lowered and self._lowered.part(rows)
        return type(self)(self.route, self.rows.part(rows), self.keys[rows], Progress(), lowered)

    def lower(self, runner: Runner) -> Lowered | None:
        """Draws for as many of the next steps as have rules. Runs none of the user's code."""
        self._lowered = self._lowered or self._lower(runner)
        return self._lowered

    def launch(self, runner: Runner) -> None:
        """Starts the kernels for those steps, or defers them."""
        if lowered := self.lower(runner):
            self.start(lowered, runner)

    def start(self, lowered: Lowered, runner: Runner) -> None:
        state, self._lowered = self.state, None
        self._run = Run(lowered.recipe, runner, runner.defers and self._ends_stacked(lowered))
        state.done, state.kind, state.computed = lowered.done, lowered.kind, True
        state.images, state.borders = None, lowered.borders

    def stacked(self) -> torch.Tensor | PendingImages | None:
        """The finished field as one batch, if the kernels make it so."""
        if self._run and (recipe := self._run.deferred):
            return recipe
        images, kind = self.output(), self.state.kind
        batch = images.stacked(images.data) if images and images.shape and kind and kind.is_tensor else None
        # One result may land in two fields, as an autoencoder's input and target. They must not share memory.
        taken, self._taken = self._taken, True
        return batch.clone() if taken and batch is not None else batch

    def bytes_each(self) -> int | None:
        """A sample's mean bytes where they are most, if what is lowered ends in a stack of tensors."""
        if self._lowered is None or not self._ends_stacked(self._lowered):
            return None
        source, windows = self._lowered.source, [p for p in self._lowered.passes if isinstance(p, Window)]
        stages = [
            (windows[0].extent, source.data.dtype),
            *((window.size, window.dtype) for window in windows),
        ]
        return (
            max(source.channels, self._lowered.kind.channels)
            * max(int(size[0] @ size[1]) * dtype.itemsize for size, dtype in stages)
            // len(source)
        )

    def _ends_stacked(self, lowered: Lowered) -> bool:
        last = lowered.done == len(self.route.steps) and lowered.kind.is_tensor
        return last and all(common_size(lowered.recipe.last_window.size) or (0,))

    def only_kernels_left(self, runner: Runner) -> bool:
        lowered = self.lower(runner)
        return self.finished or (lowered is not None and lowered.done == len(self.route.steps))

    def _lower(self, runner: Runner) -> Lowered | None:
        state, steps = self.state, self.route.steps
        if state.computed or (self.finished and (steps or state.values)):
            return None
        if state.values and not self.action(state.done, spec_of(state.values[0])):
            return None
        if (source := self.source(runner)) is None:
            return None
        kind, images = source
        batch, place = Lowering(kind, images.sizes, images.planar), state.done
        while action := self.action(place, batch.kind):
            self.apply(action, batch, place)
            place += 1
        return None if steps and place == state.done else Lowered.of(images, batch, place)

    def apply(self, action: Action, batch: Lowering, place: int) -> None:
        try:
            action(batch, BatchRNG(self.keys, self.route.streams[place]))
        except BadSample as error:
            raise StepFailed(error.row, self.route.steps[place].name) from error

    def source(self, runner: Runner) -> tuple[InputSpec, Images] | None:
        """What the next kernel would read. Python's values are put in one buffer, if they are alike."""
        state = self.state
        if (values := state.values) and (kind := common_spec(values)):
            state.infos = [value.info for value in values] if kind.type == "pil" else None
            state.values, state.images, state.kind = None, pack(values, kind, runner), kind
        if state.kind and state.images:
            return state.kind, state.images
        return view_stored(self.rows, self.route.source) if state.values is None else None

    def stack(self, runner: Runner) -> None:
        """Moves the last Python step's tensors into a recycled buffer; `torch.stack` takes a new one."""
        state = self.state
        if (values := state.values) and (kind := common_spec(values)) and kind.is_tensor:
            state.values, state.images, state.kind = None, pack(values, kind, runner), kind
            state.computed, state.infos = True, None

    def output(self) -> Images | None:
        """The latest kernel's output, waited for."""
        if self._run:
            self.state.images, self._run = self._run.output(), None
        return self.state.images if self.state.computed else None

    def values(self) -> list[Any]:
        """The field as separate samples, as far as it has come."""
        state, source = self.state, self.route.source
        if state.values is None:
            decoders = (Decoder.of_row(self.rows, row) for row in range(len(self.rows)))
            if (images := self.output()) is None or state.kind is None:
                state.values = [decoder.read(source) for decoder in decoders]
            else:
                infos = state.infos
                if infos == "stored":
                    infos = (
                        [decoder.pil_info(source) for decoder in decoders]
                        if state.kind.type == source.tag == "pil"
                        else None
                    )
                state.values = unpack(images, state.kind, list(map(info_after, infos or (), state.borders)))
            state.images, state.kind, state.computed = None, None, False
        return state.values

    def python_steps(self) -> Iterator[None]:
        """Runs the next steps as written, up to one that has a rule. Yields after each sample.

        The caller has borrowed the global generators.
        """
        values, steps, first = self.values(), self.route.steps, self.state.done
        seeds = {p: BatchRNG(self.keys, self.route.streams[p]).seeds() for p in (first, *self.route.forks)}
        end = None
        for row in range(len(values)):
            for place in range(first, end or len(steps)):
                if place in seeds:
                    rng.seed_globals(seeds[place][row])
                try:
                    values[row] = self._call(place, values[row])
                except Exception as error:
                    raise StepFailed(row, steps[place].name) from error
                if end is None and (place + 1 == len(steps) or self.action(place + 1, spec_of(values[row]))):
                    self.state.done = end = place + 1
                    break
            yield

    def _call(self, place: int, value: Any) -> Any:
        step = self.route.steps[place]
        if not self.route.spreads:
            return step.function(value)
        result = step.function(*value)
        return result if place + 1 == len(self.route.steps) else tuple(result)

    def action(self, place: int, kind: InputSpec | JointSpec | None) -> Any:
        """As `bind` gives it, or None."""
        try:
            return bind(self.route.steps[place].function, kind) if place < len(self.route.steps) else None
        except NoRule:
            return None
