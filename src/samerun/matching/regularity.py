"""Is the map regular? One rule for all layers, layer i to layer i, and a bias where its weight is."""

from collections import Counter, defaultdict
from collections.abc import Hashable

import numpy as np

from samerun.checkpoints import crossings, names
from samerun.checkpoints.crossings import Use
from samerun.core import words
from samerun.core.numbers import Array
from samerun.matching import describe, orders
from samerun.matching.axes import reshaped_for_transposed, unlike_axes
from samerun.matching.engine import Engine
from samerun.matching.leftovers import constant_value
from samerun.matching.links import Link
from samerun.matching.problems import Problem
from samerun.matching.shifts import shifted_tensors
from samerun.matching.siblings import Faults, uneven_stacks, unlike_siblings

_FEW_MOVED = 1 / 8


def irregularities(engine: Engine, keys: list[str], trusted: set[str]) -> list[Problem]:
    """One problem at most for each of these keys of B, which have proofs. The `trusted` are as a convention asks."""

    def links() -> list[Link]:
        """Taken anew for each check, since one may find that a more usual link holds too."""
        return [engine.proofs[key].link for key in keys if key not in engine.by_name]

    faults = list(unlike_siblings(engine, links(), trusted))
    for check in (_misplaced_biases, _duplicated, _crossed, _misplaced, uneven_stacks, _unpatterned):
        faults += check(engine, links())
    for check in (unlike_axes, reshaped_for_transposed):
        faults += check(engine, links())
    for check in (_shifted_constants, _weights_as_biases):
        faults += check(engine, [engine.proofs[key].link for key in keys])
    problems: dict[str, Problem] = {}
    for key, text in faults:
        problems.setdefault(key, Problem("irregular", key, text))
    for problem in sorted(shifted_tensors(engine, links()), key=lambda problem: problem.severity != "error"):
        problems.setdefault(problem.key, problem)
    for check in (_odd_names, _odd_squares, _odd_types, _odd_outside_layers):
        for key, text in check(engine, links()):
            problems.setdefault(key, Problem("irregular", key, text, "warning"))
    return [problem for key, problem in problems.items() if key not in trusted]


def _misplaced_biases(engine: Engine, links: list[Link]) -> Faults:
    for link in links:
        wanted = engine.bias_link(engine.targets[link.key])
        if wanted is None or engine.by_name.intersection(names.weight_of(link.key)):
            continue
        # The weight gives the factor. An offset and rounding are the bias's own.
        found = {part.key: part.arithmetic for part in link.parts}
        parts = []
        for part in wanted.parts:
            arithmetic = found.get(part.key, part.arithmetic)._replace(scale=part.arithmetic.scale)
            parts.append(part._replace(arithmetic=arithmetic))
        wanted = wanted._replace(parts=tuple(parts))
        if link.does_the_same_as(wanted) or engine.replace(wanted):
            continue
        if set(link.sources) != set(wanted.sources):
            yield link.key, f"is A's {words.some(link.sources)}, but its weight's bias is {words.some(wanted.sources)}"
        else:
            own, other = (describe.treatment(each, engine.sources) for each in (link, wanted))
            yield link.key, f'does not follow its weight: it has the transform "{own}", and needs "{other}"'


def _weights_as_biases(engine: Engine, links: list[Link]) -> Faults:
    """Biases that hold a weight's numbers. Zeros do not count, since a fresh weight may be those too."""
    for link in links:
        source = link.parts[0].key
        is_bias = any(key in engine.targets for key in names.weight_of(link.key))
        was_weight = any(key in engine.sources for key in names.bias_of(source))
        if is_bias and was_weight and constant_value(engine.targets[link.key]) != 0:
            yield link.key, f"is a bias, but has the numbers of A's {source}"


def _duplicated(engine: Engine, links: list[Link]) -> Faults:
    """A layer or expert that B has more often than the others. Repeating all alike, as upcycling does, is a rule."""
    takers: dict[Hashable, dict[tuple[str, int], list[str]]] = defaultdict(lambda: defaultdict(list))
    for link in links:
        if not names.parse(link.key).has_role:
            continue
        for part in link.parts:
            families = names.parse(link.key).family, names.parse(part.key).family
            takers[families][part.key, int(part.picks[0])].append(link.key)
    # Where A has equal layers, one may stand in for another, which is then unused.
    spare = {names.parse(key).family for key, source in engine.sources.items() if engine.unused(source) == source.size}
    for by_source in takers.values():
        usual = min(map(len, by_source.values()))
        for (source, _), keys in by_source.items():
            if len(keys) > usual and names.parse(source).family not in spare:
                first, *others = sorted(keys, key=names.parse)
                yield from ((key, f"repeats {first}: both are A's {source}") for key in others[usual - 1 :])


def _crossed(engine: Engine, links: list[Link]) -> Faults:
    uses = []
    for link in links:
        uses += [Use(p.key, link.key, p.cut.start(p.picks[0]), link.cut.start(p.places[0])) for p in link.parts]
    for use in crossings.out_of_order(uses):
        yield use.b, f"comes from A's {use.a}, which puts the layers or experts in another order"
    sources = {link.key: link.sources for link in links}
    for key in crossings.exchanged_roles(sources):
        yield key, f"comes from A's {words.some(sources[key])}, which has another role in other layers"
    for key in crossings.exchanged_keys(_single_sources(links)):
        yield key, f"is A's {sources[key][0]}, though A has a tensor of its own name"


