"""Where bytes lie: list, size, read a range exactly or raise."""

import os

from samerun.storage.local import LocalStore
from samerun.storage.store import Store

Location = str | os.PathLike[str]

__all__ = ["Location", "Store", "open_store"]


def open_store(location: Location) -> Store:
    """The store of a file or a folder. Raises ReadError if nothing is there."""
    return LocalStore(os.fspath(location))
