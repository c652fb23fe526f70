"""Rows of different shapes are different series, even where they use one name.

A row is a line, a record or a table's row. Its shape is its heading and the names that it has values for. So
validation's `loss` never overwrites training's, whatever the writer calls the two phases.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samerun.core.series import BESIDE, Floats, Steps

HELD_OUT = "val|valid|validate|validating|validation|eval|evaluate|evaluating|evaluation|test|testing|dev"

_HELD_OUT = re.compile(rf"(?<![a-z])(?:{HELD_OUT})(?![a-z])", re.IGNORECASE)
# Rarer shapes than these count as one, which bounds the work.
_MOST_SHAPES = 200

Rows = NDArray[np.intp]


class Column(NamedTuple):
    """One name's values, and the row of each, in the log's order."""

    rows: Rows
    values: Floats


@dataclass(eq=False)
class RowShape:
    heading: str
    rows: Rows
    names: set[str] = field(default_factory=set)

    @property
    def phase(self) -> str | None:
        """The heading's word for held-out data."""
        found = _HELD_OUT.search(self.heading)
        return found[0] if found else None

    @property
    def has_loss(self) -> bool:
        return any("loss" in name.lower() for name in self.names)

    @property
    def has_training_loss(self) -> bool:
        return not self.phase and any("loss" in name.lower() and not _HELD_OUT.search(name) for name in self.names)

    def is_variant_of(self, other: "RowShape") -> bool:
        """True for the same line with a field more or less, or with another heading, such as another host's name."""
        if not (self.names and other.names):
            return self is other
        if self.heading == other.heading:
            return self.names <= other.names or other.names <= self.names
        return self.names == other.names and self.phase == other.phase


class Shapes(NamedTuple):
    commonest_first: list[RowShape]
    of_row: Rows
    """Each row's place in that list."""


def find_shapes(columns: Mapping[str, Column], count: int, headings: Sequence[str] | None = None) -> Shapes:
    """The shapes of `count` rows."""
    ids: dict[str, int] = {}
    signatures = np.zeros(count, np.uint64)
    if headings:
        signatures[:] = [ids.setdefault(heading, len(ids)) for heading in headings]
    # A row's signature is the sum of one random number for each of its names.
    salts = np.random.default_rng(0).integers(1 << 63, size=len(columns), dtype=np.uint64)
    for column, salt in zip(columns.values(), salts, strict=True):
        signatures[column.rows] += salt
    _, first_rows, kinds, sizes = np.unique(signatures, return_index=True, return_inverse=True, return_counts=True)
    ranks = np.argsort(np.lexsort((first_rows, -sizes)))
    of_row = np.minimum(ranks[kinds], _MOST_SHAPES)
    shapes = [RowShape(headings[rows[0]] if headings else "", rows) for rows in groups(of_row)]
    for name, column in columns.items():
        for place in np.unique(of_row[column.rows]):
            shapes[place].names.add(name)
    return Shapes(shapes, of_row)


def with_variants(shapes: list[RowShape]) -> list[RowShape]:
    """Each shape joined with those rarer ones that are its variants."""
    joined = []
    while shapes:
        variants = [shape for shape in shapes if shape.is_variant_of(shapes[0])]
        rows = np.sort(np.concatenate([shape.rows for shape in variants]))
        names = set[str]().union(*(shape.names for shape in variants))
        joined.append(RowShape(shapes[0].heading, rows, names))
        shapes = [shape for shape in shapes if shape not in variants]
    return joined


def groups(keys: NDArray[np.integer]) -> list[Rows]:
    """The positions of each distinct key, by rising key."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def split(columns: Mapping[str, Column], shapes: Shapes, steps: Steps | None) -> dict[str, tuple[str, Rows]]:
    """Each series' column, and its positions there. The commonest training rows keep the column's name.

    Without `steps`, only a shape's variants continue its series.
    """
    found: dict[str, tuple[str, Rows]] = {}
    for name, column in columns.items():
        parts = _parts(column, shapes, steps)
        for shape, at in parts:
            own = name if shape is parts[0][0] else _other_name(name, shape, parts[0][0])
            unique, copies = own, 1
            while unique in found or (unique != name and unique in columns):
                copies += 1
                unique = f"{own} ({copies})"
            found[unique] = name, at
    return found


def _parts(column: Column, shapes: Shapes, steps: Steps | None) -> list[tuple[RowShape, Rows]]:
    """For each series in a column, its leading shape and its positions in the column."""
    places = shapes.of_row[column.rows]
    by_shape = [(shapes.commonest_first[places[at[0]]], at) for at in groups(places)]
    by_shape.sort(key=lambda part: (part[0].phase is not None, not part[0].has_training_loss))
    parts: list[tuple[RowShape, list[Rows]]] = []
    for shape, at in by_shape:
        for leader, members in parts:
            if _continues(leader, shape, column, members[0], at, steps):
                members.append(at)
                break
        else:
            parts.append((shape, [at]))
    return [(leader, np.sort(np.concatenate(members))) for leader, members in parts]


def _continues(leader: RowShape, shape: RowShape, column: Column, leading: Rows, at: Rows, steps: Steps | None) -> bool:
    """Whether a shape's values belong to the leader's series: they must fall between its points, and change none."""
    is_variant = shape.is_variant_of(leader)
    if steps is None:
        return is_variant
    if shape.heading != leader.heading and not is_variant:
        return False
    theirs, ours = steps[column.rows[leading]], steps[column.rows[at]]
    if theirs[-1] < theirs[0]:
        theirs, ours = -theirs, -ours
    following = np.searchsorted(leading, at)
    before, after = np.maximum(following - 1, 0), np.minimum(following, len(leading) - 1)
    too_early = (following > 0) & (ours <= theirs[before])
    too_late = (following < len(leading)) & (ours >= theirs[after])
    clashes = (too_early | too_late) & (theirs[before] <= theirs[after])
    for beside in (before, after):
        same_value = np.isclose(column.values[at], column.values[leading[beside]], rtol=0, atol=0, equal_nan=True)
        clashes &= ~((ours == theirs[beside]) & same_value)
    # A progress bar is drawn several times at one step, and may gain a field in between.
    if is_variant and shape.heading == leader.heading:
        return bool(clashes.mean() < 0.5)
    return not clashes.any()


def _other_name(name: str, shape: RowShape, leader: RowShape) -> str:
    """A name for this shape's series, with what sets it apart from the leader: a word of its heading, or a field."""
    known = {*leader.heading.split(), *name.split()}
    words = [shape.phase] if shape.phase else shape.heading.split()
    own_words = [word for word in words if word not in known]
    if own_words:
        return " ".join([*own_words[-2:], name])
    own_names = shape.names - leader.names
    if own_names:
        return f"{name}{BESIDE}{min(own_names)})"
    return name
