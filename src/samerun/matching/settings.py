"""A checkpoint's plain values, such as those of its config.json or GGUF header, looked up by how their keys end."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from samerun.core.checkpoint import Value

_OTHER_TOWER = re.compile(r"(?:vision|audio)(?:_config)?\.|^tokenizer|^vocab\.")


class Settings:
    def __init__(self, values: Iterable[Value]) -> None:
        self._values = list(values)
        self._by_last_part: dict[str, list[Value]] = defaultdict(list)
        for value in self._values:
            if value.path and value.value is not None:
                self._by_last_part[str(value.path[-1]).rpartition(".")[2]].append(value)

    def find_all(self, *endings: str) -> list[Value]:
        """The values whose keys have the first of these endings that any has. The shortest key comes first."""
        for ending in endings:
            alike = self._by_last_part.get(ending.rpartition(".")[2], [])
            found = [v for v in alike if f".{v.key}".endswith(f".{ending}") and not _OTHER_TOWER.search(v.key)]
            if found:
                return sorted(found, key=lambda value: len(value.key))
        return []

    def find(self, *endings: str) -> Value | None:
        return next(iter(self.find_all(*endings)), None)

    def get(self, *endings: str) -> Any:
        found = self.find(*endings)
        return found.value if found else None

    def under(self, parent: str) -> dict[str, Any]:
        """The entries of a table."""
        return {str(value.path[-1]): value.value for value in self._values if value.path[-2:-1] == (parent,)}
