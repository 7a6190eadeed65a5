"""What a spawned process cannot import reaches it all the same."""

import pickle
import sys
import types

import pytest
import torch

from tests.support.common import (
    Listed,
    assert_same,
    assert_same_samples,
    augmentation,
    cache,
    loader,
    pictures,
)

NOTEBOOK = """
import collections, torch
from torchvision import transforms

Item = collections.namedtuple("Item", "image label")
SHIFT = 3

class Data(torch.utils.data.Dataset):
    transform = None

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return Item(self.transform(torch.full((2,), float(index))), index)

def shift(x):
    return x + SHIFT + 0 * torch.rand(1)

dataset = Data()
dataset.transform = transforms.Compose([lambda x: 2 * x, shift, lambda x: -x])
"""


@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.slow
def test_a_notebooks_definitions_under_spawn(ours, monkeypatch, tmp_path):
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    exec(NOTEBOOK, vars(notebook))
    cached = cache(notebook.dataset, path=tmp_path if ours else None)
    # PyTorch's DataLoader sends batches back by itself, so they must be of classes that it can pickle.
    make, collate = (loader, lambda samples: samples) if ours else (torch.utils.data.DataLoader, images_of)
    context = "spawn" if ours else "forkserver"
    batches = make(cached, 3, num_workers=1, multiprocessing_context=context, collate_fn=collate)
    assert_same(list(batches), list(torch.utils.data.DataLoader(notebook.dataset, 3, collate_fn=collate)))


def images_of(samples):
    return [sample.image for sample in samples]


def test_a_local_class_is_pickled_by_value():
    class Local(Listed):
        pass

    dataset = Local(pictures(), augmentation(), lambda label: label + torch.rand(1))
    assert_same_samples(pickle.loads(pickle.dumps(cache(dataset))), dataset)


def test_what_can_be_imported_stays_one_object_with_the_rest_of_a_pickle():
    dataset = Listed(pictures(), augmentation())
    dataset, cached = pickle.loads(pickle.dumps((dataset, cache(dataset))))
    assert cached.items is dataset.items
