"""A few files of one folder as a store, without listing that folder."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping

from samerun.core.source import Range
from samerun.storage.store import Store


class Gathered(Store):
    def __init__(self, location: str, stores: Mapping[str, Store]) -> None:
        """`stores` has the store of each single file, under its name here."""
        super().__init__(location)
        self._stores = dict(stores)
        self._inner_names = {name: next(iter(store.files())) for name, store in stores.items()}
        self._sizes = {name: store.size(self._inner_names[name]) for name, store in stores.items()}
        self.readers = max(store.readers for store in stores.values())

    def files(self) -> Mapping[str, int]:
        return self._sizes

    def describe(self, name: str) -> str:
        return self._stores[name].location if name in self._stores else name

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        self.require(name, offset, len(buffer))
        self._stores[name].read_into(self._inner_names[name], offset, buffer)

    def preload(self, ranges: Iterable[Range]) -> Store:
        by_file = defaultdict(list)
        for name, offset, length in ranges:
            by_file[name].append(Range(self._inner_names[name], offset, length))
        preloaded = copy.copy(self)
        preloaded._stores = dict(self._stores)
        for name, spans in by_file.items():
            preloaded._stores[name] = self._stores[name].preload(spans)
        return preloaded

    def assert_unchanged(self) -> None:
        for store in self._stores.values():
            store.assert_unchanged()
