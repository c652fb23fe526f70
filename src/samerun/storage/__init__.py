"""Where bytes lie: list, size, read a range exactly or raise."""

import os
from typing import TYPE_CHECKING

from samerun.storage.atomic import write_atomically
from samerun.storage.local import LocalStore, list_folder
from samerun.storage.locations import Location, display, is_url, join, name_of, parent
from samerun.storage.store import Store

if TYPE_CHECKING:
    from samerun.storage.backends import Backend

__all__ = [
    "Location",
    "Store",
    "display",
    "is_url",
    "join",
    "name_of",
    "open_store",
    "parent",
    "subfolders_and_files",
    "write",
]


def open_store(location: Location) -> Store:
    """The store of a file or a folder. Raises NotFoundError if nothing is there."""
    backend = _backend(location)
    if backend:
        from samerun.storage.remote import RemoteStore

        return RemoteStore(backend)
    return LocalStore(_path(location))


def subfolders_and_files(location: Location) -> tuple[list[str], list[str]]:
    """The sorted names one level down in a folder. Raises NotFoundError if nothing is there."""
    backend = _backend(location)
    return backend.subfolders_and_files() if backend else list_folder(_path(location))


def write(location: Location, data: bytes) -> None:
    """Write a file of our own, whole or not at all."""
    backend = _backend(location)
    if backend:
        backend.write(data)
    else:
        write_atomically(_path(location), data)


def _backend(location: Location) -> "Backend | None":
    if not is_url(_path(location)):
        return None
    from samerun.storage.backends import backend_for

    return backend_for(os.fspath(location))


def _path(location: Location) -> str:
    return os.fspath(location).removeprefix("file://")
