"""The bases of what the library itself raises and warns."""


class CacheError(RuntimeError):
    """Something that cachedata was asked to do cannot be done. The message names the cause and the fix."""


class CacheWarning(UserWarning):
    """Results are still right, but cachedata is not helping as much as it could."""
