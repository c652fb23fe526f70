"""Any fsspec file system. It does not say which version a range came from, so a change shows in the last listing."""

import os
import posixpath
from typing import Any

from samerun.core.errors import ReadError
from samerun.storage.atomic import TEMPORARY_SUFFIX
from samerun.storage.backends.base import Backend, UrlContents
from samerun.storage.backends.faults import is_refusal
from samerun.storage.listing import Stamp

_VERSION_FIELDS = ("generation", "ETag", "etag", "blob_id", "xet_hash", "mtime", "last_modified", "modify", "created")
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss"}


class FsspecBackend(Backend):
    def _contents(self) -> UrlContents:
        system, path = self._opened
        system.invalidate_cache()
        # Each wrong guess between file and folder costs round trips, so the name decides which is tried first.
        if "." not in posixpath.basename(path):
            # One may have the right to read an object, and none to list.
            try:
                stamps = self._below()
                if stamps:
                    return UrlContents(False, stamps)
            except OSError as error:
                if not is_refusal(error):
                    raise
        entry = system.info(path)
        # Some tools mark a folder with an empty object of its name.
        is_folder = entry["type"] == "directory"
        stamps = self._below() if is_folder or not entry["size"] else {}
        if is_folder or stamps:
            return UrlContents(False, stamps)
        return UrlContents(True, {posixpath.basename(entry["name"]): _stamp(entry)})

    def _below(self) -> dict[str, Stamp]:
        system, path = self._opened
        found = system.find(path, detail=True)
        # Given a file, adlfs returns a list.
        entries = found.values() if isinstance(found, dict) else ()
        stamps = {}
        for entry in entries:
            name = self._relative(entry)
            if entry["type"] != "directory" and name and not name.endswith("/"):
                stamps[name] = _stamp(entry)
        return stamps

    def _one_level(self) -> tuple[list[str], list[str]]:
        system, path = self._opened
        system.invalidate_cache()
        entries = system.ls(path, detail=True)
        kinds = {self._relative(entry).rstrip("/"): entry["type"] for entry in entries}
        kinds.pop("", None)
        if not kinds and system.info(path)["type"] != "directory":
            raise ReadError("not a folder", file=self.describe())
        folders = {name for name, kind in kinds.items() if kind == "directory"}
        return list(folders), list(kinds.keys() - folders)

    def _fetch(self, name: str, offset: int, length: int, stamp: Stamp) -> bytes:
        system, _ = self._opened
        # A file system that is not asynchronous opens a buffered file, which would read megabytes ahead.
        options = {} if system.async_impl else {"cache_type": "none"}
        data: bytes = system.cat_file(self._path_of(name), start=offset, end=offset + length, **options)
        return data

    def _write(self, data: bytes) -> None:
        system, path = self._opened
        if self.scheme == "hf":  # refused: a write would be a commit to the user's repository
            super()._write(data)
        elif self.scheme in _OBJECT_STORES:  # an object appears whole or not at all
            system.pipe_file(path, data)
        else:
            temporary = f"{path}.{os.urandom(4).hex()}{TEMPORARY_SUFFIX}"
            system.pipe_file(temporary, data)
            system.mv(temporary, path)

    def _path_of(self, name: str) -> str:
        _, path = self._opened
        return f"{path.rstrip('/')}/{name}" if name else path

    def _relative(self, entry: dict[str, Any]) -> str:
        """The entry's name below the URL; empty for the URL itself, and for a neighbour that only starts the same."""
        root = self._opened[1].strip("/")
        name: str = entry["name"].lstrip("/")
        if not root:
            return name
        return name[len(root) + 1 :] if name.startswith(root + "/") else ""


def _stamp(entry: dict[str, Any]) -> Stamp:
    version = next((entry[field] for field in _VERSION_FIELDS if entry.get(field)), None)
    return entry["size"], etag(version)


def etag(value: object) -> str | None:
    """The tag without its quotes, which servers send in one kind of answer and not in another."""
    return str(value).removeprefix("W/").strip('"') if value else None
