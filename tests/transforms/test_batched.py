"""Steps that take whole batches, against the same module called on each sample by hand."""

import copy
import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from cachedata import CacheError, batched, deterministic, stochastic
from cachedata.records.approximate import ApproximateRecord
from cachedata.records.encode import Encoder
from cachedata.runtime import machine
from cachedata.tracing import batched_steps
from tests.support.common import Custom, Listed, as_written, assert_same, cache, loader, pictures

pytestmark = pytest.mark.usefixtures("one_thread")


def network(*middle):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), *middle, nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, 16)).eval()


def by_hand(model, images):
    with torch.no_grad():
        return torch.cat([model(v1.ToTensor()(image)[None]) for image in images])


def epoch(dataset, *args, **kwargs):
    return torch.cat([batch[0] for batch in loader(dataset, *args or [16], **kwargs)])


def features(images, step):
    return Listed(images, v1.Compose([v1.ToTensor(), step]))


@pytest.fixture
def calls(monkeypatch):
    """The length, the device and the gradient mode of each batch that a convolution is given."""
    seen, forward = [], nn.Conv2d.forward

    def noting(self, batch):
        seen.append((len(batch), batch.device.type, torch.is_grad_enabled()))
        return forward(self, batch)

    monkeypatch.setattr(nn.Conv2d, "forward", noting)
    return seen


def test_the_build_runs_batches_and_epochs_run_nothing(calls):
    images, model = pictures(70), network()
    cached = cache(Listed(images, v1.ToTensor()), batched(model))
    assert cached.explain().cached == ["ToTensor", "Sequential"]
    assert [size for size, *_ in calls if size > 2] == [32, 32, 32, 32, 6, 6]  # Each is checked once.
    assert sum(size <= 2 for size, *_ in calls) < 35
    assert not any(gradients for *_, gradients in calls)
    calls.clear()
    actual = epoch(cached)
    assert not calls
    assert_same(actual, by_hand(model, images), 1e-5)
    assert_same(cached[69], (actual[69], 69))


@pytest.mark.parametrize(
    "options",
    [{"num_workers": 2}, {"backend": "lmdb"}, {"backend": "zarr"}, {"max_bytes": 1500}],
    ids=str,
)
def test_every_kind_of_cache(options, tmp_path):
    images, model = pictures(40), network()
    options = {**options, "path": tmp_path} if "backend" in options else options
    cached = cache(features(images, batched(model)), **options)
    assert cached.explain().live == []
    assert_same(epoch(cached), by_hand(model, images), 1e-5)


def rounding_by_size(batch):
    return batch.flatten(1) * (1 + 1e-4 * len(batch))


def test_rounding_that_depends_on_the_batch_causes_no_rebuild(tmp_path):
    dataset = features(pictures(40), batched(rounding_by_size))
    first = cache(dataset, path=tmp_path)
    assert first.explain().live == []
    assert not torch.equal(first[0][0], dataset[0][0])
    assert cache(dataset, path=tmp_path)._found


def test_an_interrupted_build_resumes(tmp_path, monkeypatch, capsys):
    dataset, results = features(pictures(64), batched(rounding_by_size)), batched_steps._results

    def interrupted(calls):
        if calls[0].sample >= 32:
            raise KeyboardInterrupt
        return results(calls)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(batched_steps, "_results", interrupted)
        cache(dataset, path=tmp_path)
    cache(dataset, path=tmp_path)
    assert "32 of 64 samples are done" in capsys.readouterr().err


class Encode:
    def __init__(self, model):
        self.model = model

    @batched
    def __call__(self, batch):
        return self.model(batch)


@batched
class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(batch)


