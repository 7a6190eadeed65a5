"""Whatever is edited, and whoever reads the cache, an epoch is the plain dataset's."""

import os
import random
import tempfile
import warnings
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1
from torchvision.transforms.functional import pil_to_tensor

from cachedata import CachedDataset, CacheWarning
from tests.support.common import assert_same, loader, pixels

pytestmark = pytest.mark.slow

VARIABLE = "CACHEDATA_TEST_LEVEL"
COUNT = 70


class Editable(data.Dataset):
    def __init__(self, holder, folder=None):
        self.images = holder(np.random.default_rng(0).integers(0, 200, (COUNT, 3, 6, 6), np.uint8))
        self.labels, self.weights = list(range(COUNT)), defaultdict(int)
        self.config, self.mirror, self.level = {"shift": 0, "lr": 1}, False, 0
        self.transform = v1.Compose([v1.CenterCrop(5)])

    def write(self, index, seed):
        """It has no files."""

    def set_epoch(self, epoch):
        self.level = epoch

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = torch.as_tensor(self.images[index])
        numbers = self.weights[index], self.config["shift"], self.level, int(os.environ.get(VARIABLE, "0"))
        return self.transform(image.flip(2) if self.mirror else image), self.labels[index], numbers


class FromFiles(Editable):
    """It is split, until it has changed too often."""

    def __init__(self, holder, folder):
        super().__init__(holder)
        self.folder = folder
        for index in range(COUNT):
            self.write(index, index)

    def write(self, index, seed):
        Image.fromarray(pixels(6, 6, 3, seed)).save(f"{self.folder}/{index}.png")

    def __getitem__(self, index):
        image = Image.open(f"{self.folder}/{index}.png").convert("RGB")
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.mirror else image
        return self.transform(pil_to_tensor(image)), super().__getitem__(index)


class Drawing(FromFiles):
    """It takes the recorded route from the start."""

    def __getitem__(self, index):
        random.random()
        return super().__getitem__(index)


class Forwarding(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class Subclass(CachedDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


HOLDERS = [np.array, torch.from_numpy, list]
STORES = [{}, {"max_bytes": 4000}, {"backend": "lmdb"}, {"backend": "zarr"}]
EDITS = [
    "dataset.images[n][0, 3, 3] += 1",
    "dataset.labels[n] += 1",
    "dataset.labels = dataset.labels[::-1]",
    "dataset.labels.pop()",
    "dataset.weights[n] += 1",
    "dataset.config['shift'] += 1",
    "dataset.config['lr'] /= 2",
    "dataset.mirror = not dataset.mirror",
    "cached.set_epoch(n)",
    "dataset.transform = v1.Compose([v1.CenterCrop(2 + n % 4)])",
    "dataset.transform.transforms.append(v1.RandomVerticalFlip(1))",
    "os.environ[VARIABLE] = str(n)",
    "dataset.write(n, 1000 + n)",
]
READERS = {
    "ours": lambda x: loader(x, 32),
    "ours, wrapped": lambda x: loader(Forwarding(x), 32),
    "stock": lambda x: data.DataLoader(x, 32),
    "stock, joined": lambda x: data.DataLoader(data.ConcatDataset([x]), 32),
    "stock, a worker": lambda x: data.DataLoader(x, 32, num_workers=1),
    "indexing": lambda x: (
        data.default_collate([x[i] for i in range(start, min(start + 32, len(x)))]) for start in (0, 32)
    ),
}


class Training(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()

    @initialize(
        kind=st.sampled_from([Editable, FromFiles, Drawing]),
        holder=st.sampled_from(HOLDERS),
        store=st.sampled_from(STORES),
        cls=st.sampled_from([CachedDataset, Subclass]),
    )
    def wrap(self, kind, holder, store, cls):
        os.mkdir(files := f"{self.folder.name}/files")
        self.dataset, path = kind(holder, files), f"{self.folder.name}/caches" if "backend" in store else None
        self.cached = cls(self.dataset, path=path, num_workers=0, progress=False, **store)
        assert self.cached.explain().route == ("recorded" if kind is Drawing else "split")

    @rule(
        edits=st.lists(st.tuples(st.sampled_from(EDITS), st.integers(0, 50)), max_size=2),
        reader=st.sampled_from(list(READERS)),
    )
    def edit_and_read(self, edits, reader):
        for edit, n in edits:
            exec(edit, globals(), {"dataset": self.dataset, "cached": self.cached, "n": n})
        expected = READERS["indexing" if reader == "indexing" else "stock"](self.dataset)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*keeps changing", CacheWarning)
            assert_same(list(READERS[reader](self.cached)), list(expected))

    def teardown(self):
        os.environ.pop(VARIABLE, None)
        self.folder.cleanup()


TestTraining = Training.TestCase
TestTraining.settings = settings(max_examples=12, stateful_step_count=5, phases=[Phase.generate])
