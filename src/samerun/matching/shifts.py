"""Families of tensors that keep their order, but are shifted as a whole against the rest of their layers."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from samerun.checkpoints import names
from samerun.matching.engine import Engine
from samerun.matching.links import Link
from samerun.matching.siblings import Faults


class _Move(NamedTuple):
    """The tensor `key` of B has the layer or expert number `in_b`, and its `source` has `in_a`."""

    key: str
    source: str
    in_a: int
    in_b: int


class _Shift(NamedTuple):
    moves: list[_Move]
    by: int
    """Against the other families of these layers."""
    is_between_layers: bool
    """True if it has one member for each two neighbouring layers, and only goes from the one to the other."""


def shifted_families(engine: Engine, links: list[Link]) -> Faults:
    return _faults(shift for shift in _shifts(links) if not shift.is_between_layers)


def shifted_between_layers(engine: Engine, links: list[Link]) -> Faults:
    """Two implementations may count a norm or a downsampling to either of the layers beside it."""
    return _faults(shift for shift in _shifts(links) if shift.is_between_layers)


def _faults(shifts: Iterable[_Shift]) -> Faults:
    for shift in shifts:
        for move in shift.moves:
            usual = move.in_b - shift.by
            yield move.key, f"comes from A's {move.source}, and the rest of that layer or expert goes to number {usual}"


def _shifts(links: list[Link]) -> Iterator[_Shift]:
    for families in _stacks(links):
        by_offset = _by_offset(families)
        if len(by_offset) < 2:
            continue
        usual = min(by_offset, key=lambda offset: (-len(by_offset[offset]), abs(offset)))
        layers: set[int] = set()
        for moves in by_offset.pop(usual):
            layers.update(move.in_a for move in moves)
        for offset, shifted in by_offset.items():
            for moves in shifted:
                yield from _shift_among(layers, moves, offset - usual)


def _shift_among(layers: set[int], moves: list[_Move], by: int) -> Iterator[_Shift]:
    """Nothing if the family shares none of these `layers` of A on one side: its numbers then count something else."""
    left = {move.in_a for move in moves}
    reached = {number + by for number in left}
    if left & layers and reached & layers:
        is_between = abs(by) == 1 and left | reached == layers and len(left) == len(layers) - 1
        yield _Shift(moves, by, is_between)


def _stacks(links: list[Link]) -> list[list[list[_Move]]]:
    """For each stack of layers or experts, the moves of each family in it."""
    stacks: dict[Hashable, dict[Hashable, list[_Move]]] = defaultdict(lambda: defaultdict(list))
    for link in links:
        target = names.parse(link.key)
        for key in link.sources:
            source = names.parse(key)
            for depth, (in_a, in_b) in enumerate(zip(source.indices, target.indices, strict=False), 1):
                stack = stacks[source.family[:depth], target.family[:depth]]
                stack[source.family, target.family].append(_Move(link.key, key, in_a, in_b))
    return [list(stack.values()) for stack in stacks.values()]


def _by_offset(families: list[list[_Move]]) -> dict[int, list[list[_Move]]]:
    """The families that are in several layers, and whose numbers all change by the same amount, by that amount."""
    by_offset = defaultdict(list)
    for moves in families:
        offsets = {move.in_b - move.in_a for move in moves}
        layers = {move.in_a for move in moves}
        if len(offsets) == 1 and len(layers) > 1:
            by_offset[offsets.pop()].append(moves)
    return by_offset
