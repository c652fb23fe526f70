"""Files that lie in memory."""

from collections.abc import Mapping

from samerun.storage.store import Store


class MemoryStore(Store):
    def __init__(self, location: str, contents: Mapping[str, bytes | memoryview]) -> None:
        """Each value of `contents` is a flat view of bytes, and is not copied."""
        super().__init__(location)
        self._contents = contents
        self._sizes = {name: len(data) for name, data in contents.items()}

    def files(self) -> Mapping[str, int]:
        return self._sizes

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        self.require(name, offset, len(buffer))
        buffer[:] = memoryview(self._contents[name])[offset : offset + len(buffer)]
