"""Resuming and timing on the GPU path, which works several batches ahead."""

import pytest

from tests.support import gpu_cases, gpus
from tests.support.common import Listed, assert_same, augmentation, cache, loader, pictures
from tests.support.gpu_cases import fetch, same_every_time

gpu, late = gpu_cases.gpu, gpu_cases.late


@pytest.mark.parametrize("order", [{"batch_size": 4, "shuffle": True}, same_every_time(20, 4)])
def test_a_state_counts_what_was_delivered_and_not_what_is_on_its_way(gpu, order):
    cached = cache(Listed(pictures(20), augmentation()))
    batches, resumed = (loader(cached, device=gpu.device, **order) for _ in range(2))
    expected, states = zip(*((gpu.read(batch), batches.state_dict()) for batch in batches), strict=True)
    for step, state in enumerate(states[:-1], 1):
        resumed.load_state_dict(state)
        assert_same(fetch(gpu, resumed), list(expected[step:]))
    assert [(record.samples, record.completed) for record in batches.stats.epochs] == [(20, True)]


def test_waiting_for_the_callers_own_stream_is_not_waiting_for_data(late, monkeypatch):
    gpu, waits = late, []
    monkeypatch.setattr("cachedata.loader.clock.perf_counter", lambda: len(waits))
    monkeypatch.setattr(gpus.Event, "synchronize", lambda event: waits.append(event.finish()))
    batches = loader(cache(Listed(pictures(40), augmentation())), device=gpu.device, **same_every_time(40, 4))
    fetch(gpu, batches)
    assert (batches.stats.epochs[0].seconds, batches.stats.epochs[0].wait_seconds) == (6, 0)
