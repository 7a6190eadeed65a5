"""A root in a local folder. A build holds a lock on a `.partial` folder, and publishes it by renaming it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import count
from pathlib import Path

from ..errors import CacheError, Damaged, NewerFormat
from ..runtime.platform.files import remove, sync_folder, when_free
from . import files
from .files import LOCK, MANIFEST, MARKER, OWNER, STALE, UNFINISHED, WORK
from .lock import Busy, holding, is_held
from .manifest import Manifest
from .root import FOLDER_NAME, MARKER_TEXT, Cache, CacheRoot, State, mark_replaced
from .sources import source_change


class LocalRoot(CacheRoot[Path]):
    def list(self) -> Sequence[Cache[Path]]:
        root = self.location
        try:
            folders = sorted(Path(entry.path) for entry in os.scandir(root) if entry.is_dir())
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise CacheError(f"The folder {root} cannot be read: {error}. Check its permissions.") from error
        caches = [cache for cache in map(self.examine, folders) if cache is not None]
        mark_replaced(caches, ["ready"])
        return caches

    def find(self) -> Sequence[Cache[Path]]:
        caches = super().find()
        for cache in caches:
            if cache.state == "replaced" and cache.manifest:  # Its source files may have been put back since.
                with suppress(CacheError):
                    if not source_change(cache.folder, cache.manifest, remember=False):
                        cache.state = "ready"
        return caches

    def examine(self, folder: Path) -> Cache[Path] | None:
        named = FOLDER_NAME.fullmatch(folder.name)
        if named and folder.name.endswith(UNFINISHED):
            if not os.path.exists(folder / LOCK) and not _is_marked(folder):
                return None
            state: State = "building" if is_held(folder) else "unfinished"
            fix = "Wait for it" if state == "building" else "Run the same build again to finish it"
            return Cache(folder, state, error=CacheError(f"The build of {folder} has not finished. {fix}."))
        manifest = None
        try:
            manifest = Manifest.read(folder)
            manifest.check_files(folder)
            return Cache(folder, "stale" if os.path.exists(folder / STALE) else "ready", manifest)
        except NewerFormat as error:
            return Cache(folder, "newer", error=error)
        except Damaged as error:
            return Cache(folder, "damaged", manifest, error) if manifest or _is_marked(folder) else None
        except CacheError as error:
            return Cache(folder, "unreadable", error=error) if named else None

    def publish(self, work: Path, manifest: Manifest, name: str, renumber: bool = True) -> Cache[Path]:
        """Rename `work`. With `renumber`, the name gets a suffix if something that must stay has it."""
        manifest.write(work)
        target = self._vacate(name) if renumber else self.location / name
        when_free(work.rename, target)
        sync_folder(self.location)
        for path in list(_own_files(target)):
            if path.parent == target / WORK:
                remove(path)
        with suppress(OSError):
            (target / WORK).rmdir()
        return Cache(target, "ready", manifest)

    def _vacate(self, name: str) -> Path:
        target, suffixes = self.location / name, count(2)
        while True:
            old = None if target.is_symlink() else self.examine(target)
            if old and old.state in ("ready", "stale", "damaged"):  # The search found it, and rejected it.
                with suppress(OSError):
                    self.remove(old)
            if not os.path.lexists(target):
                return target
            target = self.location / f"{name}-{next(suffixes)}"

    def remove(self, cache: Cache[Path]) -> bool:
        with suppress(Busy), holding(cache.folder) if cache.state == "unfinished" else nullcontext():
            remove_own_files(cache.folder, cache.manifest)
            return True
        return False

    def nbytes(self, cache: Cache[Path]) -> int:
        total = 0
        for path in _own_files(cache.folder, cache.manifest):
            with suppress(OSError):  # A build's temporary files come and go.
                total += path.stat().st_size
        return total

    @staticmethod
    def _write(folder: Path, name: str, data: bytes) -> None:
        files.write_file(folder, name, data)


def stale_reason(folder: Path) -> str:
    """Return the reason that `mark_stale` recorded."""
    with suppress(OSError), (folder / STALE).open(encoding="utf-8", errors="replace") as file:
        return file.readline(300).strip()
    return "a sample was found to be wrong"


def remove_own_files(folder: Path, manifest: Manifest | None = None, keeping: tuple[str, ...] = ()) -> None:
    """Remove our files, and our folders if they are then empty. For a build, the caller holds the lock."""
    # The cache is absent from the first step, and the folder is recognized as ours until the last.
    order = {folder / MANIFEST: -1, folder / MARKER: 1, folder / LOCK: 2, folder / OWNER: 3}
    for path in sorted(_own_files(folder, manifest), key=lambda path: order.get(path, 0)):
        if path not in (folder / name for name in keeping):
            remove(path)
    for parent, _, _ in os.walk(folder, topdown=False):
        if parent == str(folder) or files.OWN_FOLDER.fullmatch(Path(parent).relative_to(folder).as_posix()):
            with suppress(OSError):
                os.rmdir(parent)


def _own_files(folder: Path, manifest: Manifest | None = None) -> Iterator[Path]:
    """Yield the files that we wrote: those in the manifest or, without one, those with our names."""
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            name = path.relative_to(folder).as_posix()
            stored = name in manifest.files if manifest else files.STORED_NAME.fullmatch(name)
            if (stored or files.AUXILIARY_NAME.fullmatch(name)) and not path.is_symlink():
                yield path


def _is_marked(folder: Path) -> bool:
    try:
        return (folder / MARKER).is_file() and (folder / MARKER).read_bytes() == MARKER_TEXT
    except OSError:
        return False