FORMS = {
    "module": batched,
    "function": lambda model: batched(lambda batch: model(batch)),
    "method": Encode,
    "class": Wrapper,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("on_disk", [False, True])
def test_new_weights_give_new_features(form, on_disk, tmp_path, calls):
    images, model = pictures(8), network()
    dataset, options = features(images, FORMS[form](model)), {"path": tmp_path} if on_disk else {}
    cached = cache(dataset, **options)
    assert (8, "cpu", False) in calls
    for weight in (model[0].weight, model[1].running_mean):
        epoch(cached)
        weight.data.view(-1)[0] += 1e-3  # Too little for a comparison of samples to show.
        cached = cache(dataset, **options) if on_disk else cached
        assert_same(epoch(cached), by_hand(model, images), 1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_training_mode_is_refused_before_it_changes_the_model(form):
    model = network().train()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(CacheError, match=r"BatchNorm2d in training mode.*\n.*eval\(\)"):
        cache(features(pictures(4), FORMS[form](model)))
    assert_same(model.state_dict(), before)


def test_dropout_is_refused_only_before_the_cut():
    dropout = batched(nn.Dropout(0.5))
    with pytest.raises(CacheError, match=r"`Dropout` cannot be cached.*is random"):
        cache(features(pictures(4), dropout))
    for step in (stochastic(dropout), v1.Compose([v1.RandomHorizontalFlip(0), dropout])):
        cached = cache(features(pictures(4), step))
        assert not torch.equal(epoch(cached), epoch(cached))


def test_a_later_switch_to_training_mode_is_refused():
    model = network()
    cached = cache(features(pictures(4), batched(model)))
    model.train()
    with pytest.raises(CacheError, match="training mode"):
        epoch(cached)


def test_what_draws_or_mixes_samples_stays_live():
    images = pictures(8)
    noisy = cache(features(images, batched(lambda batch: batch + torch.randn_like(batch))))
    assert not torch.equal(epoch(noisy), epoch(noisy))
    # Every picture has the same brightest pixel, so no comparison of real samples would show this.
    assert "other samples" in repr(cache(features(images, batched(lambda b: b / b.max()))).explain())
    frozen = cache(features(images, deterministic(batched(lambda batch: batch + torch.randn_like(batch)))))
    assert torch.equal(epoch(frozen), epoch(frozen))


def test_a_dataset_that_uses_the_results_of_two_steps(calls):
    def getitem(self, index):
        first = self.transform(self.items[index])
        return self.second({"a": first + 1, "name": str(index)})["b"].neg(), index

    images, model = pictures(9), network()
    dataset = Custom(getitem, images, v1.Compose([v1.ToTensor(), batched(model)]))
    dataset.second = batched(lambda batch: {"b": batch["a"] * 2, "names": batch["name"]})
    cached = cache(dataset)
    assert (9, "cpu", False) in calls
    assert_same(epoch(cached), -2 * (by_hand(model, images) + 1), 1e-5)


@pytest.mark.parametrize("mark", [deterministic, stochastic])
def test_samples_of_several_sizes(mark, calls):
    images, model = [*pictures(3), *pictures(4, (9, 9)), *pictures(2)], network()
    actual = epoch(cache(features(images, mark(batched(model)))))
    assert {4, 5} <= {size for size, *_ in calls}
    assert_same(actual, by_hand(model, images), 1e-5)


def first_only(batch):
    return batch[:1]


@pytest.mark.parametrize("step", [first_only, torch.sum, torch.Tensor.flatten])
@pytest.mark.parametrize("mark", [deterministic, stochastic])
def test_a_result_of_another_length(step, mark):
    with pytest.raises(CacheError, match=rf"batched step `{step.__name__}` was given a batch of \d, and"):
        epoch(cache(features(pictures(6), mark(batched(step)))))


def picky(batch):
    if (batch == 13).any():
        raise ValueError("unlucky")
    return batch * 2


def test_a_failure_names_its_sample():
    items = list(torch.arange(20.0)[:, None])
    cached = cache(Listed(items, batched(picky)), on_error="skip")
    assert [entry.index for entry in cached.explain().skipped] == [13]
    assert epoch(cached).flatten().tolist() == [2 * n for n in range(20) if n != 13]
    for mark in (deterministic, stochastic):
        with pytest.raises(CacheError, match="sample 13 failed in picky: ValueError: unlucky"):
            epoch(cache(Listed(items, mark(batched(picky)))))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("collate", [None, lambda samples: data.default_collate(samples)])
def test_after_the_cut_it_runs_on_each_batch_in_this_process(workers, collate, calls):
    images, model = pictures(10), network()
    steps = [as_written(v1.RandomHorizontalFlip(1)), v1.ToTensor(), batched(model)]
    dataset = Listed(images, v1.Compose(steps))
    cached, expected = cache(dataset), by_hand(model, map(steps[0], images))
    assert cached.explain().as_dict()["steps"][-1]["runs"] == "batched"
    calls.clear()
    assert_same(epoch(cached, 4, num_workers=workers, collate_fn=collate), expected, 1e-5)
    assert_same(cached[3], (expected[3], 3))
    assert calls == [(size, "cpu", False) for size in (4, 4, 2, 1)]


def test_steps_on_both_sides_and_another_loader():
    images = pictures(10)
    steps = [v1.RandomVerticalFlip(1), v1.ToTensor(), batched(torch.sqrt), v1.Normalize(0.5, 2), torch.neg]
    dataset = Listed(images, v1.Compose([*steps, batched(torch.exp)]))
    expected = torch.stack([((v1.ToTensor()(each).flip(1).sqrt() - 0.5) / -2).exp() for each in images])
    cached = cache(dataset)
    for workers in (0, 1):
        assert_same(epoch(cached, 4, num_workers=workers), expected, 1e-6)
    assert_same(next(iter(data.DataLoader(cached, 10)))[0], expected, 1e-6)
    assert_same(epoch(cached, dtype=torch.float64), expected.double(), 1e-6)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_image_with_its_mask(workers):
    items = [(image, tv_tensors.Mask(image[0] // 64)) for image in pictures(6, kind="chw")]
    step = batched(lambda images, masks: (images.float() + len(images), masks + 1))
    steps = v2.Compose([as_written(v2.Identity()), stochastic(v2.RandomHorizontalFlip(1)), step])
    cached = cache(Custom(lambda self, index: self.transform(*self.items[index]), items, steps))
    images, masks = next(iter(loader(cached, 6, num_workers=workers)))
    assert_same(images, torch.stack([image.flip(2) + 6.0 for image, _ in items]))
    assert_same(masks, torch.stack([mask.flip(1) + 1 for _, mask in items]))


def test_the_seed_fixes_the_draws_and_the_trainers_stream_is_left_alone():
    cached = cache(features(pictures(8), batched(lambda batch: batch + torch.randn_like(batch))))
    state = torch.get_rng_state()
    assert_same(
        epoch(cached, 4, seed=1),
        epoch(cached, 4, seed=1, num_workers=2, collate_fn=lambda s: data.default_collate(s)),
    )
    assert not torch.equal(epoch(cached, 4, seed=1), epoch(cached, 4, seed=2))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("form", FORMS)
def test_it_runs_on_the_loaders_device_and_the_model_stays(device, form, calls):
    model = network()
    cached = cache(features(pictures(4), stochastic(FORMS[form](model))))
    calls.clear()
    batch = epoch(cached, device=device)
    assert (batch.device.type, batch.shape, calls) == (device, (4, 16), [(4, device, False)])
    assert all(weight.is_cpu for weight in model.state_dict().values())


@pytest.mark.cuda
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_the_build_uses_the_gpu(home, calls):
    images = pictures(40)
    cached = cache(features(images, batched(network().to(home))), num_workers=2)
    assert (32, "cuda", False) in calls
    assert_same(epoch(cached), by_hand(network(), images), 5e-3)


def test_one_sample_is_a_batch_of_one():
    step = batched(
        lambda batch, scale: {"sum": batch["x"].sum(1) * scale, "text": [t * 2 for t in batch["t"]]}
    )
    assert_same(
        step({"x": np.ones(3, np.float32), "t": "a"}, scale=2), {"sum": torch.tensor(6.0), "text": "aa"}
    )
    sample, model = torch.ones(3, 5, 5), network()
    for step in (batched(model), Encode(model), Encode(model).__call__, Wrapper(model)):
        assert_same(pickle.loads(pickle.dumps(step))(sample), model(sample[None])[0].detach())
    with pytest.raises(TypeError, match="takes one step"):
        batched([torch.neg])


def test_only_float_arrays_may_differ_and_only_a_little():
    def record(*values):
        encoder = Encoder()
        return encoder.finish([encoder.add(values)])

    floats, whole = torch.tensor([1, 2, torch.nan]), np.array([1000, 2000])
    one = ApproximateRecord(*record(floats, whole, 1.0))
    assert record(floats * 1.001, whole, 1.0) == one
    others = (floats * 1.1, whole, 1.0), (floats.nan_to_num(), whole, 1.0), (floats, whole + 1, 1.0)
    assert all(record(*other) != one for other in (*others, (floats, whole, 1.001)))


@pytest.mark.slow
def test_the_example(folder, monkeypatch, capsys, calls):
    timm = pytest.importorskip("timm")
    create = timm.create_model

    def small(name, pretrained, num_classes):
        return create("test_resnet", num_classes=num_classes)

    monkeypatch.setattr(timm, "create_model", small)
    monkeypatch.setattr(machine, "cores", lambda: 1)  # The calls of workers would go unseen.
    monkeypatch.setattr(sys, "argv", ["linear_probe", str(folder)])
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples/linear_probe.py"), run_name="__main__")
    assert "epoch 9: loss" in capsys.readouterr().out
    assert names["train"].explain().live == []
    assert max(size for size, *_ in calls) == 24
