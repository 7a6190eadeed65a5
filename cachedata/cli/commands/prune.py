"""`cachedata prune`: removes caches, and nothing else."""

import argparse
import time
from pathlib import Path
from typing import Any

from ...errors import CacheError
from ...runtime.sizes import format_bytes
from ...storage.locations import root_at
from ...storage.root import Cache, CacheRoot
from ..shared import Commands, add_command, add_path, at_least, counted, path_of, show

_USELESS = ("unfinished", "damaged", "stale", "replaced")
#: Of the last two, we cannot tell which files are ours.
_SPARED = ("building", "newer", "unreadable")


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "prune",
        run,
        "remove caches that are of no more use",
        "Removes the caches that `cachedata ls` shows as unfinished, damaged, stale or replaced. It never "
        "removes one that is being built, or a file that cachedata did not write.",
    )
    add_path(parser)
    parser.add_argument("--all", action="store_true", help="remove the ready caches too")
    parser.add_argument(
        "--older-than", type=at_least(0), metavar="DAYS", help="remove those built longer ago than that too"
    )
    parser.add_argument("--dry-run", action="store_true", help="say what would go, and remove nothing")


def run(arguments: argparse.Namespace) -> int:
    removed, kept, lines, total = [], [], [], 0
    root, verb = root_at(path_of(arguments)), "Would remove" if arguments.dry_run else "Removed"
    for cache in root.find():
        entry = {"path": str(cache.folder), "state": cache.state, "nbytes": (nbytes := root.nbytes(cache))}
        if _is_chosen(cache, arguments) and (arguments.dry_run or _remove(root, cache)):
            removed.append(entry)
            total += nbytes
            lines.append(f"{verb} {cache.folder} ({cache.state}, {format_bytes(nbytes)})")
            if not arguments.dry_run and _has_more(cache):
                lines[-1] += ", but for files that are not cachedata's"
        else:
            kept.append(entry)
            if cache.state != "ready":
                lines.append(f"Kept {cache.folder} ({cache.state})")
    lines.append(f"{verb} {counted(len(removed), 'cache')}, {format_bytes(total)}.")
    if ready := sum(entry["state"] == "ready" for entry in kept):
        lines[-1] += f" Kept {counted(ready, 'ready cache')}, which only --all or --older-than removes."
    result = {"dry_run": arguments.dry_run, "removed": removed, "kept": kept, "nbytes": total}
    show(arguments, result, *lines)
    return 0


def _has_more(cache: Cache[Any]) -> bool:
    return cache.folder.exists() if isinstance(cache.folder, Path) else bool(cache.folder.objects())


def _is_chosen(cache: Cache[Any], arguments: argparse.Namespace) -> bool:
    if cache.state in _SPARED or (isinstance(cache.folder, Path) and cache.folder.is_symlink()):
        return False
    days = (time.time() - cache.manifest.created) / 86400 if cache.manifest else 0
    old = arguments.older_than is not None and days > arguments.older_than
    return cache.state in _USELESS or arguments.all or old


def _remove(root: CacheRoot[Any], cache: Cache[Any]) -> bool:
    try:
        return root.remove(cache)
    except OSError as error:
        fix = "Check its permissions and, on Windows, that no program is using it."
        raise CacheError(f"{cache.folder} cannot be removed: {error}. {fix}") from error
