"""Keys laid out as layers by components: `model.layers.7.mlp.weight` is `mlp.weight` in layer 7 of `model.layers`."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from samerun.core import words

_MOST_GRIDS = 8
_MOST_ROWS = 40
_MOST_COLUMNS = 128
_MOST_ROWS_OF_ONE_FAMILY = 8


class GridCell(NamedTuple):
    """The worst of the tensors that fall in one place."""

    level: int
    key: str
    differing: int
    total: int


class Grid(NamedTuple):
    title: str
    columns: list[str]
    rows: dict[str, dict[int, GridCell]]
    hidden_rows: int

    @property
    def longest_name(self) -> int:
        return max(map(len, self.rows), default=0)


class _Member(NamedTuple):
    layer: int
    component: str
    key: str


def grids(levels: Mapping[str, int]) -> tuple[list[Grid], int]:
    """The grids with the most differences, and how many are left out. A key's level is 0 where it is equal."""
    groups: dict[str | None, list[_Member]] = defaultdict(list)
    for key in levels:
        if index := words.INDEX.search(key):
            groups[key[: index.start()]].append(_Member(int(index[0]), key[index.end() + 1 :], key))
        else:
            groups[None].append(_Member(0, key, key))
    differing = Counter({prefix: _count_differing(members, levels) for prefix, members in groups.items()})
    ranked = [prefix for prefix, _ in differing.most_common()]
    shown = sorted(ranked[:_MOST_GRIDS], key=lambda prefix: (prefix is None, words.natural(prefix or "")))
    return [_grid(prefix, groups[prefix], levels) for prefix in shown], len(ranked) - len(shown)


def _count_differing(members: list[_Member], levels: Mapping[str, int]) -> int:
    return sum(levels[member.key] > 0 for member in members)


def _grid(prefix: str | None, members: list[_Member], levels: Mapping[str, int]) -> Grid:
    layers = sorted({member.layer for member in members})
    step = math.ceil(len(layers) / _MOST_COLUMNS)
    columns = {layer: position // step for position, layer in enumerate(layers)}
    row_names = _row_names({member.component for member in members})
    rows: dict[str, dict[int, GridCell]] = defaultdict(dict)
    for layer, component, key in members:
        row = rows[row_names[component]]
        level = levels[key]
        old = row.get(columns[layer], GridCell(level, key, 0, 0))
        worst = (level, key) if level > old.level else (old.level, old.key)
        row[columns[layer]] = GridCell(*worst, old.differing + (level > 0), old.total + 1)
    worst_first = sorted(rows, key=lambda name: -max(cell.level for cell in rows[name].values()))
    kept = {name: rows[name] for name in sorted(worst_first[:_MOST_ROWS], key=words.natural)}
    if prefix is None:
        return Grid("", [""], kept, len(rows) - len(kept))
    span = f"{layers[0]} to {layers[-1]}" if len(layers) > 1 else str(layers[0])
    title = f"{prefix.rstrip('._/') or 'layers'} {span}"
    return Grid(title, [str(layer) for layer in layers[::step]], kept, len(rows) - len(kept))


def _row_names(components: set[str]) -> dict[str, str]:
    """Many components that differ only in a number, such as experts, share a row. A few, such as two norms, do not."""
    families = defaultdict(list)
    for component in components:
        families[words.INDEX.sub("*", component)].append(component)
    names = {}
    for pattern, family in families.items():
        for component in family:
            names[component] = pattern if len(family) >= _MOST_ROWS_OF_ONE_FAMILY else component
    return names
