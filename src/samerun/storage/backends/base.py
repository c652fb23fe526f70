"""What every backend does: list, fetch a range, write, and try again after a transient fault."""

import functools
import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import fsspec

from samerun.core.errors import NotFoundError, ReadError, SamerunError, UsageError, missing_extra
from samerun.storage.backends import faults
from samerun.storage.listing import Stamp, changed
from samerun.storage.locations import display, join

T = TypeVar("T")

CONNECTIONS = 64
SILENCE_SECONDS = 60
PAUSES = (0.1, 0.3, 0.8, 2.0, 4.0)
"""The longest wait before each further attempt, in seconds."""

_EXTRAS = {
    "s3": ("s3", "s3a"),
    "gcs": ("gs", "gcs"),
    "azure": ("az", "abfs", "abfss"),
    "hf": ("hf",),
    "http": ("http", "https"),
}
# Our own generator: drawing from the global one would change the training run that we are called from.
_jitter = random.SystemRandom()


class UrlContents(NamedTuple):
    """What lies at a URL: a single file, or the files of a folder."""

    single: bool
    stamps: dict[str, Stamp]


class Backend(ABC):
    """One URL. Its methods raise only SamerunError, whose text holds no credentials. Picklable.

    A file is named relative to the URL; the empty name is the URL itself.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.scheme = url.partition("://")[0]
        self._failing = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url,)

    def contents(self) -> UrlContents:
        """Every file at or below the URL, as it is now."""
        return self._with_retries(self._contents)

    def subfolders_and_files(self) -> tuple[list[str], list[str]]:
        folders, files = self._with_retries(self._one_level)
        return sorted(folders), sorted(files)

    def fetch(self, name: str, offset: int, length: int, stamp: Stamp) -> bytes:
        """Exactly these bytes of a file that was listed with `stamp`."""

        def exactly() -> bytes:
            try:
                data = self._fetch(name, offset, length, stamp)
            except FileNotFoundError:
                raise ReadError("the file was deleted while it was being read", file=self.describe(name)) from None
            if len(data) < length:
                raise faults.ShortRead(f"a short read: the server sent {len(data):,} of {length:,} bytes at {offset:,}")
            if len(data) > length:
                raise self._ignores_range(name)
            return data

        return self._with_retries(exactly, name)

    def write(self, data: bytes) -> None:
        try:
            self._with_retries(lambda: self._write(data))
        except ReadError as error:
            raise SamerunError(f"cannot be written: {error.reason}", file=error.file, fix=error.fix) from None

    def describe(self, name: str = "") -> str:
        return display(self._url_of(name))

    @abstractmethod
    def _contents(self) -> UrlContents: ...

    @abstractmethod
    def _one_level(self) -> tuple[list[str], list[str]]: ...

    @abstractmethod
    def _fetch(self, name: str, offset: int, length: int, stamp: Stamp) -> bytes: ...

    def _write(self, data: bytes) -> None:
        raise UsageError(f"samerun does not write to {self.scheme}:// URLs", file=self.describe())

    def _connect(self) -> tuple[Any, str]:
        system, path = fsspec.url_to_fs(self.url)
        return system, path

    @functools.cached_property
    def _opened(self) -> tuple[Any, str]:
        """The fsspec file system, and the URL as a path in it."""
        try:
            fsspec.get_filesystem_class(self.scheme)
        except ValueError:
            raise UsageError(f"fsspec knows no {self.scheme}:// storage", file=self.describe()) from None
        except ImportError as error:
            extra = next((extra for extra, schemes in _EXTRAS.items() if self.scheme in schemes), None)
            raise (missing_extra(extra, f"{self.scheme}://") if extra else UsageError(str(error))) from None
        return self._connect()

    def _url_of(self, name: str) -> str:
        return join(self.url, name) if name else self.url

    def _check_answer(
        self, name: str, offset: int, length: int, stamp: Stamp, content_range: str | None, version: str | None
    ) -> None:
        """Hold an answer's headers against the request, before a body of any size is read."""
        if version != stamp[1]:
            raise changed(self.describe(name))
        if content_range is None and length == stamp[0]:
            return
        match = re.fullmatch(r"bytes[ =](\d+)-(\d+)/(\d+|\*)", content_range or "")
        if match and match[3] not in ("*", str(stamp[0])):
            raise changed(self.describe(name))
        if not match or int(match[1]) != offset or int(match[2]) >= offset + length:
            raise self._ignores_range(name)

    def _ignores_range(self, name: str) -> ReadError:
        return ReadError(
            "the server ignores Range requests",
            file=self.describe(name),
            fix="Download the file, or serve it from a server that answers them.",
        )

    def _with_retries(self, request: Callable[[], T], name: str = "") -> T:
        # Once a request has used up its attempts, others get one each until any succeeds: an outage ends a check soon.
        pauses = iter(PAUSES)
        while True:
            try:
                result = request()
            except SamerunError:
                raise
            except FileNotFoundError:
                raise NotFoundError("no such file or folder", file=self.describe(name)) from None
            except Exception as error:
                if not faults.is_transient(error):
                    raise faults.explain(error, self._url_of(name)) from None
                pause = None if self._failing else next(pauses, None)
                if pause is None:
                    self._failing = True
                    raise faults.explain(error, self._url_of(name)) from None
                time.sleep(pause * _jitter.uniform(0.5, 1))
            else:
                self._failing = False
                return result
