"""How one tensor of B is made from tensors of A."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from samerun.core.boxes import Shape
from samerun.core.numbers import Array
from samerun.matching.arithmetic import Arithmetic
from samerun.matching.lines import Cut, rows
from samerun.matching.orders import Order, are_equal, as_array, as_index
from samerun.matching.weights import Weight


class LinkPart(NamedTuple):
    """The lines `picks` of the tensor `key` of A become the lines `places` of B. `places` rises."""

    key: str
    cut: Cut
    picks: Order
    places: Order
    arithmetic: Arithmetic = Arithmetic()
    along: Order | None = None
    """For each element of a line in B, its position in A's line, or -1 for a zero. None if lines stay whole."""

    def moves_like(self, other: "LinkPart") -> bool:
        pairs = ((self.picks, other.picks), (self.places, other.places), (self.along, other.along))
        return (self.key, self.cut) == (other.key, other.cut) and all(are_equal(*pair) for pair in pairs)

    def arranged(self, lines: Array) -> Array:
        """A's lines, with their elements in the order that they have in B."""
        if self.along is None:
            return lines
        along = as_array(self.along)
        arranged = lines[:, along]
        arranged[:, along < 0] = 0
        return arranged


class Link(NamedTuple):
    """The tensor `key` of B, cut into lines. No two parts share a line, and the lines in no part are padding."""

    key: str
    shape: Shape
    cut: Cut
    parts: tuple[LinkPart, ...]
    any_padding: bool = False
    """True where a convention lets the padding hold more than zeros."""

    @property
    def lines(self) -> int:
        return math.prod(self.shape) // self.cut.length

    @property
    def filled(self) -> int:
        """How many of the lines are in a part."""
        return sum(len(part.places) for part in self.parts)

    @property
    def sources(self) -> list[str]:
        """The keys of A, in the order in which B holds them."""
        return list(dict.fromkeys(part.key for part in self.parts))

    def moves_like(self, other: "Link") -> bool:
        """True if the two cut and move the same lines in the same way, whatever their arithmetic."""
        if self.cut != other.cut or len(self.parts) != len(other.parts):
            return False
        return all(mine.moves_like(theirs) for mine, theirs in zip(self.parts, other.parts, strict=True))

    def does_the_same_as(self, other: "Link") -> bool:
        """True if they also have the same factors and offsets."""
        pairs = zip(self.parts, other.parts, strict=True)
        return self.moves_like(other) and all(mine.arithmetic[:2] == theirs.arithmetic[:2] for mine, theirs in pairs)

    def padding(self) -> Array:
        """The numbers of the lines that no part fills."""
        if self.filled == self.lines:
            return np.empty(0, int)
        empty = np.ones(self.lines, bool)
        for part in self.parts:
            empty[as_index(part.places)] = False
        return np.flatnonzero(empty)

    def apply(self, arrays: Mapping[str, Array], *, arithmetic: bool = True) -> Array:
        """B's tensor, unrounded, from an array for each of `sources`. Padding is zero.

        Without `arithmetic` the elements are only moved, as a gradient or a mask would be.
        """
        moved = []
        for part in self.parts:
            lines = part.cut.unfold(np.asarray(arrays[part.key]))[as_index(part.picks)]
            moved.append(part.arranged(part.arithmetic.apply(lines) if arithmetic else lines))
        result = np.zeros((self.lines, self.cut.length), np.result_type(*{lines.dtype for lines in moved}))
        for part, lines in zip(self.parts, moved, strict=True):
            result[as_index(part.places)] = lines
        return self.cut.fold(result, self.shape)


def sources_of(links: Iterable[Link]) -> list[str]:
    """The keys of A that any of them takes from, each once and in order."""
    keys = []
    for link in links:
        keys += link.sources
    return list(dict.fromkeys(keys))


def copy_of(source: Weight, target: Weight, arithmetic: Arithmetic | None = None) -> Link:
    """The link that keeps the elements in their order. The two have the same size."""
    cut = rows(target.shape)
    lines = range(target.size // cut.length)
    return Link(target.key, target.shape, cut, (LinkPart(source.key, cut, lines, lines, arithmetic or Arithmetic()),))
