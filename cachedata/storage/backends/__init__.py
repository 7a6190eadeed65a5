"""The back ends on disk. A new one is a module with the classes of `protocol.py`, and an entry here.

The classes are named and not imported, since `cachedata ls` reads this table without numpy.
"""

from pkgutil import resolve_name
from typing import Any, NamedTuple


class Backend(NamedTuple):
    #: Its `Reader` and its `Writer`, as "module:class".
    reader: str
    writer: str
    #: Patterns for the names of its files and its folders. Nothing else in a cache is ever read or removed.
    files: str
    folders: tuple[str, ...]
    #: The bytes that a cache takes beside its samples and its recipe: pages, metadata and the manifest.
    overhead: int


BACKENDS = {
    "lmdb": Backend("lmdb_backend:LmdbReader", "lmdb_backend:LmdbWriter", r"data\.mdb", (), 48 << 10),
    "zarr": Backend(
        "zarr_reader:ZarrReader",
        "zarr_writer:ZarrWriter",
        r"((records|fields)/)?zarr\.json|(index|records/\d+|fields/\w[\w.-]*)/(zarr\.json|c(\.\d+)+)",
        ("index", "(records|fields)(/[^/]+)?"),
        6 << 10,
    ),
}


def load_class(name: str) -> Any:
    return resolve_name(f"{__name__}.{name}")
