"""`cachedata ls`: the caches in a root."""

import argparse
from datetime import UTC, datetime
from typing import Any

from ...errors import printable
from ...runtime.sizes import format_bytes
from ...storage.locations import root_at
from ...storage.root import Cache
from ..shared import Commands, add_command, add_path, counted, path_of, show

_HEADER = ("Name", "State", "Backend", "Samples", "Size", "Built", "Dataset", "Cached steps")


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "ls",
        run,
        "list the caches in a root",
        "Lists each cache with its state: ready, replaced (a later build took its place), stale (a "
        "recomputed sample differed), building, unfinished, damaged, newer (a later release wrote it) or "
        "unreadable. It looks at manifests and file sizes, and not at the source.",
    )
    add_path(parser)


def run(arguments: argparse.Namespace) -> int:
    root = root_at(path_of(arguments))
    entries = [_describe(cache, root.nbytes(cache)) for cache in root.find()]
    rows = [_HEADER, *(tuple(map(printable, _row(entry))) for entry in entries)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if entries else []
    size = format_bytes(sum(entry["nbytes"] for entry in entries))
    total = f"{counted(len(entries), 'cache')}, {size}, in {root.location}"
    show(arguments, entries, *table, total)
    return 0


def _row(entry: dict[str, Any]) -> tuple[str, ...]:
    samples = "" if entry["samples"] is None else f"{entry['samples']:,}"
    scaled = [f"{name}={entry[name]}" for name in ("short_side", "quality") if entry[name]]
    return (
        entry["name"],
        entry["state"],
        "+".join(filter(None, (entry["backend"], entry["compression"]))),
        f"{samples} of {entry['part_of']:,}" if entry["part_of"] else samples,
        format_bytes(entry["nbytes"]),
        (entry["created"] or "")[:16].replace("T", " "),
        " ".join(filter(None, (entry["dataset"], entry["source"]))),
        ", ".join(entry["cached"] + scaled),
    )


def _describe(cache: Cache[Any], nbytes: int) -> dict[str, Any]:
    manifest = cache.manifest
    description: dict[str, Any] = {
        "name": cache.folder.name,
        "path": str(cache.folder),
        "state": cache.state,
        "problem": cache.error and str(cache.error),
        "nbytes": nbytes,
        "backend": manifest and manifest.backend,
        "compression": manifest and manifest.compression,
        "samples": manifest and manifest.length,
        "part_of": manifest.total - len(manifest.all_skipped) if manifest and manifest.partial else None,
        "short_side": manifest and manifest.short_side,
        "quality": manifest and manifest.quality,
        "encoded": manifest and (manifest.encoded or 0),
        "skipped": manifest and len(manifest.all_skipped),
        "created": manifest and datetime.fromtimestamp(manifest.created, UTC).astimezone().isoformat(),
        "dataset": manifest and manifest.dataset,
        "source": manifest and manifest.source,
        "cached": [step for entry in manifest.transforms for step in entry["cached"]] if manifest else [],
        "route": manifest and ("recorded" if manifest.loads else "split"),
    }
    if manifest and (loads := manifest.loads):
        part_of = loads["samples"] if loads["covered"] < loads["samples"] else None
        description |= {"samples": loads["covered"], "part_of": part_of, "cached": loads["functions"]}
    return description
