"""The library's own exceptions and warnings."""


class CacheError(RuntimeError):
    """Something that cachedata was asked to do cannot be done. The message names the cause and the fix."""


class CacheWarning(UserWarning):
    """Results are still right, but cachedata is not helping as much as it could."""


class Damaged(CacheError):
    """A cache's files are not as they were written."""

    def __init__(self, cause: str, folder: object = None) -> None:
        super().__init__(cause, folder)
        self.cause, self.folder = cause, folder

    def __str__(self) -> str:
        name, path = (f"The cache {self.folder}", self.folder) if self.folder else ("A cache", "FOLDER")
        return (
            f"{name} is damaged: {self.cause}.\n"
            f"Restore it from a copy, or remove it with `cachedata prune {path} --all` and build it again."
        )


class NewerFormat(CacheError):
    """A cache was written by a later release."""
