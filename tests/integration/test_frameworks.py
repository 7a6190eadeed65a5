"""The real frameworks, in one process. `test_ranks.py` has them on two."""

import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.utils import data

from cachedata import CacheWarning
from cachedata.batching.pipeline import Pipeline
from tests.support import frameworks
from tests.support.common import assert_same, cache, loader, seed_all
from tests.support.frameworks import as_dicts, assert_fresh, copies, fit, images_of

EXAMPLES = Path(__file__).parents[2] / "examples"
EXTRAS = {"seed": 3, "dtype": torch.float64, "memory_format": torch.channels_last}
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torchdata"),
    pytest.mark.usefixtures("one_probe"),
]


@pytest.fixture(autouse=True)
def contained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    # ignite turns this on where it sees a GPU.
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def batched_only():
    """The dataset's batched path is what makes a replaced loader fast."""
    with patch.object(Pipeline, "sample", side_effect=AssertionError):
        yield


def shuffled(**extras):
    return loader(cache(copies()), 3, True, **extras)


KEEPERS = {
    "Trainer": lambda batches: fit(lambda: batches),
    "Fabric": frameworks.under_fabric,
    "Engine": frameworks.under_ignite,
    "DeterministicEngine": lambda batches: frameworks.under_ignite(batches, "DeterministicEngine"),
}


@pytest.mark.parametrize("name", KEEPERS)
def test_frameworks_that_keep_our_class(name):
    batches, alone = shuffled(**EXTRAS), shuffled(**EXTRAS)
    epochs = KEEPERS[name](batches)
    assert_same(epochs, [list(alone), list(alone)])
    assert epochs[0][0][0].is_contiguous(memory_format=torch.channels_last)
    assert [(record.samples, record.completed) for record in batches.stats.epochs] == [(12, True)] * 2
    seed_all(0)
    assert_fresh(KEEPERS[name](shuffled()))


def test_a_loader_that_ignite_rebuilds_for_each_run_counts_on():
    batches = shuffled(seed=1)
    assert_fresh([frameworks.under_ignite(batches, "DeterministicEngine", 1)[0] for _ in range(2)])


@pytest.mark.parametrize(("step", "loaded"), [(1, False), (3, False), (5, False), (5, True)])
def test_ignite_resumes(step, loaded):
    from ignite.engine import DeterministicEngine

    def run(batches, state=None):
        seen = []
        engine = DeterministicEngine(
            lambda it, batch: seen.append((batch, it.state_dict(), batches.state_dict()))
        )
        if state:
            engine.load_state_dict(state)
        engine.run(batches, 2)
        return seen

    steps, resumed = run(shuffled(seed=1)), shuffled(seed=1)
    if loaded:
        resumed.load_state_dict(steps[step][2])
    assert_same(
        [entry[0] for entry in run(resumed, steps[step][1])], [entry[0] for entry in steps[step + 1 :]]
    )


def checkpoints(folder, **options):
    from lightning.pytorch.callbacks import ModelCheckpoint

    return [ModelCheckpoint(folder, "{step}", save_top_k=-1, **options)]


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("sampler", [data.RandomSampler, None])
def test_lightning_resumed_at_an_epochs_end(tmp_path, seed, sampler):
    def run(**options):
        seed_all(0)
        return fit(lambda: loader(cached, 3, sampler=sampler and sampler(cached), seed=seed), 3, **options)

    cached = cache(copies())
    whole = run(callbacks=checkpoints(tmp_path))
    rest = run(ckpt_path=tmp_path / "step=4.ckpt")
    assert_fresh([whole[0], *rest], 3)
    if seed is not None:
        assert_same(rest, whole[1:])


@pytest.mark.parametrize(("seed", "distributed"), [(None, False), (1, False), (1, True)])
def test_lightning_resumed_after_a_look_at_one_batch(tmp_path, seed, distributed):
    def run(**options):
        seed_all(0)
        sampler = data.DistributedSampler(cached, 1, 0) if distributed else None
        batches = loader(cached, 6, sampler=sampler, seed=seed)
        next(iter(batches))
        return fit(lambda: batches, **options)

    cached = cache(copies())
    whole = run(callbacks=checkpoints(tmp_path))
    rest = run(ckpt_path=tmp_path / "step=2.ckpt")
    assert_fresh([whole[0], *rest])
    if seed is not None:
        alone = loader(cached, 6, seed=seed)
        alone.set_epoch(2)
        assert_same(rest, whole[1:])
        assert distributed or images_of(rest) == images_of([alone])


