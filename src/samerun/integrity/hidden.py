"""A web server's index leaves out hidden files. Those that a seal lists are asked for by name, not called missing."""

import contextlib
import os
from collections.abc import Iterable, Mapping

from samerun.core.errors import NotFoundError
from samerun.core.source import Range
from samerun.storage import Location, Store, join, open_store


def with_hidden_files(store: Store, location: Location, names: Iterable[str]) -> Store:
    if store.single or not os.fspath(location).lower().startswith(("http://", "https://")):
        return store
    hidden = {}
    for name in names:
        if name not in store.files() and "/." in f"/{name}":
            with contextlib.suppress(NotFoundError):
                file = open_store(join(location, name))
                if file.single:
                    hidden[name] = file
    return _Joined(store, hidden) if hidden else store


class _Joined(Store):
    def __init__(self, folder: Store, hidden: dict[str, Store]) -> None:
        super().__init__(folder.location)
        self.readers = folder.readers
        self._folder, self._hidden = folder, hidden
        self._sizes = dict(folder.files())
        for name, file in hidden.items():
            self._sizes[name] = sum(file.files().values())

    def files(self) -> Mapping[str, int]:
        return self._sizes

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        file = self._hidden.get(name)
        if file:
            file.read_into(next(iter(file.files())), offset, buffer)
        else:
            self._folder.read_into(name, offset, buffer)

    def preload(self, ranges: Iterable[Range]) -> Store:
        return _Joined(self._folder.preload(ranges), self._hidden)

    def assert_unchanged(self) -> None:
        for store in (self._folder, *self._hidden.values()):
            store.assert_unchanged()
