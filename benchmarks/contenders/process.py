"""Each contender lives in a process group of its own, which is stopped whenever it is not its turn."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import warnings

from .check import check
from .common import Unsupported

#: If the runner-up comes this close to the best setting, both are tried again.
_CLOSE = 0.8


class ContenderProcess:
    """The driver's handle on a contender."""

    def __init__(self, contender, datasets):
        context = multiprocessing.get_context("fork")  # The decoded images are shared.
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._pipe, contender, datasets))
        self._process.start()
        theirs.close()
        os.setpgid(self._process.pid, self._process.pid)
        self._signal(signal.SIGSTOP)

    def ask(self, method, *arguments):
        """Return the result of a method of `Runner` in the process. Any failure is a dict with "failed"."""
        self._signal(signal.SIGCONT)
        try:
            self._pipe.send((method, arguments))
            while not self._pipe.poll(1):  # Its workers may hold the pipe open after it has died.
                if not self._process.is_alive():
                    raise EOFError
            return self._pipe.recv()
        except (EOFError, OSError):
            return {"failed": "Its process died."}
        finally:
            self._signal(signal.SIGSTOP)

    def close(self):
        self._signal(signal.SIGKILL)
        self._process.join()

    def _signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def _serve(pipe, drivers_end, contender, datasets):
    drivers_end.close()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The driver's stdout is for the tables.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    threading.excepthook = _die
    runner = Runner(contender, datasets)
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(getattr(runner, method)(*arguments))
        except Unsupported as reason:
            pipe.send({"unsupported": str(reason)})
        except Exception as error:
            traceback.print_exc()
            pipe.send({"failed": f"{type(error).__name__}: {error}".splitlines()[0]})


def _die(failure):
    """End the process, since a loader would wait for ever for its dead thread."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


class Runner:
    def __init__(self, contender, datasets):
        self._contender, self._datasets = contender, datasets
        self._setting = self._data = self._rate = None

    def prepare(self, name, seconds, only=None):
        """Check and time each setting, or only the one with that label, and keep the fastest."""
        module = importlib.import_module(f"{__package__}.{self._contender.module}")
        self._setting, self._data = None, self._datasets[name]
        gc.unfreeze()
        rates, kept, dense = {}, {}, {}
        for setting in module.settings(self._data, *self._contender.arguments):
            if only in (None, setting.label):
                dense[setting.label] = self._warm_up(setting)
                first = _timed(setting, setting.parallel)
                rate = first[0] / first[1]
                rates[setting.label] = [rate if first[1] > seconds else self._run(setting, rate, seconds)]
                kept[setting.label] = setting
                best = max(map(max, rates.values()))
                kept = {label: each for label, each in kept.items() if rates[label][0] >= _CLOSE * best}
        if not kept:
            raise LookupError(f"it has no setting called {only!r}")
        kept = {label: kept[label] for label in sorted(kept, key=rates.get)[-2:]}
        if len(kept) > 1:
            for label, setting in kept.items():
                rates[label].append(self._run(setting, rates[label][0], seconds))
        label = max(kept, key=lambda label: sum(rates[label]))
        self._setting, self._rate = kept[label], max(rates[label])
        del kept, setting
        gc.collect()
        gc.freeze()  # A full collection after these imports takes as long as a run.
        differs = [module.DIFFERS.get(name), None if dense[label] else "Batches lie channels last in memory."]
        return {"setting": label, "trials": rates, "differs": " ".join(filter(None, differs))}

    def run(self, seconds):
        self._rate = self._run(self._setting, self._rate, seconds, 2)
        return {"rate": self._rate}

    def _warm_up(self, setting):
        """Run a few batches, check the first, and return whether it is contiguous."""
        dense = None
        for images, labels in setting.epoch(setting.parallel):
            if dense is None:
                dense = labels is None or images.is_contiguous()  # The limit has no samples to check.
                if labels is not None:
                    check(self._data, images, labels)
        return dense

    def _run(self, setting, rate, seconds, fewest_turns=1):
        """Return the samples a second over epochs that are sized, from the last rate, to last `seconds`."""
        samples = elapsed = 0
        while elapsed < 0.7 * seconds:
            batches = rate * (seconds - elapsed) / self._data.batch_size
            turns = max(fewest_turns, round(batches / setting.parallel))
            count, taken = _timed(setting, turns * setting.parallel)
            samples, elapsed, rate = samples + count, elapsed + taken, count / taken
        return samples / elapsed


def _timed(setting, batches):
    start = time.perf_counter()
    samples = sum(len(images) for images, _ in setting.epoch(batches))
    return samples, time.perf_counter() - start
