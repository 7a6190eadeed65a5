"""Objects at a URL, through fsspec. Transient errors are retried, and no message shows a credential."""

import errno
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from ..errors import CacheError

T = TypeVar("T")

#: The seconds before each new attempt.
PAUSES = (0.1, 0.4, 1.0, 3.0, 8.0)
#: A client has retries of its own. Once they have taken this many seconds, a second failure is the last.
_PATIENCE = 30
_AT_ONCE = 8
_URL = re.compile(r"(\w+::)*[a-zA-Z][\w+.-]*://")
_LOGIN = re.compile(r"(?<=://)([^/]*|[^/:@]*:(?!\d+/).*)@")
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_LASTING = (*_ABSENT, PermissionError, FileExistsError, NotImplementedError, ValueError, TypeError)
#: In the names of the clients' exceptions, and in the stores' error codes.
_ABOUT_CREDENTIALS = re.compile(r"Credential|Token|Auth|Login|SSO|MFA|Profile")
_ABOUT_NETWORK = re.compile(r"Connect|Timeout")
_NO_ROUTE = errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH
_TIME_KEYS = ("LastModified", "mtime", "last_modified", "updated", "created")
#: By process, since an async file system is useless after a fork. A child keeps its parent's alive all the
#: same: their finalizers would close connections that the parent still uses.
_systems: dict[tuple[int, str], tuple[Any, str]] = {}


class Unreachable(CacheError):
    """The network or the store was down through all the retries. Only then may a local copy stand in."""


class Denied(CacheError):
    """The store does not allow it. S3 says that of a missing object too, to those who may not list."""


class Absent(CacheError):
    """There is no such object, or no such bucket."""


class Conflict(CacheError):
    """An object is there already, with other content."""


class Listed(NamedTuple):
    """An object's entry in a listing. What the store does not say is None."""

    size: int | None
    #: In Unix seconds.
    written: float | None


def is_url(path: Any) -> bool:
    return isinstance(path, Url) or (isinstance(path, str) and _URL.match(path) is not None)


def without_secrets(text: str) -> str:
    return _LOGIN.sub("", text).partition("?")[0]


@dataclass(frozen=True, repr=False)
class Url:
    """A folder or an object. It prints without its credentials, and holds no connection."""

    _base: str
    _below: str = ""
    #: Whether a cache that is found or built here is wanted on this machine too.
    fetching: bool = True

    @classmethod
    def of(cls, path: "str | Url") -> "Url":
        if isinstance(path, Url):
            return path
        url = cls(path if path.endswith("://") else path.rstrip("/"))
        if "?" in path or (path.startswith(("s3://", "s3a://")) and _LOGIN.search(path)):
            raise CacheError(
                f"The URL {url} cannot carry keys or a query. Set them in the environment, as with "
                "AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL, or in fsspec's configuration."
            )
        return url

    def __repr__(self) -> str:
        return without_secrets(self._base) + self._below

    def __truediv__(self, name: str) -> "Url":
        return replace(self, _below=f"{self._below}/{name}")

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def is_private(self) -> bool:
        """Whether no other process can see it."""
        return self._base.startswith("memory://")

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        return self._tried("read", lambda system, path: system.cat_file(path, start=start, end=end))

    def read_if_there(self) -> bytes | None:
        try:
            return self.read()
        except Absent:
            return None
        except Denied as denied:
            with suppress(Denied):
                if self.name not in replace(self, _below=self._below.rpartition("/")[0]).children():
                    return None
            raise denied

    def write(self, data: bytes) -> None:
        self._tried("written", lambda system, path: _put(system, path, data))

    def create(self, data: bytes) -> None:
        """Write an object, but never change one that exists. Raises Conflict if that has other content."""

        def create(system: Any, path: str) -> bool:
            try:
                _put(system, path, data, mode="create")
            except OSError as error:  # Stores word their refusals in many ways.
                try:
                    return system.cat_file(path) == data
                except Exception:
                    raise error from None
            return True

        if not self._tried("written", create):
            raise Conflict(
                f"{self} was written twice, with different content. Check that the dataset gives the same "
                "samples on every worker, and run again."
            )

    def delete(self) -> None:
        def delete(system: Any, path: str) -> None:
            system.rm_file(path)
            if not system.async_impl:  # Where folders exist, those that are now empty go too.
                with suppress(OSError):
                    for _ in range(self._below.count("/") - 1):
                        system.rmdir(path := path.rpartition("/")[0])

        with suppress(Absent):
            self._tried("removed", delete)

    def children(self) -> list[str]:
        with suppress(Absent):
            paths = self._tried("listed", lambda system, path: system.ls(path, detail=False))
            return sorted({path.rstrip("/").rpartition("/")[2] for path in paths})
        return []

    def objects(self) -> dict[str, Listed]:
        """Return all objects below this folder, by their names relative to it."""

        def find(system: Any, path: str) -> dict[str, Listed]:
            found = system.find(path, detail=True).items()
            return {name[len(path) + 1 :]: Listed(info["size"], _time_in(info)) for name, info in found}

        with suppress(Absent):
            try:
                return self._tried("listed", find)
            except Denied:  # Finding nothing, a client asks for an object of the folder's name.
                if self.children():
                    raise
        return {}

    def _tried(self, verb: str, action: Callable[[Any, str], T]) -> T:
        start = time.monotonic()
        for attempt, pause in enumerate((*PAUSES, None), 1):
            try:
                system, base = self._system()
                return action(system, base + self._below)
            except CacheError:
                raise
            except Exception as error:
                kind, lasting = _classified(error)
                cause = self._scrubbed(f"{type(error).__name__}: {error}")
            if lasting or pause is None or (attempt > 1 and time.monotonic() - start > _PATIENCE):
                break
            time.sleep(pause)
        # Out here it has no context, whose text might hold a credential.
        fix = "the network and the store"
        if kind is not Unreachable:
            fix = "the URL, the credentials and their rights"
        if kind is Denied and self._base.startswith("s3"):
            fix += " (even reading takes s3:ListBucket, beside s3:GetObject)"
        tries = f" in {attempt} attempts" if attempt > 1 else ""
        raise kind(f"{self} could not be {verb}{tries}: {cause}", f"Check {fix}, and run again.")

    def _system(self) -> tuple[Any, str]:
        # A client reads its settings once, and they may have been corrected since.
        settings = [item for item in os.environ.items() if item[0].startswith("AWS_")]
        key = os.getpid(), repr([self._base, settings, getattr(sys.modules.get("fsspec.config"), "conf", {})])
        if key not in _systems:
            try:
                from fsspec.core import url_to_fs

                system, path = url_to_fs(self._base, skip_instance_cache=True, use_listings_cache=False)
            except ImportError as error:
                fix = "Run `pip install 'cachedata[s3]'`" if self._base.startswith("s3") else error
                raise CacheError(f"{self} needs a package that is not installed. {fix}.") from None
            _systems.setdefault(key, (system, path.rstrip("/")))
        return _systems[key]

    def _scrubbed(self, text: str) -> str:
        for login in _LOGIN.findall(self._base):
            secret = login.partition(":")[2] or login
            for spelling in filter(None, (f"{login}@", secret, unquote(secret))):
                text = text.replace(spelling, "")
        return text


