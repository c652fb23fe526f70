"""`--only` and `--ignore`. A pattern takes in a tensor by its key on either side."""

from samerun.checkpoints.keys import top_level
from samerun.core.errors import UsageError
from samerun.core.globs import matcher
from samerun.matching.sides import Side
from samerun.matching.weights import Weight


class Selection:
    def __init__(self, a: Side, b: Side, only: tuple[str, ...], ignore: tuple[str, ...]) -> None:
        self._a, self._b = a, b
        self._is_asked_for = matcher(only) if only else None
        self._is_ignored = matcher(ignore) if ignore else None
        for pattern in only:
            matches = matcher(pattern)
            keys = _all_keys(a) + _all_keys(b)
            # A misspelt pattern would pass whatever it was meant to cover.
            if not any(map(matches, keys)):
                raise UsageError(f"--only {pattern} matches no key. Keys start with: {top_level(keys)}")

    def has_source(self, source: Weight) -> bool:
        return self._asks_for(source, self._a) and not self._ignores(source, self._a)

    def has_target(self, target: Weight, sources: list[Weight]) -> bool:
        if self._ignores(target, self._b) or (sources and all(self._ignores(source, self._a) for source in sources)):
            return False
        return self._asks_for(target, self._b) or any(self._asks_for(source, self._a) for source in sources)

    def has_value(self, *keys: str) -> bool:
        if self._is_ignored and any(map(self._is_ignored, keys)):
            return False
        return self._is_asked_for is None or any(map(self._is_asked_for, keys))

    def _asks_for(self, weight: Weight, side: Side) -> bool:
        return self._is_asked_for is None or any(map(self._is_asked_for, _keys(weight, side)))

    def _ignores(self, weight: Weight, side: Side) -> bool:
        return self._is_ignored is not None and any(map(self._is_ignored, _keys(weight, side)))


def _all_keys(side: Side) -> list[str]:
    keys = []
    for weight in side.weights.values():
        keys += _keys(weight, side)
    return keys


def _keys(weight: Weight, side: Side) -> list[str]:
    """Those that a pattern may name it by: its own and the stored ones, without the side's root and with it."""
    keys = []
    for key in (weight.key, *weight.stored):
        keys += [key, side.root + key]
    return list(dict.fromkeys(keys))
