"""Datasets that the stock loader runs are cached, or computed in each epoch with one warning."""

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import transforms as v1

from cachedata import CacheWarning
from cachedata.builder.probing import spread
from cachedata.runtime.platform import limits
from cachedata.tracing import shortfalls
from tests.support import common
from tests.support.common import Custom, Listed, assert_same, assert_same_samples, cache, loader, pictures


def one_warning(match, dataset, **options):
    with pytest.warns(CacheWarning, match=match) as caught:
        cached = cache(dataset, **options)
    assert [each.filename for each in caught if each.category is CacheWarning] == [common.__file__]
    return cached


@pytest.mark.parametrize(("position", "workers", "on_disk"), [(0, 0, False), (37, 2, False), (37, 0, True)])
def test_a_field_that_cannot_be_stored(position, workers, on_disk, tmp_path):
    def getitem(self, index):
        return {"x": index, "rest": (n for n in range(index)) if index == position else [index]}

    options = {"num_workers": workers, "path": tmp_path if on_disk else None}
    match = rf"sample {position} cannot be stored.*\['rest'\] of the sample is a generator"
    cached = one_warning(match, Custom(getitem, range(60)), **options)
    assert list(cached[position]["rest"]) == list(range(position))
    assert cached[5] == {"x": 5, "rest": [5]}
    assert cached.explain().route == ("plain" if on_disk else "split")


@pytest.mark.parametrize(
    ("position", "options"), [(0, {}), (37, {}), (37, {"num_workers": 2}), (0, {"max_bytes": 9000})]
)
def test_only_the_sample_that_cannot_be_stored_is_read_in_each_epoch(position, options):
    def getitem(self, index):
        self.reads.append(index)
        return self.transform(self.items[index]), (lambda: index) if index == position else index

    dataset = Custom(getitem, pictures(60), v1.Compose([v1.RandomHorizontalFlip(1), v1.PILToTensor()]))
    cached = one_warning("Some samples are computed in each epoch", dataset, **options)
    dataset.reads.clear()
    (samples,) = loader(cached, 60, collate_fn=list)
    assert "max_bytes" in options or list(dataset.reads) == [position]
    assert [label() if callable(label) else label for _, label in samples] == list(range(60))
    assert_same([image for image, _ in samples], [image for image, _ in dataset])


def test_a_dataset_of_which_much_cannot_be_stored_is_not_split():
    probes = spread(60, 4)[1:]
    dataset = Custom(lambda self, i: i if i in probes else (lambda: i), range(60))
    assert one_warning("runs uncached: sample 0 cannot be stored", dataset)[37]() == 37


@pytest.mark.parametrize("as_step", [False, True])
def test_a_frozen_model_that_is_called_with_gradients(as_step):
    torch.manual_seed(0)
    model, items = torch.nn.Linear(2, 2), torch.rand(6, 2)
    steps = v1.Compose([lambda x: x + 1, model])
    dataset = Listed(items, steps) if as_step else Custom(lambda self, i: model(self.items[i]), items)
    cached = one_warning("requires grad.*no_grad", dataset)
    assert_same(list(loader(cached, 3)), list(data.DataLoader(dataset, 3)))


def test_a_random_step_that_loads_what_no_route_caches(tmp_path):
    (tmp_path / "volume").write_bytes(bytes(3))
    dataset = Listed(
        [{"image": tmp_path / "volume"}] * 4, lambda e: e["image"].read_bytes()[0] + np.random.rand()
    )
    assert_same_samples(one_warning("files are read in each epoch", dataset), dataset)


def test_a_librarys_compose_that_cannot_be_taken_apart(monkeypatch):
    class Pipeline:
        def __init__(self, *transforms):
            self.transforms = transforms

        def __call__(self, x):
            for position in np.random.permutation(1):
                x = self.transforms[position](x)
            return x + np.random.rand()

    monkeypatch.setattr(shortfalls, "is_library", lambda module: module == __name__)
    one_warning("All of `Pipeline` runs in each epoch", Listed(np.ones((4, 2)), Pipeline(np.sqrt)))


def test_many_parts_with_a_transform_each():
    parts = [Listed(pictures(1 if n % 5 == 2 else 6, (6, 6)), v1.RandomCrop(4)) for n in range(20)]
    dataset = data.ConcatDataset(parts)
    cached = cache(dataset)
    assert cached.explain().live == ["RandomCrop"] * 20
    assert_same_samples(cached, dataset, range(0, len(dataset), 5))


@pytest.mark.parametrize("giants", [{0}, {0, 999}, {spread(1000, 4)[1]}, {0, spread(1000, 64)[9]}])
def test_a_few_giants_do_not_mislead_the_estimate(giants, monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 1_000_000)
    cached = cache([np.zeros(200_000 if index in giants else 8, np.uint8) for index in range(1000)])
    assert len(cached[min(giants)]) == 200_000
