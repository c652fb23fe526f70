"""Is the map regular? One rule for all layers, layer i to layer i, and a bias where its weight is."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from samerun.checkpoints import crossings, names
from samerun.checkpoints.crossings import Use
from samerun.core import words
from samerun.matching import describe, orders, proposals
from samerun.matching.engine import Engine
from samerun.matching.links import Link, Part
from samerun.matching.orders import Order
from samerun.matching.problems import Problem
from samerun.matching.weights import Weight

_FEW_MOVED = 1 / 8


def irregularities(engine: Engine, keys: list[str], trusted: set[str]) -> list[Problem]:
    """One problem at most for each of these keys of B, which have proofs. The `trusted` are as a convention asks."""
    keys = [key for key in keys if key not in engine.by_name]
    problems: dict[str, Problem] = {}
    for check in (_unlike_siblings, _stray_biases, _crossed, _uneven_stacks, _unpatterned):
        for key, text in check(engine, keys, trusted):
            if key not in trusted:
                problems.setdefault(key, Problem("irregular", key, text))
    single = _single_sources(engine, keys)
    for key in crossings.exchanged_words({key: own for key, own in single.items() if key not in trusted}):
        problems.setdefault(
            key, Problem("irregular", key, f"is A's {single[key]}, by its name another role", "warning")
        )
    return list(problems.values())


def _unlike_siblings(engine: Engine, keys: list[str], trusted: set[str]) -> Iterator[tuple[str, str]]:
    families = defaultdict(list)
    for key in keys:
        link = engine.proofs[key].link
        own = frozenset(names.parse(source).family for source in link.sources)
        families[names.parse(key).family, own].append(link)
    for members in families.values():
        by_shapes = defaultdict(list)
        for link in members:
            shapes = sorted(engine.sources[part.key].shape for part in link.parts)
            by_shapes[link.shape, tuple(shapes)].append(link)
        for alike in by_shapes.values():
            yield from _unlike_majority(engine, alike, trusted)
        if len(by_shapes) > 1:
            yield from _unlike_in_kind(engine, members, trusted)


def _unlike_majority(engine: Engine, links: list[Link], trusted: set[str]) -> Iterator[tuple[str, str]]:
    """For links between tensors of the same shapes."""
    users = Counter(source for link in links for source in link.sources)
    treatments = defaultdict(list)
    for link in links:
        parts = [_treatment(engine, link, part, is_shared=users[part.key] > 1) for part in link.parts]
        treatments[link.cut, tuple(parts)].append(link)
    usual, *others = sorted(treatments.values(), key=lambda group: (group[0].key not in trusted, -len(group)))
    for link in (link for group in others for link in group):
        # Twins or a symmetry may let two links hold, and the search need not have found the usual one.
        moved = proposals.for_sibling(usual[0], engine.targets[link.key], engine.sources)
        if not any(map(engine.replace, [*moved, _with_sources_of(usual[0], link)])):
            yield link.key, _contrast(engine, link, usual)


def _treatment(engine: Engine, link: Link, part: Part, *, is_shared: bool) -> Hashable:
    """Equal for parts that do the same, in different layers."""
    source, start = engine.sources[part.key], int(part.picks[0])
    if is_shared:
        stacked_axes = max(len(names.parse(link.key).indices) - len(names.parse(part.key).indices), 1)
        is_stack = len(source.shape) > max(len(link.shape), stacked_axes)
        start %= max(math.prod(source.shape[stacked_axes:]) // part.cut.length, 1) if is_stack else 1
    moves = (start, orders.pattern(part.picks), int(part.places[0]), orders.pattern(part.places))
    along = None if part.along is None else orders.as_array(part.along).tobytes()
    return names.parse(part.key).family, part.cut, moves, along, part.arithmetic


def _with_sources_of(model: Link, link: Link) -> Link:
    """What `model` does, done to the sources of `link`."""
    keys = dict(zip(sorted(model.sources, key=names.parse), sorted(link.sources, key=names.parse), strict=False))
    parts = tuple(part._replace(key=keys.get(part.key, part.key)) for part in model.parts)
    return model._replace(key=link.key, parts=parts)


def _unlike_in_kind(engine: Engine, links: list[Link], trusted: set[str]) -> Iterator[tuple[str, str]]:
    """Layers of other sizes may have other numbers of heads, but not one with rotary pairs and one without."""
    kinds = defaultdict(list)
    for link in (link for link in links if len(link.shape) == len(links[0].shape) <= 2):
        parts = [(orders.rotary_kind(part.picks) is None, part.arithmetic.offset) for part in link.parts]
        families = [names.parse(part.key).family for part in link.parts]
        kinds[frozenset(parts), tuple(dict.fromkeys(families))].append(link)
    ranked = sorted(kinds.values(), key=lambda group: (group[0].key not in trusted, -len(group)))
    for link in (link for group in ranked[1:] for link in group):
        yield link.key, _contrast(engine, link, ranked[0])


def _contrast(engine: Engine, link: Link, usual: list[Link]) -> str:
    own, other = (describe.treatment(each, engine.sources) for each in (link, usual[0]))
    siblings = words.some(list(words.fold(each.key for each in usual)), 1)
    if own == other:
        return f"is {own}, but from other lines or in another order than {siblings}"
    return f"is {own}, while {siblings} {'is' if len(usual) == 1 else 'are'} {other}"


def _stray_biases(engine: Engine, keys: list[str], trusted: set[str]) -> Iterator[tuple[str, str]]:
    for key in keys:
        link, wanted = engine.proofs[key].link, engine.bias_link(engine.targets[key])
        if key in trusted or wanted is None or engine.by_name.intersection(names.weight_of(key)):
            continue
        # An offset is the bias's own affair.
        offsets = {part.key: part.arithmetic for part in link.parts}
        parts = [
            p._replace(arithmetic=offsets.get(p.key, p.arithmetic)._replace(scale=p.arithmetic.scale))
            for p in wanted.parts
        ]
        wanted = wanted._replace(parts=tuple(parts))
        if link.does_the_same_as(wanted) or engine.replace(wanted):
            continue
        if set(link.sources) != set(wanted.sources):
            yield key, f"is A's {words.some(link.sources)}, but its weight comes with {words.some(wanted.sources)}"
        else:
            own, other = (describe.treatment(each, engine.sources) for each in (link, wanted))
            yield key, f"does not follow its weight: it is {own}, and would have to be {other}"


def _crossed(engine: Engine, keys: list[str], trusted: set[str]) -> Iterator[tuple[str, str]]:
    links = [engine.proofs[key].link for key in keys]
    uses = []
    for link in links:
        uses += [Use(p.key, link.key, p.cut.start(p.picks[0]), link.cut.start(p.places[0])) for p in link.parts]
    for use in crossings.out_of_order(uses):
        yield use.b, f"comes from A's {use.a}, which puts the layers or experts in another order"
    for key in crossings.exchanged_roles({link.key: link.sources for link in links}):
        yield (
            key,
            f"comes from A's {words.some(engine.proofs[key].link.sources)}, whose like go elsewhere in other layers",
        )
    single = _single_sources(engine, keys)
    for key in crossings.exchanged_keys(single):
        yield key, f"is A's {single[key]}, though A has a tensor of its own name"


def _uneven_stacks(engine: Engine, keys: list[str], trusted: set[str]) -> Iterator[tuple[str, str]]:
    """The layers or experts within one stacked tensor must be treated alike, too."""
    for link in (engine.proofs[key].link for key in keys):
        families = defaultdict(list)
        for part in link.parts if len(link.parts) > 1 else ():
            families[names.parse(part.key).family, engine.sources[part.key].shape].append(part)
        for parts in families.values():
            alike = [parts[0]._replace(key=part.key, places=part.places) for part in parts]
            pairs = zip(parts, alike, strict=True)
            odd = [part for part, usual in pairs if not part.moves_like(usual) or part.arithmetic != usual.arithmetic]
            if twice := [part for part in odd if len(part.picks) > len(np.unique(orders.as_array(part.picks)))]:
                yield link.key, f"holds A's {twice[0].key} more than once"
            elif odd and not engine.replace(_with_parts(link, alike)):
                yield link.key, f"treats A's {odd[0].key} otherwise than {parts[0].key}"
            placings = {orders.pattern(part.places) for part in parts}
            if len(placings) > 1 or len(set(np.diff([part.places[0] for part in parts]))) > 1:
                yield link.key, f"holds {next(iter(words.fold(part.key for part in parts)))} at uneven places"


def _with_parts(link: Link, parts: list[Part]) -> Link | None:
    by_key = {part.key: part for part in parts}
    if any(len(part.picks) != len(part.places) for part in parts):
        return None
    return link._replace(parts=tuple(by_key.get(part.key, part) for part in link.parts))


def _unpatterned(engine: Engine, keys: list[str], trusted: set[str]) -> Iterator[tuple[str, str]]:
    """An order that follows no pattern is sound only if another matrix undoes it."""
    users: dict[Hashable, list[tuple[Link, Weight]]] = defaultdict(list)
    examples: dict[Hashable, Order] = {}
    for link in (engine.proofs[key].link for key in keys):
        for order in (order for part in link.parts for order in (part.picks, part.along)):
            if isinstance(order, np.ndarray):
                users[orders.pattern(order)].append((link, engine.targets[link.key]))
                examples[orders.pattern(order)] = order
    for pattern, members in users.items():
        families = {names.parse(link.key).family for link, target in members if len(target.shape) > 1}
        if len(families) < 2 and (fault := _lack_of_pattern(orders.as_array(examples[pattern]))):
            yield from ((link.key, f"has {fault}, and no other tensor follows suit") for link, _ in members)


def _lack_of_pattern(order: np.ndarray) -> str | None:
    order = order[order >= 0]
    if len(order) < 3 or orders.loops(order) or len(np.unique(order)) < len(order):
        return None
    moved = np.flatnonzero(order != np.sort(order))
    if 0 < len(moved) <= max(_FEW_MOVED * len(order), 2):
        return f"{len(moved):,} rows or columns out of their places, the first at {moved[0]}"
    if len(np.unique(np.diff(order))) > max(len(order) // 4, 8):
        return "its rows or columns in an order with no pattern"
    return None


def _single_sources(engine: Engine, keys: list[str]) -> dict[str, str]:
    links = (engine.proofs[key].link for key in keys)
    return {link.key: link.parts[0].key for link in links if len(link.parts) == 1}
