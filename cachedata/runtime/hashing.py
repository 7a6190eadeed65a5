"""The short hash that names caches and the parts of fingerprints."""

import hashlib
from typing import Any


def hash_of(value: Any) -> str:
    """Hash plain values, which may be nested in lists, tuples and dicts."""
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:16]
