"""A loader's way from epoch to epoch, and the state from which another loader takes it up."""

import copy
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..errors import CacheError, CacheWarning
from ..runtime import machine, rng
from ..transforms.batch_rng import combine
from .epoch_state import EpochSeed, EpochState
from .restored_rng import RestoredRNG, restored_rng_for
from .samplers import Samplers

_VERSION = 1
StateSnapshot = dict[str, Any]


class LoaderState:
    """The loaders that frameworks rebuild from one loader share its course."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        #: That of the iterator which was last made or used.
        self.epoch_state: EpochState | None = None
        self._samplers: Samplers | None = None
        self._next = self._announced = 0
        #: Whether `set_epoch` has named the next epoch. That beats what the sampler is told.
        self._named = False
        #: A loaded state, until an epoch begins.
        self._loaded: StateSnapshot | None = None
        self._loaded_seed: int | None = None
        self._restored_rng: RestoredRNG | None = None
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
        if self.epoch_state is not None and self.epoch_state.epoch_seed is not None:
            self.epoch_state = None

    def open(self, samplers: Samplers, seed: int | None, cached: bool) -> EpochState:
        """At `iter()`."""
        samplers.listen()
        self._samplers = samplers
        unused = (
            self.epoch_state if self.epoch_state is not None and self.epoch_state.epoch_seed is None else None
        )
        epoch_state = EpochState(samplers, self._seed(seed), cached)
        epoch_state.previous, self.epoch_state = self.epoch_state, epoch_state
        if unused is not None:  # Lightning drops the first iterator of a loader that it has asked for again.
            epoch_state.told_at_first = unused.told_at_first
        epoch_state.done = samplers.take_skip()
        if self._loaded is None and not self._named:
            self._next = max(self._next, samplers.ignites_pass())
        if not self.resuming:
            self._draw(epoch_state)
        return epoch_state

    def leave(self, epoch_state: EpochState) -> None:
        """When an iterator is dropped. A look at one batch gives the state back to the epoch around it."""
        around, epoch_state.previous, epoch_state.left = epoch_state.previous, None, True
        peeked = self.epoch_state is epoch_state and epoch_state.done == epoch_state.clock.batches == 1
        if peeked and around is not None and around.epoch_seed and not (around.left or around.complete):
            self.epoch_state = around

    def begin(self, epoch_state: EpochState) -> tuple[EpochSeed, bool]:
        """At the first `next()`. Also returns whether the epoch is the rest of one."""
        state, resumes = self._loaded, self.resuming
        self._loaded, self.epoch_state, epoch_state.seed = None, epoch_state, self._seed(epoch_state.seed)
        # Lightning loads a state from an epoch that it had cut short, and then names the next.
        if state is not None and resumes and epoch_state.samplers.told <= state["told"]:
            epoch_seed = self._resume(epoch_state, state)
            following = state["next"]
        else:
            self._next += resumes
            resumes, following = False, 0
            if epoch_state.drawn is None:
                self._draw(epoch_state)
            self._align(epoch_state)
            epoch_seed = self._epoch_seed(epoch_state)
            stream = _seeded_stream(epoch_state, epoch_seed) or self._globals()
            if epoch_state.cached:
                epoch_state.order_stream = stream
            else:
                epoch_state.data_stream = stream
            epoch_state.start = epoch_state.start or self._generators(epoch_state)
        epoch_state.epoch_seed, self._announced = epoch_seed, epoch_seed.announced
        self._next, self._named = max(epoch_seed.epoch + 1, following), False
        self._warn_of_repeats(epoch_state, epoch_seed)
        return epoch_seed, resumes

    def note_start(self, epoch_state: EpochState) -> AbstractContextManager[None]:
        """For a trip whose sampler is read before it begins. Returns what to read it under."""
        epoch_state.start = self._generators(epoch_state)
        return self._globals()

    def state(self, samplers: Samplers, seed: int | None, cached: bool) -> StateSnapshot:
        if self._loaded is not None:
            return copy.deepcopy(self._loaded)
        epoch_state = self.epoch_state
        # Lightning never asks past the last batch, so its sampler stays where it is.
        if epoch_state is not None and epoch_state.complete and not cached and not epoch_state.samplers.heard:
            epoch_state.finish_order()
        if epoch_state is None or epoch_state.complete:
            epoch_state = EpochState(self._samplers or samplers, self._seed(seed), cached)
        epoch_seed, begun = (
            epoch_state.epoch_seed or self._epoch_seed(epoch_state),
            epoch_state.epoch_seed is not None,
        )
        now = None
        if epoch_seed.seed is None or (begun and not cached):
            with epoch_state.data_stream if begun and not cached else self._globals():
                now = rng.get_globals(_torch_only(epoch_state))
        start, held = epoch_state.start or (None, None)
        return {
            "version": _VERSION,
            "loader": id(self),
            **epoch_seed._asdict(),
            "next": self._next,
            "late": copy.copy(self._late),
            "drawn": epoch_state.drawn,
            "begun": begun,
            "batches": epoch_state.done,
            "beyond": sorted(epoch_state.beyond),
            "witness": epoch_state.latest_witness(),
            "rank": [machine.rank(), epoch_state.samplers.rank],
            "torch_seed": str(torch.initial_seed()),
            "globals": now and rng.packed(now),
            "held": epoch_state.samplers.states(),
            "globals_at_start": start and rng.packed(start),
            "held_at_start": copy.deepcopy(held),
        }

    def load(self, state: StateSnapshot, samplers: Samplers) -> None:
        state = copy.deepcopy(state)
        samplers.restore(state["held"])
        samplers.rewind(state["sampler_epoch"], state["told"])
        # Lightning gives the first rank's state to all. Those that are seeded apart must stay apart.
        apart = state["rank"][0] != machine.rank() and state["torch_seed"] != str(torch.initial_seed())
        follows_torch = state["globals"] and state["seed"] is None
        if apart and follows_torch:
            # Their own generators are back at the start, and would repeat epoch 0.
            with rng.fork_rng(combine(state["globals"][0], torch.initial_seed())):
                state.update(globals=rng.packed(rng.get_globals()), globals_at_start=None)
        self._loaded, self._loaded_seed = state, state["seed"]
        self._next, self._announced = state["epoch"], state["announced"]
        self._named, self._aligned, self._late = False, True, state["late"]
        self._restored_rng = (
            restored_rng_for(state["globals"], state["loader"]) if follows_torch else None
        )
        if self.epoch_state is not None and self.epoch_state.epoch_seed is None:
            self.epoch_state.drawn = self.epoch_state.start = None

    def _seed(self, own: int | None) -> int | None:
        return self._loaded_seed if own is None else int(own)

    def _draw(self, epoch_state: EpochState) -> None:
        epoch_state.drawn, generator = 0, epoch_state.samplers.generator
        # The stock loader makes this draw even when it has no use for it, and its shuffle comes after.
        if epoch_state.cached and (epoch_state.seed is None or generator is not None):
            with self._globals():
                epoch_state.drawn = rng.draw_seed(generator)

    def _align(self, epoch_state: EpochState) -> None:
        """A resumed Lightning run makes its iterator, and only then says which epoch this is."""
        if self._aligned or not epoch_state.samplers.heard:
            return
        self._aligned, told = True, epoch_state.samplers.told
        if told > epoch_state.told_at_first:
            # The first run too made these passes before its epoch 0, and counted them.
            self._late = [told, self._next]
            self._next, self._announced = told + self._next, told

    def _warn_of_repeats(self, epoch_state: EpochState, epoch_seed: EpochSeed) -> None:
        if self._warned or epoch_seed.seed is None:
            return
        if epoch_seed.branch:
            self._warned = True
            _warn(
                "This loader makes more than one pass in an epoch, and Lightning did not load its state, so "
                "its first pass may have repeated an earlier one. Later passes are fresh. To avoid that, "
                "leave seed= out, or resume from a checkpoint within an epoch."
            )
        elif (
            not epoch_state.cached
            and epoch_state.samplers.rank != "0"
            and not epoch_state.samplers.shards_alone
        ):
            self._warned = True
            _warn(
                "With seed= and this sampler, all ranks make the same random draws in a dataset that is not "
                "a CachedDataset. Wrap the whole dataset, or leave seed= out and seed torch by rank."
            )

    def _epoch_seed(self, epoch_state: EpochState) -> EpochSeed:
        epoch, announced, told = self._next, self._announced, epoch_state.samplers.told
        # Never back: a sampler that is told the same number again must not freeze the augmentation.
        if told > epoch and not self._named:
            # A resumed Lightning run draws what epoch 0 drew, and only then says which epoch this is.
            epoch, announced = told, told if told > epoch_state.told_at_first else announced
        # With several passes in an epoch, the first run has used these numbers.
        branch = self._late[0] if self._late and epoch > told + self._late[1] else 0
        return EpochSeed(
            epoch,
            announced,
            epoch_state.drawn or 0,
            epoch_state.seed,
            epoch_state.samplers.epoch,
            told,
            branch,
        )

    def _resume(self, epoch_state: EpochState, state: StateSnapshot) -> EpochSeed:
        samplers, epoch_seed = epoch_state.samplers, EpochSeed(*(state[name] for name in EpochSeed._fields))
        if state["rank"] == [machine.rank(), samplers.rank]:
            epoch_state.witness = state["witness"]
        else:
            epoch_seed = epoch_seed._replace(seed=epoch_state.seed)
        samplers.rewind(epoch_seed.sampler_epoch, epoch_seed.told)
        epoch_state.drawn, epoch_state.done, epoch_state.beyond = (
            epoch_seed.drawn,
            state["batches"],
            set(state["beyond"]),
        )
        if self._restored_rng is not None:
            self._restored_rng.torch_seed = torch.initial_seed()
        ambient = self._globals()
        start = state["globals_at_start"] and rng.unpacked(state["globals_at_start"])
        if state["held_at_start"] is not None:
            samplers.restore(state["held_at_start"])
        epoch_state.start = (start or self._generators(epoch_state)[0], samplers.states())
        epoch_state.order_stream = _seeded_stream(epoch_state, epoch_seed) or (
            rng.Stream(start) if start else ambient
        )
        if epoch_state.cached:
            return epoch_seed
        if epoch_seed.seed is None:
            epoch_state.data_stream = ambient
        elif not state["begun"]:
            epoch_state.data_stream = epoch_state.order_stream
        elif (state["seed"], state["rank"][1]) == (epoch_seed.seed, samplers.rank):
            epoch_state.data_stream = rng.Stream(rng.unpacked(state["globals"]))
        else:
            epoch_state.data_stream = rng.Stream(combine(epoch_seed.key(samplers.rank), epoch_state.done))
        epoch_state.joins_data_stream = not state["begun"]
        return epoch_seed

    def _generators(self, epoch_state: EpochState) -> tuple[tuple[Any, ...] | None, list[Any]]:
        with self._globals():
            torch_only = epoch_state.samplers.torchs_own is not None
            return rng.get_globals(
                torch_only
            ) if epoch_state.seed is None else None, epoch_state.samplers.states()

    def _globals(self) -> AbstractContextManager[None]:
        """What a loader without a seed draws from."""
        if self._restored_rng is not None and self._restored_rng.superseded():
            self._restored_rng = None
        return nullcontext() if self._restored_rng is None else self._restored_rng.stream


def check_state(state: Any) -> None:
    if not isinstance(state, dict) or not {"version", "batches", "held_at_start"} <= state.keys():
        raise CacheError(
            "This is not the state of a cachedata.DataLoader. Pass what its state_dict() returned."
        )
    if state["version"] != _VERSION:
        raise CacheError("This state was saved by a newer cachedata. Upgrade it to resume from there.")


def _seeded_stream(epoch_state: EpochState, epoch_seed: EpochSeed) -> rng.Stream | None:
    """What the sampler draws from and, where there is no cache, the dataset too."""
    samplers = epoch_state.samplers
    if (
        epoch_seed.seed is not None
        and not epoch_state.cached
        and samplers.rank != "0"
        and samplers.shards_alone
    ):
        return rng.Stream(epoch_seed.key(samplers.rank))
    return epoch_seed.shuffle(_torch_only(epoch_state))


def _warn(message: str) -> None:
    warnings.warn(message, CacheWarning, stacklevel=4)


def _torch_only(epoch_state: EpochState) -> bool:
    return epoch_state.cached and epoch_state.samplers.torchs_own is not None
