"""Keeps compiled loops on disk, in a way that processes can share.

Numba numbers its files in an index, which it updates without a lock: two processes that save different
signatures can take one number, and later runs then get the wrong machine code. Here a signature names its own
file, and a digest in the file shows that the code is whole and was compiled for it.
"""

import os
import pickle
import uuid
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from ...runtime.log import ignoring_errors
from . import background

_DIGEST_BYTES = sha256().digest_size


class LoopCache(FunctionCache):
    """Numba's cache of one function. Whatever goes wrong with the disk costs a compilation, and no more."""

    def __init__(self, loop: Any) -> None:
        super().__init__(loop)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _Files(Path(self.cache_path), self._impl.filename_base, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        if not (is_saved := partial(self._is_saved, signature, context))():
            background.on_miss(self._py_func, signature, is_saved)
        with ignoring_errors("loading a compiled loop"):
            return super().load_overload(signature, context)
        return None

    def _is_saved(self, signature: Any, context: Any) -> bool:
        return os.path.exists(self._cache_file.path(self._index_key(signature, context.codegen())))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with ignoring_errors("saving a compiled loop"):
            super().save_overload(signature, compiled)


class _Files:
    """A file for each key, which is numba's description of a signature, a processor and the bytecode."""

    def __init__(self, folder: Path, name: str, source_stamp: Any) -> None:
        self._folder, self._name, self._stamp = folder, name, source_stamp

    def load(self, key: Any) -> Any:
        try:
            content = self.path(key).read_bytes()
        except FileNotFoundError:
            return None
        digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        return pickle.loads(code) if digest == self._digest(key, code) else None

    def save(self, key: Any, compiled: Any) -> None:
        code, temporary = dumps(compiled), self._folder / f"{self._name}.{uuid.uuid4().hex[:16]}.tmp"
        try:
            temporary.write_bytes(self._digest(key, code) + code)
            os.replace(temporary, self.path(key))
        finally:
            temporary.unlink(missing_ok=True)

    def path(self, key: Any) -> Path:
        return self._folder / f"{self._name}.{sha256(repr(key).encode()).hexdigest()[:16]}.nbc"

    def _digest(self, key: Any, code: bytes) -> bytes:
        return sha256(repr((numba.__version__, self._name, self._stamp, key)).encode() + code).digest()
