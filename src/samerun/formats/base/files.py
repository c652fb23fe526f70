"""The files and folders that formats look at. They may lie in a store, or inside an archive."""

import json
import posixpath
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from samerun.core.errors import DamageError, DamageKind, OutsideError, UnsupportedError
from samerun.core.source import Range
from samerun.core.words import natural
from samerun.formats.base import limits
from samerun.storage import Store
from samerun.storage.text import decode_unicode

HEAD_BYTES = 512
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError, struct.error)
"""What Python raises when parsed data is not of the form that the code expects."""


class ForeignError(UnsupportedError):
    """No kind of checkpoint. In a folder such a file is listed as unread; any other UnsupportedError stops the read."""


class File(NamedTuple):
    """`size` bytes from `offset` on in the store's file `name`. The methods' offsets count from there."""

    store: Store
    name: str
    offset: int
    size: int

    @classmethod
    def whole(cls, store: Store, name: str) -> "File":
        return cls(store, name, 0, store.size(name))

    @property
    def span(self) -> Range:
        return Range(self.name, self.offset, self.size)

    def head(self) -> bytes:
        return self.read(0, min(self.size, HEAD_BYTES))

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        """For headers and plain values, never for tensors."""
        part = self.slice(offset, self.size - offset if length is None else length)
        if part.size > limits.HEADER_BYTES:
            raise self.unsupported(f"a header or plain value of {part.size:,} bytes is past the limit of 100 MB")
        return self.store.read(self.name, part.offset, part.size)

    def slice(self, offset: int, length: int) -> "File":
        if offset < 0 or length < 0:
            raise self.damaged(f"impossible range of {length} bytes at {offset}")
        if offset + length > self.size:
            raise self.cut_short(offset + length)
        return File(self.store, self.name, self.offset + offset, length)

    def text(self) -> str:
        return decode_unicode(self.read())

    def json(self) -> Any:
        with self.parsing("the JSON"):
            return parse_json(self.text())

    def damaged(
        self, reason: str, offset: int | None = None, length: int | None = None, *, kind: DamageKind = "corrupt"
    ) -> DamageError:
        if offset is None and self.size != self.store.size(self.name):
            offset, length = 0, self.size
        start = None if offset is None else self.offset + offset
        return DamageError(reason, kind=kind, file=self.store.describe(self.name), offset=start, length=length)

    def cut_short(self, needed: int) -> DamageError:
        if self.offset + self.size != self.store.size(self.name):
            return self.damaged(f"the {self.size:,} bytes at {self.offset:,} should be at least {needed:,}")
        reason = f"the file is cut short: it has {self.offset + self.size:,} bytes"
        reason += f" and needs at least {self.offset + needed:,}"
        return self.damaged(reason, self.size, needed - self.size, kind="truncated")

    def unsupported(self, reason: str, fix: str | None = None) -> UnsupportedError:
        return UnsupportedError(reason, file=self.store.describe(self.name), fix=fix)

    def foreign(self, reason: str, fix: str | None = None) -> ForeignError:
        return ForeignError(reason, file=self.store.describe(self.name), fix=fix)

    @contextmanager
    def parsing(self, what: str) -> Iterator[None]:
        """Within this, data of the wrong form is damage, and an error that names no file names this one."""
        try:
            yield
        except RecursionError:
            raise self.unsupported(f"{what} is nested too deeply") from None
        except MALFORMED as error:
            raise self.damaged(f"{what} is malformed ({explain(error)})") from None
        except UnsupportedError as error:
            if error.file:
                raise
            raise type(error)(error.reason, file=self.store.describe(self.name), fix=error.fix) from None


class Folder:
    """Each file is taken by one format. Names are relative POSIX paths."""

    def __init__(self, location: str, name: str, path: str = "") -> None:
        self.location = location
        self.name = name
        self.path = path
        """From the checkpoint's root."""
        self.files: dict[str, File] = {}
        """Those right in this folder that no format has taken yet."""
        self.folders: dict[str, Folder] = {}
        self.unread: dict[str, str] = {}

    @classmethod
    def of(cls, location: str, name: str, files: Iterable[tuple[str, File]]) -> "Folder":
        root = cls(location, name)
        for path, file in sorted(files, key=lambda entry: natural(entry[0])):
            *steps, base = path.split("/")
            if len(steps) > limits.NESTING:
                raise UnsupportedError(f"folders are nested more than {limits.NESTING} deep", file=location)
            folder = root
            for step in steps:
                if step not in folder.folders:
                    folder.folders[step] = cls(folder.describe(step), step, posixpath.join(folder.path, step))
                    folder.folders[step].unread = root.unread
                folder = folder.folders[step]
            folder.files[base] = file
        return root

    def describe(self, name: str) -> str:
        return posixpath.join(self.location, name)

    def matching(self, pattern: str) -> list[re.Match[str]]:
        """The names of files that match all of a regular expression, in natural order."""
        return [match for match in map(re.compile(pattern).fullmatch, self.files) if match]

    def find(self, name: str) -> File | None:
        folder, base = self._holder(name)
        return folder.files.get(base) if folder else None

    def take(self, name: str) -> File:
        """Raises DamageError if there is no such file, and refuses a name that leads out of the folder."""
        folder, base = self._holder(name)
        if folder is None or base not in folder.files:
            raise self.missing(name)
        return folder.files.pop(base)

    def take_all(self) -> dict[str, File]:
        """Everything in and below this folder."""
        taken, self.files = self.files, {}
        for step, folder in self.folders.items():
            taken.update((f"{step}/{name}", file) for name, file in folder.take_all().items())
        self.folders = {}
        return taken

    def skip(self, name: str, reason: str) -> None:
        """List a file, or all in a subfolder, as unread."""
        below = [f"{name}/{inner}" for inner in self.folders.pop(name).take_all()] if name in self.folders else [name]
        self.files.pop(name, None)
        self.unread.update((posixpath.join(self.path, path), reason) for path in below)

    def missing(self, name: str) -> DamageError:
        return DamageError("the file is missing", kind="missing", file=self.describe(name))

    def unfinished(self, sign: str) -> DamageError:
        return DamageError(f"the save did not finish: {sign}", kind="incomplete", file=self.location)

    def unsupported(self, reason: str, fix: str | None = None) -> UnsupportedError:
        return UnsupportedError(reason, file=self.location, fix=fix)

    def require_inside(self, name: str) -> None:
        if name.startswith(("/", "\\")) or ".." in re.split(r"[/\\]", name) or "://" in name or "\0" in name:
            raise OutsideError(name, file=self.location)

    def _holder(self, name: str) -> "tuple[Folder | None, str]":
        self.require_inside(name)
        *steps, base = posixpath.normpath(name).split("/")
        folder: Folder | None = self
        for step in steps:
            folder = folder.folders.get(step) if folder else None
        return folder, base


def parse_json(text: str, **options: Any) -> Any:
    require_few_fields(text)
    return json.loads(text, **options)


def require_few_fields(text: str) -> None:
    """Refuse JSON with too many fields. Call it before parsing: a few bytes make an object."""
    if len(text) > 2 * limits.HEADER_FIELDS and sum(map(text.count, "[{,")) > 2 * limits.HEADER_FIELDS:
        raise UnsupportedError("its JSON is past the limit of 8 million fields")


def explain(error: Exception) -> str:
    return (f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split()))[:200]
