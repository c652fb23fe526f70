"""Two sets of tensors with any keys in, and a map out: where each tensor of B comes from, proved on every element."""

from typing import NamedTuple

from samerun.core.checkpoint import Checkpoint
from samerun.matching.conventions import expect
from samerun.matching.engine import Engine
from samerun.matching.links import Link
from samerun.matching.sides import side_of

__all__ = ["Link", "Map", "find_map"]


class Map(NamedTuple):
    links: dict[str, Link]
    """By the keys of B. Each has `sources`, and `apply` makes B's tensor from their arrays. All are proved."""
    misses: dict[str, Link]
    """For other keys of B: the link that comes nearest, though it does not hold."""
    by_name: set[str]
    """The keys among `links` of constant tensors, whose source only names could choose."""


def find_map(a: Checkpoint, b: Checkpoint) -> Map:
    """The same numbers, wherever they are. Whether the map is regular, or the right one, is not judged."""
    sides = side_of(a), side_of(b)
    engine = Engine(sides[0].weights, sides[1].weights, expect(*sides).links, lambda done: None)
    targets = list(engine.targets.values())
    engine.solve(targets)
    misses = {key: proof.link for key, proof in engine.nearest_misses(targets).items()}
    return Map({key: proof.link for key, proof in engine.proofs.items()}, misses, engine.by_name)
