"""What the user asked of a build, and what it gives back."""

from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import CacheError
from ..records.layout import Store
from ..runtime.sizes import parse_bytes
from ..storage.backends import BACKENDS
from ..storage.locations import resolve_location
from ..storage.manifest import COMPRESSIONS
from ..storage.sources import SourceFiles
from ..storage.urls import Url
from ..tracing.plan import Plan


class Skipped(NamedTuple):
    """A sample that could not be read. `index` counts in the source."""

    index: int  # type: ignore[assignment]
    file: str | None
    error: str


class BuildResult(NamedTuple):
    plan: Plan
    store: Store
    skipped: list[Skipped]
    #: Whether it was on disk already.
    found: bool = False
    #: Under `max_bytes`, the source's first sample that is not stored. None if all are.
    end: int | None = None
    #: The files that it was made from.
    sources: SourceFiles | None = None
    #: How many samples have an encoded image.
    encoded: int = 0
    #: The budget that the build set itself, for want of memory or disk space.
    fitted: int | None = None

    def covers(self, index: int) -> bool:
        return self.end is None or index < self.end


@dataclass(frozen=True)
class Options:
    #: None for the memory store.
    root: Path | Url | None
    #: None if a cache of any kind will do.
    backend: str | None
    compression: str | None
    skip: bool
    num_workers: int | None
    progress: bool
    executor: Executor | None = None
    max_bytes: int | None = None
    short_side: int | None = None
    quality: int | None = None
    #: Whether a build may raise BetterRecorded.
    may_record: bool = False

    def limited(self, max_bytes: Any, short_side: Any) -> "Options":
        whole = isinstance(short_side, Integral) and not isinstance(short_side, bool)
        if short_side is not None and not (whole and short_side > 0):
            raise CacheError(f"short_side is {short_side!r}. Pass a whole number of pixels, such as 256.")
        return replace(self, max_bytes=parse_bytes(max_bytes), short_side=short_side and int(short_side))

    @classmethod
    def checked(
        cls,
        backend: Any,
        path: Any,
        compression: Any,
        on_error: Any,
        num_workers: Any,
        progress: bool,
        quality: Any = None,
    ) -> "Options":
        if backend not in (None, "memory", *BACKENDS):
            *others, last = map(repr, ["memory", *BACKENDS])
            raise CacheError(f"There is no backend {backend!r}. Pass {', '.join(others)} or {last}.")
        if backend == "memory" and path is not None:
            raise CacheError("The memory backend has no path. Leave one of the two out.")
        if compression not in (None, *COMPRESSIONS):
            raise CacheError(
                f"There is no compression {compression!r}. Pass 'jpeg' or 'zstd', or leave it out."
            )
        if compression == "zstd" and backend not in (None, "zarr"):
            raise CacheError(f"The {backend} backend has no compression 'zstd'. Pass backend='zarr'.")
        if quality is not None:
            if not isinstance(quality, Integral) or isinstance(quality, bool) or not 1 <= int(quality) <= 100:
                raise CacheError(f"quality is {quality!r}. Pass a whole number from 1 to 100, such as 90.")
            if compression == "zstd":
                raise CacheError(
                    "quality= is that of JPEG. Pass compression='jpeg', or leave one of them out."
                )
            compression, quality = "jpeg", int(quality)
        if on_error not in ("raise", "skip"):
            raise CacheError(f"on_error is {on_error!r}. Pass 'raise' or 'skip'.")
        if num_workers is not None and (not isinstance(num_workers, int) or num_workers < 0):
            raise CacheError(
                f"num_workers is {num_workers!r}. Pass 0 or more, or leave it out to use all cores."
            )
        backend = "zarr" if compression == "zstd" else backend
        root = resolve_location(path) if backend in BACKENDS or path is not None else None
        return cls(root, backend, compression, on_error == "skip", num_workers, progress, quality=quality)

    def with_executor(self, executor: Any) -> "Options":
        """Check a URL and an executor against the other options, and adapt those to them."""
        root = self.root
        if executor is None and not isinstance(root, Url):
            return self
        if executor is not None and not isinstance(executor, Executor):
            is_client = hasattr(executor, "get_executor")
            fix = "client.get_executor()" if is_client else "a concurrent.futures.Executor"
            raise CacheError(f"executor is a {type(executor).__name__}. Pass {fix}.")
        if root is None:
            raise CacheError(
                "An executor's workers write to a store. Pass path=, a folder or URL that all share."
            )
        if self.backend not in (None, "zarr"):
            cause = "A URL holds" if isinstance(root, Url) else "An executor's workers write"
            raise CacheError(f"{cause} only zarr caches. Leave backend out, or pass 'zarr'.")
        if isinstance(root, Url) and root.is_private:
            if executor is not None and not isinstance(executor, ThreadPoolExecutor):
                raise CacheError(f"No other process sees {root}. Pass another path, or leave executor out.")
            return replace(self, backend="zarr", num_workers=0)
        return replace(self, backend="zarr", executor=executor)
