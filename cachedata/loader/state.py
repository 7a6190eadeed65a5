"""A loader's epoch number, and the `state_dict` from which another loader resumes."""

import copy
import warnings
from typing import Any

from ..errors import CacheError, CacheWarning
from ..runtime import machine, rng
from ..transforms.batch_rng import combine
from . import frameworks
from .epoch_state import EpochSeed, EpochState, StateDict
from .restored_rng import GlobalRNG
from .samplers import Samplers

_VERSION = 1


class LoaderState:
    """What lasts from epoch to epoch. The loaders that frameworks rebuild from one loader share it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        #: The epoch of the iterator that was last made or used.
        self._current: EpochState | None = None
        self._samplers: Samplers | None = None
        self._next = self._announced = 0
        #: Whether `set_epoch` has named the next epoch. That beats what the sampler is told.
        self._named = False
        #: A loaded state, until an epoch begins.
        self._loaded: StateDict | None = None
        self._loaded_seed: int | None = None
        self._global_rng, self._lightning = GlobalRNG(), frameworks.LightningStart()
        self._warned = False
        #: The `prefetch_factor` of a loader without workers.
        self.batches_ahead: int | None = None

    @property
    def to_resume(self) -> StateDict | None:
        """The loaded state, if it was saved after its epoch's `iter()`."""
        return self._loaded if self._loaded and self._loaded["drawn"] is not None else None

    @property
    def resumes_uncached(self) -> bool:
        """Whether the loaded state is from an epoch of torch's own iterator, which draws another order."""
        if not (state := self.to_resume):
            return False
        return not state["drawn"] if state["seed"] is None else bool(state["globals"])

    def set_dataset(self, dataset: Any) -> None:
        self.dataset = dataset

    def set_epoch(self, number: int, samplers: Samplers) -> None:
        samplers.set_epoch(number)
        if (state := self.to_resume) and state["epoch"] == number:
            state["told"] = samplers.told
            return
        if self._loaded and not self._loaded["begun"] and self._loaded["epoch"] == number + 1:
            _warn(
                f"The loaded state was saved after the last batch of epoch {number}, so set_epoch({number}) "
                'repeats that epoch. Start your loop at state["epoch"].'
            )
        self._next = self._announced = int(number)
        self._loaded, self._named, self._lightning = None, True, frameworks.LightningStart(aligned=True)
        if self._current and self._current.begun:
            self._current = None

    def open(self, samplers: Samplers, seed: int | None, cached: bool) -> EpochState:
        """Make the state of an epoch, at `iter()`."""
        frameworks.record_epochs(samplers.sampler)
        self._samplers, skip = samplers, frameworks.take_ignite_skip(samplers.order)
        self._current = EpochState(samplers, self._seed(seed), cached, self._global_rng, self._current, skip)
        if self._loaded is None and not self._named:
            self._next = max(self._next, frameworks.ignite_passes(samplers.order))
        if not self.to_resume:
            self._current.draw()
        return self._current

    def begin(self, epoch: EpochState) -> EpochSeed:
        """Number the epoch, or resume the loaded one, at the first `next()`. Ctrl-C may have it repeated."""
        state, samplers, told = self.to_resume, epoch.samplers, epoch.samplers.told
        self._current = epoch
        epoch.set_default_seed(self._loaded_seed)
        if epoch.epoch_seed is not None:
            epoch_seed, following = epoch.epoch_seed, state["next"] if state else self._next
        elif state and told <= state["told"]:
            epoch_seed, following = epoch.resume(state), state["next"]
        else:
            if state:  # Lightning loads a state from an epoch that it had cut short, and then tells the next.
                self._next += 1
            epoch.draw()
            if samplers.told_by_lightning and self._lightning.align(told, epoch.told_at_iter, self._next):
                # The first run too made these passes before its epoch 0, and counted them.
                self._next, self._announced = told + self._next, told
            epoch_seed, following = self._epoch_seed(epoch), 0
            epoch.begin(epoch_seed)
        self._next, self._announced = max(epoch_seed.epoch + 1, following), epoch_seed.announced
        self._loaded, self._named = None, False
        self._warn_of_repeats(epoch, epoch_seed)
        return epoch_seed

    def make_current(self, epoch: EpochState) -> None:
        self._current = epoch

    def close(self, epoch: EpochState) -> None:
        """Note that an iterator is gone. A look at one batch gives the state back to the epoch around it."""
        if (outer := epoch.close()) and self._current is epoch:
            self._current = outer

    def state_dict(self, samplers: Samplers, seed: int | None, cached: bool, sizes: StateDict) -> StateDict:
        """Return the state. Users' checkpoints hold these keys, so none may change."""
        if self._loaded is not None:
            return copy.deepcopy(self._loaded) | {"sizes": sizes}
        epoch = self._current
        # Lightning never asks past the last batch, so its sampler stays where it is.
        if epoch and epoch.complete and not cached and not epoch.samplers.told_by_lightning:
            epoch.exhaust_sampler()
        if epoch is None or epoch.complete:
            epoch = EpochState(self._samplers or samplers, self._seed(seed), cached, self._global_rng)
        epoch_seed = epoch.epoch_seed or self._epoch_seed(epoch)
        now, (start, held) = epoch.get_globals(), epoch.start or (None, None)
        return {
            "version": _VERSION,
            "loader": id(self),
            "epoch": epoch_seed.epoch,
            "announced": epoch_seed.announced,
            "drawn": epoch.drawn,
            "seed": epoch_seed.seed,
            "sampler_epoch": epoch_seed.sampler_epoch,
            "told": epoch_seed.told,
            "branch": epoch_seed.branch,
            "next": self._next,
            "late": copy.copy(self._lightning.late),
            "begun": epoch.begun,
            "batches": epoch.done,
            "beyond": sorted(epoch.beyond),
            "witness": epoch.witness,
            "rank": [machine.rank(), epoch.samplers.rank],
            "torch_seed": str(rng.initial_seed()),
            "globals": now and rng.encode_state(now),
            "held": epoch.samplers.states(),
            "globals_at_start": start and rng.encode_state(start),
            "held_at_start": copy.deepcopy(held),
            "sizes": sizes,
        }

    def load_state_dict(self, state: StateDict, samplers: Samplers) -> None:
        state = copy.deepcopy(state)
        samplers.restore(state["held"])
        samplers.rewind(state["sampler_epoch"], state["told"])
        # Lightning gives the first rank's state to all. Those that are seeded apart must stay apart.
        apart = state["rank"][0] != machine.rank() and state["torch_seed"] != str(rng.initial_seed())
        follows_torch = state["globals"] and state["seed"] is None
        if apart and follows_torch:
            # Their own generators are back at the start, and would repeat epoch 0.
            with rng.fork_rng(combine(state["globals"][0], rng.initial_seed())):
                state.update(globals=rng.encode_state(rng.get_globals()), globals_at_start=None)
        self._loaded, self._loaded_seed = state, state["seed"]
        self._next, self._announced, self._named = state["epoch"], state["announced"], False
        self._lightning = frameworks.LightningStart(aligned=True, late=state["late"])
        self._global_rng.restore(state["globals"] if follows_torch else None, state["loader"])
        if self._current and not self._current.begun:
            self._current.forget_start()

    def _seed(self, own: int | None) -> int | None:
        return self._loaded_seed if own is None else int(own)

    def _epoch_seed(self, epoch: EpochState) -> EpochSeed:
        number, announced, told = self._next, self._announced, epoch.samplers.told
        # Never back: a sampler that is told the same number again must not freeze the augmentation.
        if told > number and not self._named:
            number = told
            # A resumed Lightning run draws what epoch 0 drew, and only then says which epoch this is.
            if told > epoch.told_at_iter:
                announced = told
        branch = self._lightning.branch(number, told)
        return EpochSeed(number, announced, epoch.drawn or 0, epoch.seed, epoch.samplers.epoch, told, branch)

    def _warn_of_repeats(self, epoch: EpochState, epoch_seed: EpochSeed) -> None:
        if self._warned or epoch_seed.seed is None:
            return
        if epoch_seed.branch:
            self._warned = True
            _warn(
                "This loader makes more than one pass in an epoch, and Lightning did not load its state, so "
                "its first pass may have repeated an earlier one. Later passes are fresh. To avoid that, "
                "leave seed= out, or resume from a checkpoint within an epoch."
            )
        elif not epoch.cached and epoch.samplers.rank != "0" and not epoch.samplers.shards_alone:
            self._warned = True
            _warn(
                "With seed= and this sampler, all ranks make the same random draws in a dataset that is not "
                "a CachedDataset. Wrap the whole dataset, or leave seed= out and seed torch by rank."
            )


def check_state(state: Any, sizes: StateDict) -> bool:
    """Raise unless a loader of these sizes can load the state. Return whether it is from within an epoch."""
    if not isinstance(state, dict) or not {"version", "batches", "held_at_start"} <= state.keys():
        message = "This is not the state of a cachedata.DataLoader. Pass what its state_dict() returned."
        raise CacheError(message)
    if state["version"] != _VERSION:
        raise CacheError("This state was saved by a newer cachedata. Upgrade it to resume from there.")
    within = bool(state["batches"] or state["beyond"])
    for name, size in state["sizes"].items():
        if within and None not in (size, sizes[name]) and size != sizes[name]:
            raise CacheError(
                f"This state is from within an epoch whose {name} was {size}, and here it is "
                f"{sizes[name]}. Make the loader as it was, or use a state from between two epochs."
            )
    return within


def _warn(message: str) -> None:
    warnings.warn(message, CacheWarning, stacklevel=4)
