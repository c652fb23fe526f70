"""Which layer or expert numbers of A become which of B, for each pair of a family of A and a family of B."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samerun.checkpoints import names
from samerun.matching.links import Link
from samerun.matching.weights import Weight, Weights


class Numbered(NamedTuple):
    """What a number counts: a list of layers or experts, or the entries of a stacked tensor."""

    kind: Hashable
    """Equal for lists that hold tensors of the same names and shapes, such as the experts of two like layers."""
    numbers: frozenset[int]
    spans: frozenset[frozenset[int]] = frozenset()
    """For each of the list's linked families, the numbers at which it has a tensor."""


Lists = dict[names.Name, Numbered]
"""By the part of a key that comes before the number."""


class Piece(NamedTuple):
    """A part of a link. Its place on each side is the numbers in the key, then the index of its first element."""

    source: Weight
    target: Weight
    in_a: tuple[int, ...]
    in_b: tuple[int, ...]


@dataclass(eq=False)
class Renumbering:
    """A one-to-one map from numbers of the list `a` to numbers of the list `b`, as one pair of families has it."""

    a: Numbered
    b: Numbered
    pieces: dict[tuple[int, int], list[Piece]]
    """By their number in A and their number in B."""

    def __post_init__(self) -> None:
        self.forward = dict(self.pieces.keys())
        self.backward = {in_b: in_a for in_a, in_b in self.pieces}


def renumberings(links: list[Link], sources: Weights, targets: Weights) -> Iterator[Renumbering]:
    """Those of the layers, and for each layer those of the lists within it."""
    by_families = defaultdict(list)
    linked_sources, linked_targets = set(), set()
    for link in links:
        for part in link.parts:
            source, target = sources[part.key], targets[link.key]
            in_a = _place(source, part.cut.start(part.picks[0]))
            in_b = _place(target, link.cut.start(part.places[0]))
            families = names.parse(source.key).family, names.parse(target.key).family
            by_families[families].append(Piece(source, target, in_a, in_b))
            linked_sources.add(source.key)
            linked_targets.add(target.key)
    lists_a, lists_b = _lists(sources, linked_sources), _lists(targets, linked_targets)
    for families, pieces in by_families.items():
        yield from _from_outside_in(families, pieces, lists_a, lists_b)


def _place(weight: Weight, start: int) -> tuple[int, ...]:
    index = map(int, np.unravel_index(start, weight.shape)) if start else [0] * len(weight.shape)
    return (*names.parse(weight.key).indices, *index)


def _from_outside_in(families: Hashable, pieces: list[Piece], lists_a: Lists, lists_b: Lists) -> Iterator[Renumbering]:
    """Pairs the first number that varies in A with the first that varies in B, unless they count different things."""
    if len(pieces) < 2:
        return
    counted_a = _first_varying(families, pieces[0].source, [piece.in_a for piece in pieces], lists_a)
    counted_b = _first_varying(families, pieces[0].target, [piece.in_b for piece in pieces], lists_b)
    if counted_a is None or counted_b is None:
        return
    (list_a, numbers_a), (list_b, numbers_b) = counted_a, counted_b
    by_numbers = defaultdict(list)
    for in_a, in_b, piece in zip(numbers_a, numbers_b, pieces, strict=True):
        by_numbers[in_a, in_b].append(piece)
    if len(by_numbers) == len(set(numbers_a)) == len(set(numbers_b)):
        yield Renumbering(list_a, list_b, dict(by_numbers))
        for inner in by_numbers.values():
            yield from _from_outside_in(families, inner, lists_a, lists_b)


def _first_varying(
    families: Hashable, first: Weight, places: list[tuple[int, ...]], lists: Lists
) -> tuple[Numbered, list[int]] | None:
    """The outermost list in which these places differ, and the number of each in it."""
    name = names.parse(first.key)
    for depth, numbers in enumerate(zip(*places, strict=False)):
        if len(set(numbers)) == 1:
            continue
        if depth < len(name.indices):
            return lists[_list_key(name, depth)], list(numbers)
        ranks = {start: rank for rank, start in enumerate(sorted(set(numbers)))}
        stack = Numbered((families, first.shape, depth), frozenset(ranks.values()))
        return stack, [ranks[start] for start in numbers]
    return None


def _lists(weights: Weights, linked: set[str]) -> Lists:
    members = defaultdict(list)
    for key, weight in weights.items():
        name = names.parse(key)
        for depth, number in enumerate(name.indices):
            members[_list_key(name, depth)].append((number, name.family, weight))
    lists = {}
    for list_key, own in members.items():
        spans = defaultdict(set)
        for number, family, weight in own:
            if weight.key in linked:
                spans[family].add(number)
        contents = Counter((family, weight.shape) for _, family, weight in own)
        kind = len(list_key.indices), frozenset(contents.items())
        numbers = frozenset(number for number, _, _ in own)
        lists[list_key] = Numbered(kind, numbers, frozenset(map(frozenset, spans.values())))
    return lists


def _list_key(name: names.Name, depth: int) -> names.Name:
    return names.Name(name.family[: depth + 1], name.indices[:depth])
