"""Proposing a link from one that holds: the same for another layer, or for a weight's bias."""

import itertools
import math
from collections.abc import Iterator

from samerun.checkpoints import names
from samerun.matching import orders
from samerun.matching.lines import Cut
from samerun.matching.links import Link, LinkPart, copy_of
from samerun.matching.weights import Weight, Weights


def for_sibling(link: Link, target: Weight, sources: Weights) -> Iterator[Link]:
    """The link moved to another member of its family. The sources' indices change as the target's do, or else stay."""
    if target.shape != link.shape:
        return
    old, new = names.parse(link.key).indices, names.parse(target.key).indices
    changes = [after - before for before, after in zip(old, new, strict=True)]
    for follows in (True, False):
        parts = [_moved(part, target, sources, changes, follows=follows) for part in link.parts]
        if all(parts):
            yield link._replace(key=target.key, parts=tuple(filter(None, parts)))


def _moved(part: LinkPart, target: Weight, sources: Weights, changes: list[int], *, follows: bool) -> LinkPart | None:
    name = names.parse(part.key)
    followed = changes[: len(name.indices)] if follows else []
    indices = tuple(index + change for index, change in itertools.zip_longest(name.indices, followed, fillvalue=0))
    source = sources.get(name.spelled(indices) if any(followed) else part.key)
    if source is None or source.shape != sources[part.key].shape:
        return None
    picks = orders.shifted(part.picks, _shift_in_stack(part, source, target, changes[len(followed) :]))
    span = orders.bounds(picks)
    is_inside = span.start >= 0 and span.stop <= source.size // part.cut.length
    return part._replace(key=source.key, picks=picks) if is_inside else None


def _shift_in_stack(part: LinkPart, source: Weight, target: Weight, changes: list[int]) -> int:
    """By how many lines the picks move. The indices that the source's key lacks count along its first axes."""
    if len(source.shape) < len(target.shape) + len(changes):
        return sum(changes) * len(part.picks)
    return sum(change * math.prod(source.shape[axis + 1 :]) for axis, change in enumerate(changes)) // part.cut.length


def for_bias(link: Link, bias: Weight, sources: Weights) -> Link | None:
    """The link under which a bias goes where its weight goes. None if the weight's link does not tell."""
    biases = []
    for part in link.parts:
        found = [sources[key] for key in names.bias_of(part.key) if key in sources]
        if not found or not found[0].size:
            return None
        biases.append(found[0])
    pairs = list(zip(link.parts, biases, strict=True))
    if bias.shape == link.shape and all(own.shape == sources[part.key].shape for part, own in pairs):
        parts = tuple(LinkPart(own.key, part.cut, part.picks, part.places, along=part.along) for part, own in pairs)
        return Link(bias.key, bias.shape, link.cut, parts)
    if bias.size == link.lines and all(_has_line_per_output(part, sources[part.key], own) for part, own in pairs):
        parts = tuple(_scaled_like(part, LinkPart(own.key, Cut(1), part.picks, part.places)) for part, own in pairs)
        return Link(bias.key, bias.shape, Cut(1), parts)
    part, own = pairs[0]
    if len(pairs) == 1 and own.size == bias.size == part.cut.length and part.along is None:
        copy = copy_of(own, bias)
        return copy._replace(parts=(_scaled_like(part, copy.parts[0]),))
    return None


def _has_line_per_output(part: LinkPart, weight: Weight, bias: Weight) -> bool:
    if weight.size // part.cut.length != bias.size:
        return False
    # Only a name tells the two axes of a square apart. Flax, Keras and GPT-2's Conv1D have the outputs last.
    has_outputs_last = weight.key.endswith(("kernel", "c_proj.weight"))
    return part.cut.length != bias.size or (part.cut.stride > 1) == has_outputs_last


def _scaled_like(weight: LinkPart, bias: LinkPart) -> LinkPart:
    return bias._replace(arithmetic=bias.arithmetic._replace(scale=weight.arithmetic.scale))
