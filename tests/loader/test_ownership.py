"""Promise 5: a batch belongs to its caller."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import transforms as v1

from cachedata import stochastic
from cachedata.loader import batch_splitter, dataloader
from cachedata.loader.batch_splitter import ON_CPU
from tests.support.common import (
    Custom,
    Listed,
    as_kind,
    assert_same,
    augmentation,
    cache,
    loader,
    modules,
    moves,
    pictures,
    pixels,
    tail,
)

pytestmark = pytest.mark.usefixtures("one_probe")


@settings(max_examples=30)
@given(
    st.data(), modules, st.sampled_from(["pil", "chw", "float"]), st.sampled_from([1, 3, 4]), st.booleans()
)
def test_keeping_and_spoiling_batches(kernels, data, module, kind, channels, collated):
    steps = data.draw(st.lists(moves(module), max_size=2))
    steps += tail(module, kind, channels) if kind == "pil" or data.draw(st.booleans()) else []
    items = [as_kind(pixels(20, 20, channels, seed), kind) for seed in range(9)]
    cached = cache(Listed(items, v1.Compose(steps)))

    def epochs():
        batches = loader(cached, 2, seed=0, collate_fn=None if collated else lambda samples: samples[0])
        return (batch for _ in range(3) for batch in batches)

    expected = [copy.deepcopy(batch) for batch in epochs()]
    assert_same(list(epochs()), expected)
    for batch, truth in zip(epochs(), expected, strict=True):
        assert_same(batch, truth)
        for tensor in filter(torch.is_tensor, batch):
            tensor.fill_(7)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "keep", [lambda x: x[1, :, 2], lambda x: x.numpy()[1:], lambda x: x.detach(), torch.from_dlpack]
)
def test_a_view_alone_keeps_its_buffer(keep, workers):
    steps = v1.Compose([stochastic(lambda picture: picture), augmentation()])
    batches = loader(cache(Listed(pictures(40), steps)), 2, num_workers=workers)
    pairs = [(keep(images), keep(images.clone())) for images, _ in batches]
    assert_same(*zip(*pairs, strict=True))


def test_autograd_alone_keeps_its_buffer():
    weight, loss, total = torch.ones(1, requires_grad=True), 0, 0
    for images, _ in loader(cache(Listed(pictures(40), augmentation())), 2):
        loss, total = loss + (images * weight).sum(), total + images.sum()
    loss.backward()
    torch.testing.assert_close(weight.grad[0], total)


@pytest.mark.parametrize("joined", [1, 4])
def test_dropped_buffers_are_reused(monkeypatch, joined):
    monkeypatch.setattr(dataloader, "ON_CPU", ON_CPU._replace(batches=joined))
    monkeypatch.setattr(batch_splitter, "_COPIED", 0)
    batches = loader(cache(Listed(pictures(40) * joined**2, augmentation())), 2)
    spoilers, addresses = [], set()
    for images, _ in batches:
        addresses.add(images.data_ptr())
        spoilers += [torch.empty_like(images), images.numpy().copy()]  # These would take freed memory.
    assert len(addresses) <= (6 if joined == 1 else 8 * joined)


@pytest.mark.parametrize("side", [8, 64])
@pytest.mark.parametrize("kind", ["pil", "float"])
def test_batches_that_were_made_together_share_nothing(monkeypatch, side, kind):
    steps = v1.Compose([v1.RandomCrop(side), v1.RandomHorizontalFlip(), *tail(v1, kind, 3)])
    items = pictures(67, (70, 70), kind)
    extras = torch.arange(67).bfloat16()
    cached = cache(Custom(lambda self, i: {"x": self.transform(items[i]), "y": (i, extras[i])}, items, steps))
    with monkeypatch.context() as patch:
        patch.setattr(dataloader, "ON_CPU", ON_CPU._replace(batches=1))
        expected = list(loader(cached, 2, shuffle=True, seed=0))
    with mock.patch.object(batch_splitter, "_parts", wraps=batch_splitter._parts) as parts:
        kept = []
        for batch, truth in zip(loader(cached, 2, shuffle=True, seed=0), expected, strict=True):
            assert_same(batch, truth)
            for tensor in (batch["x"], *batch["y"]):
                assert tensor.is_contiguous()
                assert tensor.untyped_storage().nbytes() == tensor.nbytes
                tensor.untyped_storage().fill_(len(kept))
            kept.append(batch["x"][1:])
    assert parts.called
    assert [set(view.view(torch.uint8).unique().tolist()) for view in kept[:-1]] == [{n} for n in range(33)]


@pytest.mark.parametrize("kind", ["pil", "array", "float"])
def test_samples_and_in_place_steps_never_reach_the_cache(kind):
    def spoil(item):
        before = copy.deepcopy(item)
        if kind == "pil":
            item.paste(0, (0, 0, 5, 5))
        else:
            item[...] = 0
        return before

    items = pictures(kind=kind)
    cached = cache(Listed(pictures(kind=kind), stochastic(spoil)))
    for _ in range(2):
        assert_same([cached[n][0] for n in range(12)], items)
        assert_same([item for item, _ in cached.__getitems__(range(12))], items)


def test_batches_outlive_their_loader_and_cache():
    dataset = Listed(pictures(kind="chw"))
    images, _ = next(iter(loader(cache(dataset), 12)))
    cache(Listed(pictures(12, (3, 3))))
    assert_same(list(images), dataset.items)


def test_inference_mode_and_autocast_change_nothing(kernels):
    cached = cache(Listed(pictures(), v1.Compose([v1.RandomResizedCrop(8), v1.ToTensor()])))
    expected = list(loader(cached, 2, seed=0))
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_same(list(loader(cached, 2, seed=0)), expected)


def test_batches_that_were_made_together_take_on_no_earlier_inference_mode():
    batches = iter(loader(cache(Listed(pictures(40), augmentation())), 1))
    with torch.inference_mode():
        for _ in range(16):
            next(batches)
    assert [any(map(torch.is_inference, batch)) for batch in batches][2:] == [False] * 22


def test_one_result_in_two_fields_gives_two_tensors():
    dataset = Custom(lambda self, i: (self.transform(self.items[i]),) * 2, pictures(), augmentation())
    inputs, targets = next(iter(loader(cache(dataset), 4)))
    inputs += 1
    assert_same(inputs, targets + 1)
