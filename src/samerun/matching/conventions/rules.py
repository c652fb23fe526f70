"""From one rule and the tensors that it names to a link."""

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from samerun.core.boxes import Shape
from samerun.core.dtypes import DTYPES
from samerun.matching import lines, orders
from samerun.matching.arithmetic import Arithmetic
from samerun.matching.conventions.file import PLACEHOLDER, Rule, RuleSource
from samerun.matching.lines import Cut
from samerun.matching.links import Link, LinkPart
from samerun.matching.orders import Order
from samerun.matching.weights import Weight

Numbers = dict[str, str]
"""What each placeholder stands for."""


class Misfit(ValueError):
    """The rule cannot make a tensor of this shape from these."""


class OtherSize(Misfit):
    """They do not even have as many elements, as when the tensor is one rank's shard."""


def filled(template: str, numbers: Numbers) -> str:
    return PLACEHOLDER.sub(lambda match: numbers.get(match[1], match[0]), template)


def stack_entries(rule: Rule, numbers: Numbers, weights: Mapping[str, Weight]) -> list[list[tuple[RuleSource, Weight]]]:
    """The rule's sources, once for each value of the placeholders that only they have. Empty if one is missing."""
    sources = rule.each_source()
    if not sources:
        return []
    entries = []
    for each in _counted(sources[0].key, numbers, weights):
        found = [weights.get(filled(source.key, each)) for source in sources]
        if None in found:
            return []
        entries.append([(source, weight) for source, weight in zip(sources, found, strict=True) if weight])
    return entries


def weights_in(entries: list[list[tuple[RuleSource, Weight]]]) -> list[Weight]:
    return [weight for _, weight in itertools.chain(*entries)]


def _counted(template: str, numbers: Numbers, weights: Mapping[str, Weight]) -> Iterator[Numbers]:
    free = [name for name in PLACEHOLDER.findall(template) if name not in numbers]
    if not free:
        if filled(template, numbers) in weights:
            yield numbers
        return
    for number in itertools.count():
        inner = list(_counted(template, numbers | {free[0]: str(number)}, weights))
        if not inner:
            return
        yield from inner


def link_for(
    rule: Rule, target: Weight, entries: list[list[tuple[RuleSource, Weight]]], number: Callable[[str], int]
) -> Link:
    """`number` gives the value of a setting, or raises KeyError. Raises Misfit."""
    source, weight = entries[0][0]
    is_of_vectors = len(_squeezed(weight.shape)) == 1 and source.read == rule.write == "rows"
    parts, start = [], 0
    try:
        cut = Cut(1) if is_of_vectors else _cut(rule.write, target)
        count = target.size // cut.length
        for entry in entries:
            unplaced = [_part(source, weight, cut, number, target.size) for source, weight in entry]
            if rule.vocabulary and len(entries) == len(entry) == 1:
                unplaced = [part._replace(picks=part.picks[:count]) for part in unplaced]
            counts = [len(part.picks) for part in unplaced]
            groups = number(str(rule.groups))
            if groups < 1 or any(each % groups for each in counts):
                raise Misfit(f"{counts} lines do not make {groups} groups")
            for (source, _), part, places in zip(entry, unplaced, orders.grouped(counts, groups, start), strict=True):
                given = orders.parse(source.at, count, number, count) if source.at else places
                parts.append(part._replace(places=given))
            start += sum(counts)
            if start > count:
                break
        _require_fit(parts, count, may_pad=rule.vocabulary or any(source.at for source, _ in entries[0]))
    except ValueError as error:
        total = sum(weight.size for weight in weights_in(entries))
        raise (Misfit if total == target.size else OtherSize)(str(error)) from None
    return Link(target.key, target.shape, cut, tuple(parts), any_padding=rule.vocabulary)


def inverted(link: Link, part: LinkPart, target: Weight) -> Link:
    """The link that makes the part's source from the link's tensor."""
    if part.along is not None or len(np.unique(orders.as_array(part.picks))) < len(part.picks):
        raise Misfit("the rule cannot be undone")
    by_pick = np.argsort(orders.as_array(part.picks))
    picks, places = (orders.compact(orders.as_array(order)[by_pick]) for order in (part.places, part.picks))
    scale, offset, _ = part.arithmetic
    reverse = LinkPart(link.key, link.cut, picks, places, Arithmetic(1 / scale, 0 - offset / scale))
    return Link(target.key, target.shape, part.cut, (reverse,), link.any_padding)


def _part(source: RuleSource, weight: Weight, target_cut: Cut, number: Callable[[str], int], most: int) -> LinkPart:
    cut = _cut(source.read, weight)
    count = weight.size // cut.length
    picks = orders.parse(source.take, count, number, most) if source.take else range(count)
    along = orders.parse(source.along, cut.length, number, most) if source.along else None
    if (cut.length if along is None else len(along)) != target_cut.length:
        raise Misfit(f"lines of {cut.length} elements cannot become lines of {target_cut.length}")
    _require_within(picks, range(count))
    if along is not None:
        _require_within(along, range(-1, cut.length))
    arithmetic = Arithmetic(source.scale, source.add, DTYPES[source.via] if source.via else None)
    return LinkPart(weight.key, cut, picks, range(0), arithmetic, along)


def _require_fit(parts: list[LinkPart], count: int, *, may_pad: bool) -> None:
    for part in parts:
        _require_within(part.places, range(count))
        if len(part.places) != len(part.picks):
            raise Misfit(f"{len(part.picks)} lines cannot fill {len(part.places)} places")
    total = sum(len(part.places) for part in parts)
    if total > count or (total < count and not may_pad):
        raise Misfit(f"it gives {total} lines, and the tensor has {count}")
    if len(parts) > 1 or not isinstance(parts[0].places, range):
        every = [orders.as_array(part.places) for part in parts]
        if any((np.diff(places) <= 0).any() for places in every) or np.bincount(np.concatenate(every)).max() > 1:
            raise Misfit("the places of its lines must rise, and not overlap")


def _require_within(order: Order, valid: range) -> None:
    span = orders.bounds(order)
    if span.start < valid.start or span.stop > valid.stop:
        raise Misfit(f"it names lines {span.start}:{span.stop} of {valid.stop}")


def _cut(text: str, weight: Weight) -> Cut:
    if text in ("rows", "columns"):
        return named_cuts(weight.shape)[text]
    cut = Cut(*map(int, text.split("x")))
    if weight.size % (cut.length * cut.stride):
        raise Misfit(f"a tensor of shape {list(weight.shape)} has no lines of {text}")
    return cut


def named_cuts(shape: Shape) -> dict[str, Cut]:
    return {"rows": lines.rows(_squeezed(shape)), "columns": lines.columns(_squeezed(shape))}


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