def _misplaced(engine: Engine, links: list[Link]) -> Faults:
    """Tensors that go to another layer than the rest of theirs, while others of their family do not."""
    layers = defaultdict(list)
    for link in links:
        target, source = names.parse(link.key), names.parse(link.parts[0].key)
        if target.has_role and len(target.indices) == len(source.indices):
            layers[target.family[0], source.family[0], source.indices[0]].append((link, target, source))
    staying, leaving = set(), []
    for members in layers.values():
        [(usual, count)] = Counter(target.indices[0] for _, target, _ in members).most_common(1)
        if not 2 * count > len(members) > 2:
            continue
        for link, target, source in members:
            if target.indices[0] == usual:
                staying.add((target.family, source.family))
            else:
                leaving.append((link, (target.family, source.family), usual))
    for link, families, usual in leaving:
        # A source with several takers is repeated, and has no one layer to go to.
        if families in staying and engine.unused(engine.sources[link.parts[0].key]) == 0:
            yield link.key, f"comes from A's {link.parts[0].key}, and the rest of that layer goes to layer {usual}"


def _unpatterned(engine: Engine, links: list[Link]) -> Faults:
    """Tensors with their lines in an order that follows no pattern, and that no other matrix has, to undo it."""
    users: dict[Hashable, list[Link]] = defaultdict(list)
    examples: dict[Hashable, Array] = {}
    for link in links:
        for part in link.parts:
            for order in (part.picks, part.along):
                if isinstance(order, np.ndarray):
                    users[orders.pattern(order)].append(link)
                    examples[orders.pattern(order)] = order
    for pattern, members in users.items():
        families = {names.parse(link.key).family for link in members if len(link.shape) > 1}
        fault = _lack_of_pattern(examples[pattern]) if len(families) < 2 else None
        if fault:
            yield from ((link.key, f"has {fault}, and no other tensor has that order") for link in members)


def _lack_of_pattern(order: Array) -> str | None:
    order = order[order >= 0]
    if len(order) < 3 or orders.loops(order) or len(np.unique(order)) < len(order):
        return None
    moved = np.flatnonzero(order != np.sort(order))
    if 0 < len(moved) <= max(_FEW_MOVED * len(order), 2):
        return f"{len(moved):,} rows or columns out of their places, the first at {moved[0]}"
    if len(np.unique(np.diff(order))) > max(len(order) // 4, 8):
        return "its rows or columns in an order with no pattern"
    return None


def _shifted_constants(engine: Engine, links: list[Link]) -> Faults:
    """Constants that are linked only by an offset, while an equal constant of A needs none."""
    shifted = [link for link in links if link.key in engine.by_name and link.parts[0].arithmetic.offset]
    if not shifted:
        return
    plain = [link for link in links if not link.parts[0].arithmetic.offset and not names.weight_of(link.key)]
    kept = {constant_value(engine.targets[link.key]): link.key for link in plain}
    for link in shifted:
        value = constant_value(engine.sources[link.parts[0].key])
        if value is not None and value in kept:
            offset = link.parts[0].arithmetic.offset
            yield link.key, f"is all {value + offset:g} where A is all {value:g}, and {kept[value]} is not shifted"


def _odd_names(engine: Engine, links: list[Link]) -> Faults:
    single = _single_sources(links)
    for key in crossings.exchanged_words(single):
        yield key, f"is A's {single[key]}, whose name suggests another role"


def _odd_squares(engine: Engine, links: list[Link]) -> Faults:
    """Square matrices that are not transposed where all others are. Their shape would not show a forgotten one."""
    matrices = [link for link in links if len(link.shape) == 2 and names.parse(link.parts[0].key).indices]
    kept = [link for link in matrices if (link.cut.stride > 1) == (link.parts[0].cut.stride > 1)]
    if 2 * len(kept) <= len(matrices) and all(link.shape[0] == link.shape[1] for link in kept):
        yield from ((link.key, "is square and not transposed, while the layers' other matrices are") for link in kept)


def _odd_types(engine: Engine, links: list[Link]) -> Faults:
    families = defaultdict(list)
    for link in links:
        if engine.targets[link.key].scheme:
            continue
        source = engine.sources[link.parts[0].key]
        families[names.parse(link.key).family, names.parse(source.key).family, source.dtype].append(link.key)
    for keys in families.values():
        types = {key: engine.targets[key].dtype.name for key in keys}
        [(usual, _)] = Counter(types.values()).most_common(1)
        yield from ((key, f"is {own}, and other layers have {usual}") for key, own in types.items() if own != usual)


def _odd_outside_layers(engine: Engine, links: list[Link]) -> Faults:
    """Tensors outside the layers, such as the embedding, with a factor, offset or order that no other tensor has."""
    users: dict[Hashable, list[Link]] = defaultdict(list)
    for link in links:
        part = link.parts[0]
        if part.arithmetic.is_affine:
            users[part.arithmetic.scale, part.arithmetic.offset].append(link)
        if isinstance(part.picks, np.ndarray) and (np.diff(part.picks) < 0).any():
            users[orders.pattern(part.picks)].append(link)
    if not any(names.parse(link.key).has_role for link in links):
        return
    for link, *others in users.values():
        if not others and not any(names.parse(key).indices for key in (link.key, *link.sources)):
            yield link.key, f'has the transform "{describe.treatment(link, engine.sources)}", and no other tensor has'


def _single_sources(links: list[Link]) -> dict[str, str]:
    return {link.key: link.parts[0].key for link in links if len(link.parts) == 1}
