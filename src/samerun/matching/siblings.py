"""Are all layers treated alike? Each check yields keys of B, with what is wrong as the rest of a sentence."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from samerun.checkpoints import names
from samerun.core import words
from samerun.matching import describe, orders, proposals
from samerun.matching.engine import Engine
from samerun.matching.links import Link, LinkPart

Faults = Iterator[tuple[str, str]]


def unlike_siblings(engine: Engine, links: list[Link], trusted: set[str]) -> Faults:
    """The links that differ from most of their family, or from those of it that are `trusted`."""
    for members, has_named_sources in _families(links):
        users: Counter[str] = Counter()
        for link in members:
            users.update(link.sources)
        by_source, by_target = defaultdict(list), defaultdict(list)
        for link in members:
            shapes = sorted(engine.sources[part.key].shape for part in link.parts)
            is_piece = any(users[source] > 1 for source in link.sources)
            by_source[link.shape if is_piece else None, *shapes].append(link)
            by_target[link.shape, *(tuple(sorted(shape)) for shape in shapes)].append(link)
        # Where one side has the same shape and the other its transpose, the layers do not really differ.
        for alike in [*by_source.values(), *(by_target.values() if len(by_source) > 1 else ())]:
            treatments = defaultdict(list)
            for link in alike:
                parts = [_treatment(engine, link, part, is_shared=users[part.key] > 1) for part in link.parts]
                families = _source_families(link) if has_named_sources else []
                treatments[link.shape, link.cut, *parts, *families].append(link)
            yield from _unlike_usual(engine, _ranked(list(treatments.values()), trusted))
        if len(by_source) > 1 and has_named_sources:
            yield from _unlike_in_kind(engine, members, trusted)


def _families(links: list[Link]) -> list[tuple[list[Link], bool]]:
    """The links that should be alike, and whether the keys of their sources say anything.

    Where the keys of one side have no layer numbers, those of the other side alone make the family.
    """
    by_both = defaultdict(list)
    for link in links:
        by_both[names.parse(link.key).family, frozenset(_source_families(link))].append(link)
    by_a, by_b = defaultdict(list), defaultdict(list)
    earlier_users: Counter[frozenset[str]] = Counter()
    alone = [members[0] for members in by_both.values() if len(members) == 1]
    for link in sorted(alone, key=lambda link: link.parts[0].cut.start(link.parts[0].picks[0])):
        target, source = names.parse(link.key), names.parse(link.parts[0].key)
        if source.has_role and not target.indices:
            by_a[frozenset(_source_families(link)), earlier_users[frozenset(link.sources)]].append(link)
            earlier_users[frozenset(link.sources)] += 1
        elif target.has_role and not source.indices:
            by_b[target.family].append(link)
    named = [(members, True) for members in (*by_both.values(), *by_a.values())]
    return [family for family in named + [(members, False) for members in by_b.values()] if len(family[0]) > 1]


def _source_families(link: Link) -> list[tuple[str, ...]]:
    return [names.parse(part.key).family for part in link.parts]


def _ranked(groups: list[list[Link]], trusted: set[str]) -> list[list[Link]]:
    return sorted(groups, key=lambda group: (group[0].key not in trusted, -len(group)))


def _treatment(engine: Engine, link: Link, part: LinkPart, *, is_shared: bool) -> Hashable:
    """Equal for parts that do the same, in different layers."""
    source, start = engine.sources[part.key], int(part.picks[0])
    if is_shared:
        stacked_axes = max(len(names.parse(link.key).indices) - len(names.parse(part.key).indices), 1)
        is_stack = len(source.shape) > max(len(link.shape), stacked_axes)
        start %= max(math.prod(source.shape[stacked_axes:]) // part.cut.length, 1) if is_stack else 1
    moves = (start, orders.pattern(part.picks), int(part.places[0]), orders.pattern(part.places))
    along = None if part.along is None else orders.as_array(part.along).tobytes()
    return part.cut, moves, along, part.arithmetic


def _unlike_usual(engine: Engine, groups: list[list[Link]]) -> Faults:
    usual, *others = groups
    for link in itertools.chain(*others):
        # Duplicates or a symmetry may let two links hold, and the search need not have found the usual one.
        if not any(map(engine.replace, _as_usual(engine, usual[0], link))):
            yield link.key, _contrast(engine, link, usual)


def _as_usual(engine: Engine, usual: Link, link: Link) -> Iterator[Link]:
    """What `usual` does, done for the tensor of `link`."""
    if usual.shape != link.shape:
        return
    if names.parse(usual.key).family == names.parse(link.key).family:
        yield from proposals.for_sibling(usual, engine.targets[link.key], engine.sources)
    is_named = set(_source_families(usual)) == set(_source_families(link))
    old, new = (sorted(each.sources, key=names.parse) if is_named else each.sources for each in (usual, link))
    if [engine.sources[key].shape for key in old] == [engine.sources[key].shape for key in new]:
        keys = dict(zip(old, new, strict=True))
        yield usual._replace(key=link.key, parts=tuple(part._replace(key=keys[part.key]) for part in usual.parts))


def _unlike_in_kind(engine: Engine, links: list[Link], trusted: set[str]) -> Faults:
    """Among layers of different sizes, those with another offset, or that differ in having rotary pairs at all."""
    if len({link.sources[0] for link in links}) < len(links):
        return  # these are pieces of one tensor, and no layers
    kinds = defaultdict(list)
    for link in links:
        if not len(link.shape) == len(links[0].shape) <= 2:
            continue
        parts = [(orders.rotary_kind(part.picks) is None, part.arithmetic.offset) for part in link.parts]
        kinds[frozenset(parts), *dict.fromkeys(_source_families(link))].append(link)
    ranked = _ranked(list(kinds.values()), trusted)
    for link in itertools.chain(*ranked[1:]):
        yield link.key, _contrast(engine, link, ranked[0])


def _contrast(engine: Engine, link: Link, usual: list[Link]) -> str:
    own, other = (describe.treatment(each, engine.sources) for each in (link, usual[0]))
    siblings = words.some(list(words.fold(each.key for each in usual)), 1)
    if own == other:
        return f'has the transform "{own}", but on other rows or in another order than {siblings}'
    return f'has the transform "{own}", and {siblings} {"has" if len(usual) == 1 else "have"} "{other}"'


def uneven_stacks(engine: Engine, links: list[Link]) -> Faults:
    """Stacked tensors within which the layers or experts are not treated alike."""
    for link in links:
        if len(link.parts) == 1:
            continue
        families = defaultdict(list)
        for part in link.parts:
            families[names.parse(part.key).family, engine.sources[part.key].shape].append(part)
        for parts in families.values():
            if fault := _uneven(engine, link, parts):
                yield link.key, fault


def _uneven(engine: Engine, link: Link, parts: list[LinkPart]) -> str | None:
    alike = {part.key: parts[0]._replace(key=part.key, places=part.places) for part in parts}
    odd = [part for part in parts if not part.moves_like(alike[part.key]) or part.arithmetic != parts[0].arithmetic]
    for part in odd:
        if len(part.picks) > len(np.unique(orders.as_array(part.picks))):
            return f"holds A's {part.key} more than once"
    is_even = len({orders.pattern(part.places) for part in parts}) == 1
    even = link._replace(parts=tuple(alike.get(part.key, part) for part in link.parts))
    if odd and not (is_even and engine.replace(even)):
        return f"treats A's {odd[0].key} otherwise than {parts[0].key}"
    if not is_even or len(set(np.diff([part.places[0] for part in parts]))) > 1:
        return f"holds {next(iter(words.fold(part.key for part in parts)))} at uneven places"
    return None
