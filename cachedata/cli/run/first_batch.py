"""`cachedata run --build-only` and `--bench`, which take over when a script asks for its first batch."""

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch.utils import data

from ...decorator.loaders import TorchLoader
from ...errors import CacheError, printable
from ...loader.dataloader import find_cache
from ...loader.device import check_device
from ...runtime import machine
from ...runtime.progress import say
from ...storage.locations import resolve_location
from ..bench.report import as_lines
from ..cache_options import build_on_disk
from ..commands.bench import BATCH_SIZE, measure
from ..shared import users_code
from .loaders import ScriptLoaders, is_cacheable

_Result = tuple[dict[str, Any], list[str]]


class _FirstBatch(Iterator[Any]):
    """Stops at `next()`. Frameworks call `iter()` before they make their other loaders."""

    def __init__(self, loader: TorchLoader, stop: Callable[[TorchLoader], NoReturn]) -> None:
        self._loader, self._stop = loader, stop

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        self._stop(self._loader)


class StoppingLoaders(ScriptLoaders):
    def add(self, loader: TorchLoader, has_num_workers: bool) -> None:
        super().add(loader, has_num_workers)
        cls, own = type(loader), type(loader).__iter__
        # A subclass may never call PyTorch's __iter__, and then the script would train.
        if loader in self._made and own is not data.DataLoader.__iter__ and own.__module__ != __name__:

            def __iter__(loader: TorchLoader) -> Any:
                return _FirstBatch(loader, self._stop) if self._is_scripts(loader) else own(loader)

            cls.__iter__ = __iter__  # type: ignore[method-assign, assignment]

    def iterator(self, loader: TorchLoader) -> Iterator[Any] | None:
        return _FirstBatch(loader, self._stop) if self._is_scripts(loader) else None

    def finish(self) -> None:
        say("the script asked no DataLoader for a batch in its first process, so that ran to its end")

    def _stop(self, asked: TorchLoader) -> NoReturn:
        """End the process at once. An exception would run the script's handlers, which may save its model."""
        if asked not in self._made:
            self.add(asked, False)
        try:
            with self._working():
                code = self._build_or_bench()
        except KeyboardInterrupt:
            code = 130
        except Exception as error:
            traceback.print_exception(error)
            code = 1
        for stream in (sys.stdout, sys.stderr, sys.__stdout__):
            if stream is not None:
                stream.flush()
        os._exit(code)

    def _build_or_bench(self) -> int:
        """Do so for each dataset, and return the exit code."""
        arguments, is_first = self._arguments, machine.rank() == 0
        if arguments.bench and not is_first:  # The ranks would compete for the cores.
            return 0
        datasets: dict[int, tuple[TorchLoader, str]] = {}
        for loader, made in list(self._made.items()):
            datasets.setdefault(id(loader.dataset), (loader, made.line))
        results, lines = [], []
        for loader, line in datasets.values():
            name = f"{type(loader.dataset).__name__} of {line}"
            try:
                if not is_cacheable(loader.dataset):
                    raise CacheError("A cache takes a dataset with __getitem__ and __len__.")
                with users_code():
                    result, text = self._bench(loader, name) if arguments.bench else self._build(loader, name)
            except (CacheError, OSError) as error:
                say(f"error: {name}:", *str(error).splitlines())
                result, text = {"error": str(error)}, []
            results.append({"loader": line, **result})
            lines += [*text, ""] if text else []
        if lines and arguments.build_only:
            root = resolve_location(arguments.path)
            lines.append(f"To train from that, leave --build-only out, and pass --path {root}")
        if is_first and (arguments.json or lines):
            print(json.dumps(results, indent=2) if arguments.json else printable(*lines), file=sys.__stdout__)
        return int(any("error" in result for result in results))

    def _build(self, loader: TorchLoader, name: str) -> _Result:
        if (cached := find_cache(loader.dataset)[0]) is not None:
            result = {**cached.explain().as_dict(), "built": False, "seconds": 0.0}
            return result, [f"{name}: the script caches it by itself."]
        result, lines = build_on_disk(loader.dataset, None, self._arguments)
        return result, [f"{name}:", *lines]

    def _bench(self, loader: TorchLoader, name: str) -> _Result:
        check_device(self._arguments.device)
        if loader.batch_sampler is None:
            raise CacheError(
                "Its loader has batch_size=None, and the benchmark needs one that makes batches."
            )
        size = getattr(loader.batch_sampler, "batch_size", None) or BATCH_SIZE
        settings = {"collate_fn": loader.collate_fn, "worker_init_fn": loader.worker_init_fn}
        result = measure(loader.dataset, None, name, size, self._arguments, **settings)
        return result, as_lines(result)
