"""Going on after Ctrl-C, wherever it comes, against the same epoch left alone."""

import gc
import os
import random
import signal
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision import transforms as v1

import cachedata
from cachedata import CacheError, stochastic
from cachedata.recording import context
from tests.support.common import Listed, cache, loader, pictures
from tests.support.recorded import Crops, recorded, write_photos

pytestmark = pytest.mark.usefixtures("one_probe")

PACKAGE = str(Path(cachedata.__file__).parent)


def with_ctrl_c(batches, moment):
    """Interrupt the package's call of this number. Return the batches, and the number of its calls."""
    calls, iterator, arrived, pid = count(), iter(batches), [], os.getpid()

    def profile(frame, event, _):
        # Python looks for signals when a function starts, and when one in C returns.
        is_ours = frame.f_code.co_filename.startswith(PACKAGE) and event in ("call", "c_return")
        if is_ours and next(calls) == moment and os.getpid() == pid:
            raise KeyboardInterrupt

    # Python ignores one that comes in a finalizer, which the collector may run at any moment.
    report = sys.unraisablehook
    sys.unraisablehook = lambda caught: caught.exc_type is KeyboardInterrupt or report(caught)
    try:
        sys.setprofile(profile)
        arrived.extend(iterator)
    except KeyboardInterrupt:
        arrived.extend(iterator)
    finally:
        sys.setprofile(None)
        sys.unraisablehook = report
    return [[part.tolist() for part in batch] for batch in arrived], next(calls)


def kernels_only():
    return cache(Listed(pictures(12), v1.Compose([v1.RandomCrop(4), v1.ToTensor()])))


def python_step():
    return cache(Listed(torch.zeros(12, 1), stochastic(lambda x: x + random.random())))


def uncached():
    return Listed(torch.arange(12))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Finalizers are hit too.
@pytest.mark.parametrize(
    ("make", "options", "moments"),
    [
        (kernels_only, {}, 30),
        (kernels_only, {"seed": 1, "dtype": torch.float16}, 20),
        (python_step, {"seed": 1}, 30),
        (python_step, {"num_workers": 1}, 2),
        (uncached, {}, 40),
        (uncached, {"seed": 1}, 40),
    ],
)
def test_the_other_batches_arrive_as_they_would_have(make, options, moments):
    dataset = make()

    def epoch(moment):
        torch.manual_seed(0)
        return with_ctrl_c(loader(dataset, 2, shuffle=True, **options), moment)

    epoch(None)
    expected, calls = epoch(None)
    allowed = [expected, *(expected[:n] + expected[n + 1 :] for n in range(len(expected)))]
    state = random.getstate()
    for moment in random.Random(0).sample(range(calls), moments):
        assert epoch(moment)[0] in allowed, moment
        assert random.getstate() == state, moment


def test_the_recorded_route_leaves_the_libraries_as_they_were(tmp_path, monkeypatch):
    monkeypatch.setattr(context, "FEWEST_PIXELS", 1)
    cached = recorded(Crops(write_photos(tmp_path, 2), side=2))

    def epoch(moment):
        return with_ctrl_c(loader(cached, 1, seed=1, num_workers=0), moment)

    def functions():
        gc.collect()  # A block that Ctrl-C came at the end of is left when its generator is.
        return Image.open.__code__, Image.Image.im.fget.__code__, Image.core.new, torch.from_numpy

    before = functions()
    epoch(None)
    expected, calls = epoch(None)
    for moment in random.Random(0).sample(range(calls), 50):
        assert epoch(moment)[0] in (expected, expected[:1], expected[1:]), moment
        assert functions() == before, moment


def test_workers_outlast_a_ctrl_c_in_the_training_loop():
    def collate(samples):
        signal.raise_signal(signal.SIGINT)  # A terminal sends it to every process.
        return samples[0]

    assert list(loader(cache(range(3)), num_workers=1, collate_fn=collate)) == [0, 1, 2]


class Interrupted:
    """A sampler that meets Ctrl-C once, in its fifth index."""

    def __init__(self, order):
        self.order, self.armed = order, True

    def __iter__(self):
        for number, index in enumerate(self.order()):
            if number == 4 and self.armed:
                self.armed = False
                raise KeyboardInterrupt
            yield index


def rest_after_ctrl_c(batches):
    iterator, arrived = iter(batches), []
    with pytest.raises(KeyboardInterrupt):
        arrived.extend(map(int, iterator))
    return arrived + list(map(int, iterator))


def test_a_sampler_that_is_hit_repeats_its_order():
    sampler = Interrupted(lambda: random.sample(range(9), 9))
    arrived = rest_after_ctrl_c(loader(cache(range(9)), sampler=sampler, seed=0))
    assert arrived == list(map(int, loader(cache(range(9)), sampler=sampler, seed=0)))


def test_a_sampler_that_cannot_repeat_its_order_is_an_error():
    starts = count()
    with pytest.raises(CacheError, match="Ctrl-C stopped the sampler"):
        rest_after_ctrl_c(loader(cache(range(9)), sampler=Interrupted(lambda: range(next(starts), 9))))


def test_a_batch_that_is_interrupted_twice_is_passed_over():
    def collate(samples):
        if samples == [1]:
            raise KeyboardInterrupt
        return samples[0]

    iterator = iter(loader(cache(range(4)), collate_fn=collate))
    assert next(iterator) == 0
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            next(iterator)
    assert list(iterator) == [2, 3]