def at_once(action: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """Map `action` over `items`, with several requests under way."""
    pool = ThreadPoolExecutor(_AT_ONCE, "cachedata-transfer")
    try:
        yield from pool.map(action, items)
    finally:
        pool.shutdown(cancel_futures=True)


def _classified(error: Exception) -> tuple[type[CacheError], bool]:
    """Return what to raise for a client's error, and whether another attempt would be in vain."""
    if isinstance(error, _ABSENT):
        return Absent, True
    if isinstance(error, PermissionError):
        return Denied, True
    chain: list[BaseException] = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    names = " ".join(name for link in chain for name in _names_of(link))
    status = next(filter(None, map(_status_of, chain)), 0)
    if isinstance(error, _LASTING) or status in (401, 403) or _ABOUT_CREDENTIALS.search(names):
        return CacheError, True
    if status:
        is_down = status >= 500 or status in (408, 429)
    else:
        is_down = bool(_ABOUT_NETWORK.search(names)) or any(
            isinstance(link, socket.gaierror) or getattr(link, "errno", None) in _NO_ROUTE for link in chain
        )
    return Unreachable if is_down else CacheError, False


def _names_of(error: BaseException) -> list[str]:
    """Return the names of an error's classes, and botocore's code for it."""
    response = getattr(error, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    return [*(cls.__name__ for cls in type(error).__mro__), str(code)]


def _status_of(error: BaseException) -> int | None:
    """Return the HTTP status of an error of botocore, requests, aiohttp, Azure or gcsfs."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    values = (
        getattr(one, name, None) for one in (response, error) for name in ("status_code", "status", "code")
    )
    return next((value for value in values if isinstance(value, int)), None)


def _put(system: Any, path: str, data: bytes, **mode: str) -> None:
    if not system.async_impl:  # An object store has no folders, and this would make a bucket.
        system.makedirs(path.rpartition("/")[0], exist_ok=True)
    system.pipe_file(path, data, **mode)


def _time_in(info: dict[str, Any]) -> float | None:
    value = next((info[key] for key in _TIME_KEYS if key in info), None)
    with suppress(ValueError):
        value = datetime.fromisoformat(value) if isinstance(value, str) else value
    return value.timestamp() if isinstance(value, datetime) else value if type(value) is float else None
