"""Where bytes lie: list, size, read a range exactly or raise."""

import os

from samerun.storage.atomic import write_atomically
from samerun.storage.local import LocalStore, list_folder
from samerun.storage.locations import Location, display, is_url, join, name_of, parent
from samerun.storage.store import Store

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
    return LocalStore(os.fspath(location))


def subfolders_and_files(location: Location) -> tuple[list[str], list[str]]:
    """The sorted names one level down in a folder. Raises NotFoundError if nothing is there."""
    return list_folder(os.fspath(location))


def write(location: Location, data: bytes) -> None:
    """Write a file of our own, whole or not at all."""
    write_atomically(location, data)
