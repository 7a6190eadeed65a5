"""One field of a batch on its way through the live steps, in kernels where it can and in Python where not."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from .. import rng
from ..augment.draws import Draws
from ..augment.kinds import Kind, common_kind, kind_of
from ..augment.lowering import BadSample, Lowering
from ..augment.rule import Action, NoRule
from ..augment.rules import bind
from ..kernels.primitives import Images, Recipe, Window, common_size
from ..kernels.runner import Runner
from ..kernels.threads import Job
from ..split.steps import Step
from ..store.decode import Decoder
from ..store.layout import Form, Rows
from .packing import info_after, pack, unpack, view_stored


class Route(NamedTuple):
    """Where a field is stored, its live steps, and the random stream of each."""

    source: Form
    steps: tuple[Step, ...]
    streams: tuple[int, ...]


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
    kind: Kind | None = None
    #: Whether `images` is a kernel's output, as opposed to values packed for one.
    computed: bool = False
    #: The PIL `info` of `images`, or "stored" while it is still that of the records.
    infos: list[dict[Any, Any]] | Literal["stored"] | None = "stored"
    #: For each sample, the Border that the kernels gave it, which decides what PIL would keep of `infos`.
    borders: Any = ()


class Lowered(NamedTuple):
    """Work for the kernels, and the state that it leads to."""

    source: Images
    windows: list[Window]
    done: int
    kind: Kind
    borders: np.ndarray

    def part(self, rows: slice) -> "Lowered":
        return Lowered(
            self.source.part(rows),
            [window.part(rows) for window in self.windows],
            self.done,
            self.kind,
            self.borders[rows],
        )


@dataclass
class Lane:
    route: Route
    rows: Rows
    keys: np.ndarray
    state: Progress = field(default_factory=Progress)
    _lowered: Lowered | None = None
    _running: list[Job] = field(default_factory=list)
    #: The last kernels, while they are deferred, and what would run them here.
    _deferred: tuple[Recipe, Runner] | None = None
    #: Whether a field of the batch already holds the output.
    taken: bool = False

    @property
    def finished(self) -> bool:
        return self.state.done == len(self.route.steps)

    def part(self, rows: slice) -> "Lane":
        """Some rows of a lane that has not been launched."""
        lowered = self._lowered and self._lowered.part(rows)
        return Lane(self.route, self.rows.part(rows), self.keys[rows], Progress(), lowered)

    def lower(self, runner: Runner) -> Lowered | None:
        """Draws for as many of the next steps as have rules. Runs none of the user's code."""
        self._lowered = self._lowered or self._lower(runner)
        return self._lowered

    def launch(self, runner: Runner) -> None:
        """Starts the kernels for those steps, or defers them."""
        if lowered := self.lower(runner):
            state, self._lowered = self.state, None
            if runner.defers and self._ends_stacked(lowered):
                self._deferred = Recipe(lowered.source, lowered.windows), runner
            else:
                state.images, self._running = runner.launch(lowered.source, lowered.windows)
            state.done, state.kind, state.computed = lowered.done, lowered.kind, True
            state.borders = lowered.borders

    def recipe(self) -> Recipe | None:
        return self._deferred and self._deferred[0]

    def bytes_each(self) -> int | None:
        """A sample's mean bytes where they are most, if what is lowered ends in a stack of tensors."""
        if self._lowered is None or not self._ends_stacked(self._lowered):
            return None
        source, windows, *_ = self._lowered
        stages = [
            (windows[0].extent, source.data.dtype),
            *((window.size, window.dtype) for window in windows),
        ]
        return (
            source.channels
            * max(int(size[0] @ size[1]) * dtype.itemsize for size, dtype in stages)
            // len(source)
        )

    def _ends_stacked(self, lowered: Lowered) -> bool:
        last = lowered.done == len(self.route.steps) and lowered.kind.is_tensor
        return last and all(common_size(lowered.windows[-1].size) or (0,))

    def only_kernels_left(self, runner: Runner) -> bool:
        lowered = self.lower(runner)
        return self.finished or (lowered is not None and lowered.done == len(self.route.steps))

    def _lower(self, runner: Runner) -> Lowered | None:
        state, steps = self.state, self.route.steps
        if state.computed or (self.finished and (steps or state.values)):
            return None
        if state.values:
            self._pack(state.values, runner)
        source = (state.kind, state.images) if state.kind and state.images else None
        if source is None and state.values is None:
            source = view_stored(self.rows, self.route.source)
        if source is None:
            return None
        kind, images = source
        batch, place = Lowering(kind, images.sizes, images.planar), state.done
        while action := self._action(place, batch.kind):
            try:
                action(batch, Draws(self.keys, self.route.streams[place]))
            except BadSample as error:
                raise StepFailed(error.row, steps[place].name) from error
            place += 1
        if steps and place == state.done:
            return None
        return Lowered(images, batch.windows(), place, batch.kind, batch.borders)

    def _pack(self, values: list[Any], runner: Runner) -> None:
        """Gathers Python's values into one buffer, if they are of one kind and the next step has a rule."""
        state, kind = self.state, common_kind(values)
        if kind and self._action(state.done, kind):
            state.infos = [value.info for value in values] if kind.type == "pil" else None
            state.values, state.images, state.kind = None, pack(values, kind, runner), kind

    def stack(self, runner: Runner) -> None:
        """Moves the last Python step's tensors into a recycled buffer; `torch.stack` takes a new one."""
        state = self.state
        if (values := state.values) and (kind := common_kind(values)) and kind.is_tensor:
            state.values, state.images, state.kind = None, pack(values, kind, runner), kind
            state.computed, state.infos = True, None

    def output(self) -> Images | None:
        """The latest kernel's output, waited for."""
        if self._deferred:
            (recipe, runner), self._deferred = self._deferred, None
            self.state.images, self._running = runner.launch(*recipe)
        while self._running:
            self._running[-1].wait()
            self._running.pop()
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
                        if state.kind.type == "pil"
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
        end = None
        for row, seed in enumerate(Draws(self.keys, self.route.streams[first]).seeds()):
            rng.seed_globals(seed)
            for place in range(first, end or len(steps)):
                try:
                    values[row] = steps[place].function(values[row])
                except Exception as error:
                    raise StepFailed(row, steps[place].name) from error
                if end is None and (place + 1 == len(steps) or self._action(place + 1, kind_of(values[row]))):
                    self.state.done = end = place + 1
                    break
            yield

    def _action(self, place: int, kind: Kind | None) -> Action | None:
        try:
            return bind(self.route.steps[place].function, kind) if place < len(self.route.steps) else None
        except NoRule:
            return None
