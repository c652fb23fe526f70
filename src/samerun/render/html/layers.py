"""Keys laid out as layers by components: `model.layers.7.mlp.weight` is `mlp.weight` in layer 7 of `model.layers`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from samerun.core import words

_INDEX = re.compile(r"(?<![^._/])[0-9]{1,9}(?![^._/])")
_MOST_GRIDS = 8
_MOST_ROWS = 40
_MOST_COLUMNS = 128


class Cell(NamedTuple):
    """The worst of the tensors that fall in one place."""

    level: int
    key: str
    differing: int
    total: int


class Grid(NamedTuple):
    title: str
    columns: list[str]
    rows: dict[str, dict[int, Cell]]
    hidden_rows: int


def grids(levels: Mapping[str, int]) -> tuple[list[Grid], int]:
    """The grids with the most differences, and how many are left out. A key's level is 0 where it is equal."""
    groups: dict[str | None, list[tuple[int, str, str]]] = {}
    for key in levels:
        if match := _INDEX.search(key):
            component = _INDEX.sub("*", key[match.end() + 1 :])
            groups.setdefault(key[: match.start()], []).append((int(match[0]), component, key))
        else:
            groups.setdefault(None, []).append((0, key, key))
    ranked = sorted(groups, key=lambda prefix: -sum(levels[key] > 0 for _, _, key in groups[prefix]))
    shown = sorted(ranked[:_MOST_GRIDS], key=lambda prefix: (prefix is None, words.natural(prefix or "")))
    return [_grid(prefix, groups[prefix], levels) for prefix in shown], len(ranked) - len(shown)


def _grid(prefix: str | None, members: list[tuple[int, str, str]], levels: Mapping[str, int]) -> Grid:
    indices = sorted({index for index, _, _ in members})
    step = -(-len(indices) // _MOST_COLUMNS)
    columns = {index: position // step for position, index in enumerate(indices)}
    rows: dict[str, dict[int, Cell]] = {}
    for index, component, key in members:
        row, level = rows.setdefault(component, {}), levels[key]
        old = row.get(columns[index], Cell(level, key, 0, 0))
        worst = (level, key) if level > old.level else old[:2]
        row[columns[index]] = Cell(*worst, old.differing + (level > 0), old.total + 1)
    worst_first = sorted(rows, key=lambda name: -max(cell.level for cell in rows[name].values()))
    kept = {name: rows[name] for name in sorted(worst_first[:_MOST_ROWS], key=words.natural)}
    if prefix is None:
        return Grid("", [""], kept, len(rows) - len(kept))
    return Grid(f"{prefix}N", [str(index) for index in indices[::step]], kept, len(rows) - len(kept))
