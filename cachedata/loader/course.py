"""A loader's way from epoch to epoch, and the state from which another loader takes it up."""

import copy
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from .. import machine, rng
from ..augment.draws import combine
from ..errors import CacheError, CacheWarning
from .samplers import Samplers
from .stand_in import StandIn, stand_in_for
from .trip import Origin, Trip

_VERSION = 1
State = dict[str, Any]


class Course:
    """The loaders that frameworks rebuild from one loader share its course."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        #: That of the iterator which was last made or used.
        self.trip: Trip | None = None
        self._samplers: Samplers | None = None
        self._next = self._announced = 0
        #: Whether `set_epoch` has named the next epoch. That beats what the sampler is told.
        self._named = False
        #: A loaded state, until an epoch begins.
        self._loaded: State | None = None
        self._loaded_seed: int | None = None
        self._stand_in: StandIn | None = None
        #: Whether the count has met Lightning's, or has been set.
        self._aligned = False
        #: If Lightning began at a later epoch and loaded no state: that epoch, and the passes made before.
        self._late: list[int] | None = None
        self._warned = False

    @property
    def resuming(self) -> bool:
        return self._loaded is not None and self._loaded["drawn"] is not None

    def set_epoch(self, epoch: int, samplers: Samplers) -> None:
        samplers.set_epoch(epoch)
        if self._loaded is not None and self.resuming and self._loaded["epoch"] == epoch:
            self._loaded["told"] = samplers.told
            return
        if self._loaded is not None and not self._loaded["begun"] and self._loaded["epoch"] == epoch + 1:
            _warn(
                f"The loaded state was saved after the last batch of epoch {epoch}, so set_epoch({epoch}) "
                'repeats that epoch. Start your loop at state["epoch"].'
            )
        self._next = self._announced = int(epoch)
        self._loaded, self._late = None, None
        self._named = self._aligned = True
        if self.trip is not None and self.trip.origin is not None:
            self.trip = None

    def open(self, samplers: Samplers, seed: int | None, cached: bool) -> Trip:
        """At `iter()`."""
        samplers.listen()
        self._samplers = samplers
        unused = self.trip if self.trip is not None and self.trip.origin is None else None
        trip = Trip(samplers, self._seed(seed), cached)
        trip.previous, self.trip = self.trip, trip
        if unused is not None:  # Lightning drops the first iterator of a loader that it has asked for again.
            trip.told_at_first = unused.told_at_first
        trip.done = samplers.take_skip()
        if self._loaded is None and not self._named:
            self._next = max(self._next, samplers.ignites_pass())
        if not self.resuming:
            self._draw(trip)
        return trip

    def leave(self, trip: Trip) -> None:
        """When an iterator is dropped. A look at one batch gives the state back to the epoch around it."""
        around, trip.previous, trip.left = trip.previous, None, True
        peeked = self.trip is trip and trip.done == trip.clock.batches == 1
        if peeked and around is not None and around.origin and not (around.left or around.complete):
            self.trip = around

    def begin(self, trip: Trip) -> tuple[Origin, bool]:
        """At the first `next()`. Also returns whether the epoch is the rest of one."""
        state, resumes = self._loaded, self.resuming
        self._loaded, self.trip, trip.seed = None, trip, self._seed(trip.seed)
        # Lightning loads a state from an epoch that it had cut short, and then names the next.
        if state is not None and resumes and trip.samplers.told <= state["told"]:
            origin = self._resume(trip, state)
            following = state.get("next", 0)
        else:
            self._next += resumes
            resumes, following = False, 0
            if trip.drawn is None:
                self._draw(trip)
            self._align(trip)
            origin = self._origin(trip)
            stream = _seeded_stream(trip, origin) or self._globals()
            if trip.cached:
                trip.order_stream = stream
            else:
                trip.data_stream = stream
            trip.start = trip.start or self._generators(trip)
        trip.origin, self._announced = origin, origin.announced
        self._next, self._named = max(origin.epoch + 1, following), False
        self._warn_of_repeats(trip, origin)
        return origin, resumes

    def note_start(self, trip: Trip) -> AbstractContextManager[None]:
        """For a trip whose sampler is read before it begins. Returns what to read it under."""
        trip.start = self._generators(trip)
        return self._globals()

    def state(self, samplers: Samplers, seed: int | None, cached: bool) -> State:
        if self._loaded is not None:
            return copy.deepcopy(self._loaded)
        trip = self.trip
        # Lightning never asks past the last batch, so its sampler stays where it is.
        if trip is not None and trip.complete and not cached and not trip.samplers.heard:
            trip.finish_order()
        if trip is None or trip.complete:
            trip = Trip(self._samplers or samplers, self._seed(seed), cached)
        origin, begun = trip.origin or self._origin(trip), trip.origin is not None
        now = None
        if origin.seed is None or (begun and not cached):
            with trip.data_stream if begun and not cached else self._globals():
                now = rng.get_globals(_torch_only(trip))
        start, held = trip.start or (None, None)
        return {
            "version": _VERSION,
            "loader": id(self),
            **origin._asdict(),
            "next": self._next,
            "late": copy.copy(self._late),
            "drawn": trip.drawn,
            "begun": begun,
            "batches": trip.done,
            "beyond": sorted(trip.beyond),
            "witness": trip.latest_witness(),
            "rank": [machine.rank(), trip.samplers.rank],
            "torch_seed": str(torch.initial_seed()),
            "globals": now and rng.packed(now),
            "held": trip.samplers.states(),
            "globals_at_start": start and rng.packed(start),
            "held_at_start": copy.deepcopy(held),
        }

    def load(self, state: State, samplers: Samplers) -> None:
        state = copy.deepcopy(state)
        state.setdefault("branch", 0)
        samplers.restore(state["held"])
        samplers.rewind(state["sampler_epoch"], state["told"])
        # Lightning gives the first rank's state to all. Those that are seeded apart must stay apart.
        apart = state["rank"][0] != machine.rank() and state["torch_seed"] != str(torch.initial_seed())
        follows_torch = state["globals"] and state["seed"] is None
        if apart and follows_torch:
            # Their own generators are back at the start, and would repeat epoch 0.
            with rng.borrowed(combine(state["globals"][0], torch.initial_seed())):
                state.update(globals=rng.packed(rng.get_globals()), globals_at_start=None)
        self._loaded, self._loaded_seed = state, state["seed"]
        self._next, self._announced = state["epoch"], state["announced"]
        self._named, self._aligned, self._late = False, True, state.get("late")
        self._stand_in = stand_in_for(state["globals"], state.get("loader")) if follows_torch else None
        if self.trip is not None and self.trip.origin is None:
            self.trip.drawn = self.trip.start = None

    def _seed(self, own: int | None) -> int | None:
        return self._loaded_seed if own is None else int(own)

    def _draw(self, trip: Trip) -> None:
        trip.drawn, generator = 0, trip.samplers.generator
        # The stock loader makes this draw even when it has no use for it, and its shuffle comes after.
        if trip.cached and (trip.seed is None or generator is not None):
            with self._globals():
                trip.drawn = rng.draw_seed(generator)

    def _align(self, trip: Trip) -> None:
        """A resumed Lightning run makes its iterator, and only then says which epoch this is."""
        if self._aligned or not trip.samplers.heard:
            return
        self._aligned, told = True, trip.samplers.told
        if told > trip.told_at_first:
            # The first run too made these passes before its epoch 0, and counted them.
            self._late = [told, self._next]
            self._next, self._announced = told + self._next, told

    def _warn_of_repeats(self, trip: Trip, origin: Origin) -> None:
        if self._warned or origin.seed is None:
            return
        if origin.branch:
            self._warned = True
            _warn(
                "This loader makes more than one pass in an epoch, and Lightning did not load its state, so "
                "its first pass may have repeated an earlier one. Later passes are fresh. To avoid that, "
                "leave seed= out, or resume from a checkpoint within an epoch."
            )
        elif not trip.cached and trip.samplers.rank != "0" and not trip.samplers.shards_alone:
            self._warned = True
            _warn(
                "With seed= and this sampler, all ranks make the same random draws in a dataset that is not "
                "a CachedDataset. Wrap the whole dataset, or leave seed= out and seed torch by rank."
            )

    def _origin(self, trip: Trip) -> Origin:
        epoch, announced, told = self._next, self._announced, trip.samplers.told
        # Never back: a sampler that is told the same number again must not freeze the augmentation.
        if told > epoch and not self._named:
            # A resumed Lightning run draws what epoch 0 drew, and only then says which epoch this is.
            epoch, announced = told, told if told > trip.told_at_first else announced
        # With several passes in an epoch, the first run has used these numbers.
        branch = self._late[0] if self._late and epoch > told + self._late[1] else 0
        return Origin(epoch, announced, trip.drawn or 0, trip.seed, trip.samplers.epoch, told, branch)

    def _resume(self, trip: Trip, state: State) -> Origin:
        samplers, origin = trip.samplers, Origin(*(state[name] for name in Origin._fields))
        if state["rank"] == [machine.rank(), samplers.rank]:
            trip.witness = state["witness"]
        else:
            origin = origin._replace(seed=trip.seed)
        samplers.rewind(origin.sampler_epoch, origin.told)
        trip.drawn, trip.done, trip.beyond = origin.drawn, state["batches"], set(state["beyond"])
        if self._stand_in is not None:
            self._stand_in.torch_seed = torch.initial_seed()
        ambient = self._globals()
        start = state["globals_at_start"] and rng.unpacked(state["globals_at_start"])
        if state["held_at_start"] is not None:
            samplers.restore(state["held_at_start"])
        trip.start = (start or self._generators(trip)[0], samplers.states())
        trip.order_stream = _seeded_stream(trip, origin) or (rng.Stream(start) if start else ambient)
        if trip.cached:
            return origin
        if origin.seed is None:
            trip.data_stream = ambient
        elif not state["begun"]:
            trip.data_stream = trip.order_stream
        elif (state["seed"], state["rank"][1]) == (origin.seed, samplers.rank):
            trip.data_stream = rng.Stream(rng.unpacked(state["globals"]))
        else:
            trip.data_stream = rng.Stream(combine(origin.key(samplers.rank), trip.done))
        trip.joins_data_stream = not state["begun"]
        return origin

    def _generators(self, trip: Trip) -> tuple[tuple[Any, ...] | None, list[Any]]:
        with self._globals():
            torch_only = trip.samplers.torchs_own is not None
            return rng.get_globals(torch_only) if trip.seed is None else None, trip.samplers.states()

    def _globals(self) -> AbstractContextManager[None]:
        """What a loader without a seed draws from."""
        if self._stand_in is not None and self._stand_in.superseded():
            self._stand_in = None
        return nullcontext() if self._stand_in is None else self._stand_in.stream


def check_state(state: Any) -> None:
    if not isinstance(state, dict) or not {"version", "batches", "held_at_start"} <= state.keys():
        raise CacheError(
            "This is not the state of a cachedata.DataLoader. Pass what its state_dict() returned."
        )
    if state["version"] != _VERSION:
        raise CacheError("This state was saved by a newer cachedata. Upgrade it to resume from there.")


def _seeded_stream(trip: Trip, origin: Origin) -> rng.Stream | None:
    """What the sampler draws from and, where there is no cache, the dataset too."""
    samplers = trip.samplers
    if origin.seed is not None and not trip.cached and samplers.rank != "0" and samplers.shards_alone:
        return rng.Stream(origin.key(samplers.rank))
    return origin.shuffle(_torch_only(trip))


def _warn(message: str) -> None:
    warnings.warn(message, CacheWarning, stacklevel=4)


def _torch_only(trip: Trip) -> bool:
    return trip.cached and trip.samplers.torchs_own is not None
