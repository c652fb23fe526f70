"""Do all families agree on one map from A's layer or expert numbers to B's?"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from samerun.matching.engine import Engine
from samerun.matching.links import Link
from samerun.matching.numbering import Numbered, Renumbering, renumberings
from samerun.matching.problems import Problem


def shifted_tensors(engine: Engine, links: list[Link]) -> Iterator[Problem]:
    """The tensors that are numbered otherwise than most of their layer or expert."""
    for level in _levels(list(renumberings(links, engine.sources, engine.targets))):
        for odd, usual in _disagreements(level):
            yield from _problems(odd, usual)


def _levels(every: list[Renumbering]) -> list[list[Renumbering]]:
    """The groups that must agree: those between the same two lists.

    A family that is in every layer may have a list or a stack to itself. All of those count as one list.
    """
    longest: Counter[Hashable] = Counter()
    for each in every:
        for side in (("A", each.a.kind), ("B", each.b.kind)):
            longest[side] = max(longest[side], len(each.forward))
    levels: dict[Hashable, list[Renumbering]] = defaultdict(list)
    for each in every:
        count = len(each.forward)
        levels[each.a.kind, each.b.kind].append(each)
        if count == longest["A", each.a.kind] and _has_just(each.b, count):
            levels[each.a.kind, None].append(each)
        if count == longest["B", each.b.kind] and _has_just(each.a, count):
            levels[None, each.b.kind].append(each)
    return list(levels.values())


def _has_just(numbered: Numbered, count: int) -> bool:
    """True if the list has this many numbers, with no gaps."""
    return len(numbered.numbers) == count == max(numbered.numbers) - min(numbered.numbers) + 1


def _disagreements(level: list[Renumbering]) -> Iterator[tuple[Renumbering, Renumbering]]:
    """Each that contradicts a more usual one, with that one."""
    votes = Counter(frozenset(each.pieces) for each in level)

    def oddness(each: Renumbering) -> tuple[bool, int, int]:
        is_crossed = [each.forward[in_a] for in_a in sorted(each.forward)] != sorted(each.backward)
        return is_crossed, -votes[frozenset(each.pieces)], max(abs(in_b - in_a) for in_a, in_b in each.pieces)

    by_a: dict[int, Renumbering] = {}
    by_b: dict[int, Renumbering] = {}
    for each in sorted(level, key=oddness):
        rivals = [by_a[in_a] for in_a in each.forward if in_a in by_a]
        rivals += [by_b[in_b] for in_b in each.backward if in_b in by_b]
        usual = next((rival for rival in dict.fromkeys(rivals) if _disputed(each, rival)), None)
        if usual:
            yield each, usual
            continue
        for in_a, in_b in each.pieces:
            by_a.setdefault(in_a, each)
            by_b.setdefault(in_b, each)


def _disputed(own: Renumbering, usual: Renumbering) -> list[tuple[int, int]]:
    """The pairs of numbers of which `usual` pairs one otherwise.

    Empty if no pair has both its numbers in `usual`: each layer is then split into several, or several are merged.
    """
    if not any(in_a in usual.forward and in_b in usual.backward for in_a, in_b in own.pieces):
        return []
    others = [pair for pair in own.pieces if pair not in usual.pieces]
    return [(in_a, in_b) for in_a, in_b in others if in_a in usual.forward or in_b in usual.backward]


def _problems(odd: Renumbering, usual: Renumbering) -> Iterator[Problem]:
    is_between_layers = _is_between_layers(odd, usual)
    for in_a, in_b in _disputed(odd, usual):
        if in_a in usual.forward:
            rest = f"others turn {in_a} into {usual.forward[in_a]}"
        else:
            rest = f"others turn {usual.backward[in_b]} into {in_b}"
        for piece in odd.pieces[in_a, in_b]:
            text = f"comes from A's {piece.source.key}, so layer or expert {in_a} becomes {in_b}, while {rest}"
            yield Problem("irregular", piece.target.key, text, "warning" if is_between_layers else "error")


def _is_between_layers(odd: Renumbering, usual: Renumbering) -> bool:
    """True if it only goes from one to the other of each two neighbouring layers, and the layers are otherwise alike.

    Two implementations may count a norm or a downsampling to either of the layers beside it.
    """
    layers_a, layers_b = sorted(usual.forward), sorted(usual.backward)
    to_next = set(zip(layers_a[:-1], layers_b[1:], strict=True))
    to_previous = set(zip(layers_a[1:], layers_b[:-1], strict=True))
    is_alike_in_a = odd.a.spans == {frozenset(layers_a), frozenset(odd.forward)}
    is_alike_in_b = odd.b.spans == {frozenset(layers_b), frozenset(odd.backward)}
    return set(odd.pieces) in (to_next, to_previous) and is_alike_in_a and is_alike_in_b
