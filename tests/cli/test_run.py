"""`cachedata run`, against the same script without it."""

import atexit
import json
import os

import pytest
import torch
from torch.utils import data

import cachedata
from cachedata import CacheWarning
from cachedata.cli import main
from cachedata.cli.bench import compare
from cachedata.cli.run import hooks
from tests.loader.test_loader import ARGUMENTS, Stream, fixed
from tests.support.common import Custom, Listed, assert_same, augmentation, pictures, run_python, seed_all


class Ended(BaseException):
    pass


@pytest.fixture
def hook(monkeypatch, tmp_path, capfd):
    """Hook this process as the command hooks a script's. It returns what gives the report."""

    def end(value):
        raise Ended(value)

    def hook(*options):
        with monkeypatch.context() as patch, pytest.raises(Ended) as caught:
            patch.setattr("cachedata.cli.commands.run.become", lambda command, environment: end(environment))
            main(["run", "--json", "--num-workers", "0", *map(str, options), __file__])
        for cls in (data.DataLoader, cachedata.DataLoader):
            for name in ("__init__", "__iter__"):
                monkeypatch.setattr(cls, name, getattr(cls, name))
        with monkeypatch.context() as patch:
            patch.setattr(atexit, "register", lambda function: None)
            finish = hooks.install({**json.loads(caught.value.args[0]["CACHEDATA_RUN"]), "pid": os.getpid()})
        return lambda: (finish(), json.loads(capfd.readouterr().out))[1]

    pid, real_exit = os.getpid(), os._exit
    monkeypatch.setattr(os, "_exit", lambda code: end(code) if os.getpid() == pid else real_exit(code))
    monkeypatch.setenv("CACHEDATA_DIR", str(tmp_path / "default"))
    return hook


@pytest.mark.parametrize("name", [name for name in ARGUMENTS if name != "collate in workers"])
def test_batches_are_those_of_the_scripts_own_loader(hook, name):
    def script():
        seed_all(0)
        loader = data.DataLoader(fixed(), **ARGUMENTS[name]())
        return list(loader), list(loader), torch.rand(1)

    expected, report = script(), hook()
    assert_same(script(), expected)
    assert [(entry["route"], entry["epochs"]) for entry in report()] == [("split", 2)]


def test_what_a_script_changes_between_epochs_takes_effect(hook):
    def script():
        dataset = Listed([torch.tensor(n) for n in range(8)], torch.neg)
        loader = data.DataLoader(dataset, 2)
        epochs = [list(loader)]
        dataset.transform = torch.square
        epochs.append(list(loader))
        loader.batch_sampler.batch_size = 3
        epochs.append(list(loader))
        loader.collate_fn = len
        assert type(loader) is data.DataLoader and loader.dataset is dataset
        return [*epochs, list(loader)]

    expected = script()
    hook()
    assert_same(script(), expected)


def test_loaders_share_a_cache_and_augment_afresh(hook, capfd):
    report, dataset = hook(), Listed(pictures(12), augmentation())
    epochs = [next(iter(data.DataLoader(dataset, 12)))[0] for _ in range(5)]
    assert len({epoch.numpy().tobytes() for epoch in epochs}) == 5
    assert capfd.readouterr().err.count("caching:   0%") == 1
    (entry,) = report()
    assert (entry["dataset"], entry["samples"], entry["epochs"]) == ("Listed", 12, 5)
    assert entry["loader"].startswith("test_run.py:") and 0 < entry["wait_seconds"] <= entry["seconds"]


def test_datasets_that_last_one_pass_stop_being_cached(hook):
    report = hook()
    for n in range(6):
        assert [int(x) for (x,) in data.DataLoader(data.TensorDataset(torch.full((2,), n)))] == [n, n]
    assert [(entry["route"], entry["epochs"]) for entry in report()] == [("split", 3), ("plain", 3)]


