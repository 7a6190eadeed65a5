"""Our loader's workers serve the dataset as they have it, and the cache is rebuilt before they start."""

import pytest
from torch.utils import data

from tests.dataset.test_any_loader import Labelled, values
from tests.support.common import cache, loader


@pytest.mark.parametrize("context", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_what_a_worker_init_fn_sets(context):
    options = {"num_workers": 1, "worker_init_fn": set_offset, "multiprocessing_context": context}
    assert values(loader(cache(Labelled(4)), 2, **options)) == [100, 101, 102, 103]


def set_offset(worker):
    data.get_worker_info().dataset.offset = 100


def test_a_cache_inside_another_dataset_is_rebuilt():
    cached = cache(dataset := Labelled(4))
    batches = loader(data.ConcatDataset([cached]), 4, num_workers=1)
    dataset.offset = 1
    assert values(batches) == [1, 2, 3, 4]
    assert cached._pipeline.store is not None and cached._pipeline.sample(0) == 1