def test_lightning_resumed_with_a_loader_that_it_cycles(tmp_path):
    def run(epochs, **options):
        made = fit(lambda: [loader(cached, 12, seed=1), data.DataLoader(range(3))], epochs, **options)
        return [[batch] for epoch in made for batch, _ in epoch]

    cached = cache(copies())
    first = run(1, callbacks=checkpoints(tmp_path))
    with pytest.warns(CacheWarning, match="more than one pass"):
        rest = run(3, ckpt_path=tmp_path / "step=3.ckpt")
    assert_fresh(first + rest[1:], 8)


def test_lightning_saving_a_loader_with_no_length_warns(tmp_path):
    class Batches:
        def __iter__(self):
            return iter([[0], [1]])

    with pytest.warns(CacheWarning, match="has no length"):
        fit(lambda: loader(cache(copies()), batch_sampler=Batches()), 1, callbacks=checkpoints(tmp_path))


@pytest.mark.parametrize("seed", [None, 1])
def test_a_loader_that_lightning_asks_for_in_each_epoch_counts_on(tmp_path, seed):
    def run(epochs, **options):
        seed_all(0)
        return fit(lambda: shuffled(seed=seed), epochs, reload_dataloaders_every_n_epochs=1, **options)

    first = run(2, callbacks=checkpoints(tmp_path))
    assert_fresh(first + run(4, ckpt_path=tmp_path / "step=8.ckpt"), 4)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("limit", [4, 2])
def test_lightning_resumed_from_every_step(tmp_path, seed, limit):
    def run(**options):
        seed_all(0)
        epochs = fit(lambda: shuffled(seed=seed), 3, limit_train_batches=limit, **options)
        return [batch for epoch in epochs for batch in epoch]

    whole = run(callbacks=checkpoints(tmp_path, every_n_train_steps=1))
    for step in range(limit, 2 * limit + 1):
        assert_same(run(ckpt_path=tmp_path / f"step={step}.ckpt"), whole[step:])


@pytest.mark.parametrize("imported_in_hook", [False, True])
def test_lightning_rebuilds_a_loader_to_predict(monkeypatch, imported_in_hook):
    import lightning

    class Module(lightning.LightningModule):
        def predict_dataloader(self):
            self.batches = loader(cached, batch_size=3, **EXTRAS)
            return self.batches

        def predict_step(self, batch):
            return batch

    if imported_in_hook:  # Lightning watches the constructors of only the classes that exist before it.
        monkeypatch.setattr("lightning.fabric.utilities.data.get_all_subclasses", lambda cls: set())
    cached, module = cache(copies()), Module()
    assert_same(lightning.Trainer(**frameworks.QUIET).predict(module), list(loader(cached, 3, **EXTRAS)))
    assert len(module.batches.stats.epochs) == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_accelerate(batched_only, workers):
    batches = shuffled(num_workers=workers)
    assert_fresh(frameworks.under_accelerate(batches))
    assert "accelerate" in str(batches.stats)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_hugging_face_trainer(batched_only, tmp_path, workers):
    assert_fresh(frameworks.under_hugging_face(cache(as_dicts()), tmp_path, dataloader_num_workers=workers))


@pytest.mark.parametrize("workers", [0, 1])
def test_torchdatas_stateful_loader(batched_only, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    cached = cache(copies())
    first, second = (StatefulDataLoader(cached, 3, True, num_workers=workers) for _ in range(2))
    assert_fresh([list(first), list(first)])
    iterator = iter(first)
    next(iterator)
    second.load_state_dict(first.state_dict())
    assert frameworks.labels_of(second) == frameworks.labels_of(iterator)


def test_under_pytorchs_loader_ranks_with_one_seed_agree_only_on_the_same_samples(monkeypatch):
    """Ranks that split a model are given the same indices, and need the same batch."""
    cached, epochs = cache(copies()), []
    for rank, indices in (("0", range(6)), ("1", range(6, 12)), ("1", range(6))):
        monkeypatch.setenv("RANK", rank)
        seed_all(0)
        epochs.append(list(data.DataLoader(cached, 3, sampler=indices)))
    assert len(set(images_of(epochs[:2]))) == 12
    assert images_of(epochs[2:]) == images_of(epochs[:1])


@pytest.mark.parametrize("name", ["plain_loop", "decorator", "with_lightning"])
def test_examples(name, folder, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, str(folder)])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    table = capsys.readouterr().out.rpartition("Waiting\n")[2].splitlines()
    assert [row.split()[::2] for row in table[:3]] == [[str(epoch), "24"] for epoch in range(3)]