@pytest.mark.filterwarnings("ignore", category=CacheWarning)
def test_what_cannot_be_cached_still_runs(hook):
    class Twice(data.DataLoader):
        def __iter__(self):
            return (batch for batch in super().__iter__() for _ in range(2))

    class Named(data.DataLoader):
        pass

    def script():
        seed_all(0)
        failing = Custom(lambda self, index: 1 // (index != 3), range(4))
        return [
            list(data.DataLoader(failing, sampler=[0, 1])),
            list(data.DataLoader(Stream(), 2)),
            list(Twice(range(3))),
            list(Named(range(3))),
            list(cachedata.DataLoader(range(3), device="cpu")),
        ]

    expected, report = script(), hook()
    assert_same(script(), expected)
    entries = report()
    assert [entry["route"] for entry in entries] == ["plain", "plain", None, "split", None]
    assert "--on-error skip" in entries[0]["uncached_because"]


@pytest.mark.parametrize("cls", [data.DataLoader, cachedata.DataLoader])
def test_build_only_builds_what_training_then_finds(hook, capfd, tmp_path, cls):
    hook("--build-only", "--path", tmp_path / "caches")
    train, test = Listed(pictures(12), augmentation()), Listed(pictures(5), augmentation())
    batches = iter(cls(train, 4))
    others = data.DataLoader(test), data.DataLoader(train)
    with pytest.raises(Ended, match="0"):
        next(batches)
    results = json.loads(capfd.readouterr().out)
    assert [(result["samples"], result["built"]) for result in results] == [(12, True), (5, True)]
    found = cachedata.CachedDataset(others[0].dataset, path=tmp_path / "caches")
    assert found._found and str(found.explain().path) == results[1]["path"]


def test_a_dataset_that_cannot_be_built_fails_after_the_others(hook, capfd):
    hook("--build-only")
    loaders = data.DataLoader(Stream()), data.DataLoader(range(3))
    with pytest.raises(Ended, match="1"):
        list(loaders[0])
    failed, built = json.loads(capfd.readouterr().out)
    assert "__getitem__" in failed["error"] and built["samples"] == 3


def test_bench_uses_the_loaders_batch_size_and_collate_fn(hook, capfd, monkeypatch):
    monkeypatch.setattr(compare, "_LEAST", 0.01)
    monkeypatch.setattr(compare, "_PAUSE", 0)
    monkeypatch.setattr(compare.machine, "cores", lambda: 1)
    hook("--bench", "--device", "cpu")
    with pytest.raises(Ended, match="0"):
        list(data.DataLoader([[1], [1, 2], [3]], 2, collate_fn=len))
    (result,) = json.loads(capfd.readouterr().out)
    assert (result["samples"], result["batch_size"]) == (3, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "no script 'absent.py'"),
        (["--build-only", "--backend", "memory", __file__], "on disk"),
    ],
)
def test_mistakes_get_a_message(capsys, arguments, message):
    assert main(["run", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_the_script_runs_as_under_python(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.customized = True")
    (script := tmp_path / "train.py").write_text(
        "import sys\nprint(__name__, sys.argv, sys.path, 'torch' in sys.modules, customized)\nsys.exit(7)"
    )
    arguments = script, "--b", "--path", "x", "--", "--help"
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    expected, got = (
        run_python(*run, *arguments, PYTHONPATH=path) for run in ([], ["-m", "cachedata", "run"])
    )
    assert (got.returncode, got.stdout, got.stderr) == (7, expected.stdout, "")


SCRIPT = """
import os, sys, torch
from torch.utils import data
def train(rank):
    dataset = data.TensorDataset(torch.arange(8))
    loader = data.DataLoader(dataset, 4, sampler=data.DistributedSampler(dataset, 2, rank, shuffle=False))
    try:
        batches = iter(loader)
        sys.stdout.write(f"{type(batches).__module__} {next(batches)[0].tolist()}\\n")
    finally:
        open("checkpoint", "w").close()
if __name__ == "__main__":
    if "--spawn" in sys.argv:
        torch.multiprocessing.spawn(train)
    else:
        train(int(os.environ.get("RANK", 0)))
"""


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    options = "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"
    store = f"--rdzv-endpoint={tmp_path}/rendezvous", "--rdzv-conf=store_type=file"
    command = "-m", "torch.distributed.run", *options, *store, "-m", "cachedata", "run", "train.py"
    result = run_python(*command, cwd=tmp_path, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == [
        f"cachedata.loader.iterator {list(range(rank, 8, 2))}" for rank in (0, 1)
    ]
    assert result.stderr.count("train.py:6  TensorDataset  8        split") == 1


@pytest.mark.slow
def test_build_only_stops_a_spawned_rank_and_runs_none_of_its_handlers(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = "-m", "cachedata", "run", "--build-only", "--path", "caches", "-m", "train", "--spawn"
    result = run_python(*command, cwd=tmp_path)
    assert result.returncode == 0 and "Built in" in result.stdout, result.stderr
    assert len(cachedata.CachedDataset.open(tmp_path / "caches")) == 8
    assert not (tmp_path / "checkpoint").exists()
