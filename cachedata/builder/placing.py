"""Checks a URL and an executor against the other options, and adapts those to them."""

from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ..errors import CacheError
from ..storage.urls import Url
from .options import Options


def placed(options: Options, executor: Any) -> Options:
    root = options.root
    if executor is None and not isinstance(root, Url):
        return options
    if executor is not None and not isinstance(executor, Executor):
        is_client = hasattr(executor, "get_executor")
        fix = "client.get_executor()" if is_client else "a concurrent.futures.Executor"
        raise CacheError(f"executor is a {type(executor).__name__}. Pass {fix}.")
    if root is None:
        raise CacheError(
            "An executor's workers write to a store. Pass path=, a folder or URL that all share."
        )
    if options.backend not in (None, "zarr"):
        cause = "A URL holds" if isinstance(root, Url) else "An executor's workers write"
        raise CacheError(f"{cause} only zarr caches. Leave backend out, or pass 'zarr'.")
    if isinstance(root, Url) and root.is_private:
        if executor is not None and not isinstance(executor, ThreadPoolExecutor):
            raise CacheError(f"No other process sees {root}. Pass another path, or leave executor out.")
        return replace(options, backend="zarr", num_workers=0)
    return replace(options, backend="zarr", executor=executor)
