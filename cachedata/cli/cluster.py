"""The Dask cluster of `cachedata build --scheduler`."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from ..errors import CacheError
from ..storage.urls import without_secrets


@contextmanager
def executor_at(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    from ..runtime.progress import say

    try:
        from distributed import Client
    except ImportError:
        raise CacheError("--scheduler needs `pip install 'cachedata[dask]'`.") from None
    try:
        if not address:  # Dask would start a cluster of its own.
            raise ValueError("the address is empty")
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise CacheError(
            f"There is no Dask scheduler at {without_secrets(address)!r}: {without_secrets(str(error))}",
            "Start one with `dask scheduler`, and pass the address that it prints.",
        ) from None
    with client:
        if not client.nthreads():
            say("the cluster has no workers yet, so a build will wait for them")
        yield client.get_executor()
