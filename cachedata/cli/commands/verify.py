"""`cachedata verify`: compares caches with their checksums."""

import argparse
from typing import Any

from ...errors import CacheError, Damaged
from ...storage.local import LocalRoot
from ...storage.locations import root_at
from ...storage.root import Cache
from ...storage.urls import Url
from ..shared import Commands, add_command, add_path, path_of, show

_SHOWN = 20


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "verify",
        run,
        "check caches for damage",
        "Reads every sample, compares it with its checksum and names those that differ. It also says if a "
        "source file has changed, which is not damage. Exits with 1 if a cache is damaged or cannot be read.",
    )
    add_path(parser)


def run(arguments: argparse.Namespace) -> int:
    root = root_at(path_of(arguments))
    caches = root.find()
    finished = [cache for cache in caches if cache.state not in ("building", "unfinished")]
    if not finished:
        raise (caches and caches[0].error) or CacheError(f"There is no cache in {root.location}.")
    results = [_verify(cache) for cache in finished]
    show(arguments, results, *(line for result in results for line in _as_lines(result)))
    return 0 if all(result["ok"] for result in results) else 1


def _verify(cache: Cache[Any]) -> dict[str, Any]:
    from ...runtime.progress import progress_bar
    from ...storage.fetching import damaged_objects
    from ...storage.sources import source_change
    from ...storage.verify import damaged_files, damaged_samples

    folder, manifest, error = cache.folder, cache.manifest, cache.error
    files: list[str] = []
    samples: list[int] = []
    change, noun = None, "record" if manifest and manifest.loads else "sample"
    try:
        if manifest and not error and isinstance(folder, Url):
            with progress_bar(manifest.nbytes, shown=True, verb="verifying", in_bytes=True) as bar:
                if files := damaged_objects(folder, manifest, bar.update):
                    raise Damaged(f"checksums differ for {', '.join(files[:_SHOWN])}", folder)
        elif manifest and not error:
            files = damaged_files(folder, manifest)
            with progress_bar(manifest.length, shown=True, verb="verifying") as bar:
                samples = damaged_samples(folder, manifest, bar.update)
            if names := [*files, _name_samples(samples, noun)] if samples else files:
                LocalRoot.mark_stale(folder, cause := f"checksums differ for {' and '.join(names)}")
                raise Damaged(cause, folder)
            change = source_change(folder, manifest, remember=False)
    except CacheError as problem:
        error = problem
    return {
        "path": str(folder),
        "ok": error is None,
        "problem": error and str(error),
        "samples": manifest and manifest.length,
        "route": manifest and ("recorded" if manifest.loads else "split"),
        "partial": bool(manifest and manifest.partial),
        "damaged_samples": samples,
        "damaged_files": files,
        "source_change": change,
    }


def _name_samples(samples: list[int], noun: str) -> str:
    shown = ", ".join(map(str, samples[:_SHOWN])) + (", ..." if len(samples) > _SHOWN else "")
    return f"{noun}s {shown}" if len(samples) > 1 else f"{noun} {shown}"


def _as_lines(result: dict[str, Any]) -> list[str]:
    if result["problem"]:
        return result["problem"].splitlines()
    change = f" Its source differs: {result['source_change']}." if result["source_change"] else ""
    rest = " It is partial: the others are computed in each epoch." if result["partial"] else ""
    nouns = "records of loads" if result["route"] == "recorded" else "samples"
    return [f"{result['path']}: all {result['samples']:,} {nouns} are intact.{rest}{change}"]
