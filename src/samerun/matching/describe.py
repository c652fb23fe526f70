"""A link in words."""

import itertools

import numpy as np

from samerun.checkpoints import names
from samerun.core import words
from samerun.matching import orders
from samerun.matching.adapters import Merged
from samerun.matching.arithmetic import Arithmetic
from samerun.matching.lines import Cut
from samerun.matching.links import Link, LinkPart
from samerun.matching.orders import Order
from samerun.matching.rescaling import Rescaled
from samerun.matching.weights import ComputedWeight, Weight, Weights

_LARGEST_TRIED = 1 << 20
_MOST_AXES = 5
_MOST_LISTED = 12


def transform(link: Link, sources: Weights, target: Weight) -> str:
    """All that happens to the numbers: how they move, what is computed, and how they are stored."""
    own = [sources[key] for key in link.sources]
    merges = [f"LoRA merged at scale {source.scale:g}" for source in own if isinstance(source, Merged)]
    merges += ["rescaled, by factors that cancel" for source in own if isinstance(source, Rescaled)]
    stored = [_storage(source.base if isinstance(source, ComputedWeight) else source) for source in own]
    casts = [f"{each} to {_storage(target)}" for each in stored if each != _storage(target)]
    steps = [*merges, *_steps(link, sources), *([target.scheme] if target.scheme else casts)]
    return ", ".join(dict.fromkeys(steps)) or "copied"


def treatment(link: Link, sources: Weights) -> str:
    """The same without the storage, and with the order of the sources where there are several."""
    steps = ", ".join(_steps(link, sources)) or "copied"
    families = list(dict.fromkeys(names.parse(key).family for key in link.sources))
    if len(families) == 1:
        return steps
    return f"{steps} ({words.some(_telling_parts(['#'.join(family) for family in families]), 4)})"


def line_noun(cut: Cut, weight: Weight) -> str:
    if cut.length == 1 or (len(weight.shape) == 1 and cut.length < weight.size):
        return "elements" if cut.length == 1 else f"blocks of {cut.length}"
    return "rows" if cut.stride == 1 else "columns"


def spans(lines: Order) -> str:
    stretches = orders.runs(lines)
    texts = [str(run.start) if len(run) == 1 else f"{run.start}:{run.stop}" for run in stretches[:4]]
    return ", ".join(texts) + (f" and {len(stretches) - 4:,} more stretches" if len(stretches) > 4 else "")


def _steps(link: Link, sources: Weights) -> list[str]:
    first = link.parts[0]
    steps = [_joining(link, sources)] if len(link.parts) > 1 else []
    axes = _axis_order(link, sources[first.key])
    if axes:
        steps.append(axes)
    else:
        for part in link.parts:
            steps += _moves(link, part, sources[part.key])
    for part in link.parts:
        steps += _arithmetic(part.arithmetic)
    padding = link.lines - link.filled
    if padding:
        steps.append(f"padded by {padding:,} {line_noun(first.cut, sources[first.key])}")
    if not steps and link.shape != sources[first.key].shape:
        steps.append("reshaped")
    return list(dict.fromkeys(steps))


def _joining(link: Link, sources: Weights) -> str:
    first = link.parts[0]
    families = {names.parse(part.key).family for part in link.parts}
    groups = len(orders.runs(first.places))
    fused = "concatenated" if groups == 1 else f"interleaved in {groups:,} groups"
    if len(link.shape) <= len(sources[first.key].shape):
        return fused
    if len(families) in (1, len(link.parts)):
        return "stacked" if groups == 1 else fused
    return f"{fused}, stacked"


def _axis_order(link: Link, source: Weight) -> str | None:
    """The order in which the link puts the source's axes, in words. None if it does anything else, or nothing."""
    has_several_axes = 2 < len(source.shape) == len(link.shape) <= _MOST_AXES
    if len(link.parts) > 1 or not has_several_axes or source.size > _LARGEST_TRIED:
        return None
    numbered = np.arange(source.size).reshape(source.shape)
    moved = link.apply({source.key: numbered}, arithmetic=False)
    for axes in itertools.permutations(range(numbered.ndim)):
        if np.array_equal(numbered.transpose(axes), moved):
            return None if list(axes) == sorted(axes) else f"axes in the order {' '.join(map(str, axes))}"
    return None


def _moves(link: Link, part: LinkPart, source: Weight) -> list[str]:
    noun, count = line_noun(part.cut, source), source.size // part.cut.length
    moves = [_order(part.picks, count, noun)]
    if part.along is not None:
        kept = orders.as_array(part.along)
        other = "columns" if noun == "rows" else "rows"
        moves += [_order(orders.compact(kept[kept >= 0]), part.cut.length, other), "padded" if (kept < 0).any() else ""]
    if (part.cut.stride > 1) != (link.cut.stride > 1):
        moves.append("transposed")
    elif part.cut.stride != link.cut.stride and len(link.parts) == 1 and len(part.picks) == count == link.lines:
        moves.append("axes reordered")
    return [move for move in moves if move]


def _order(picks: Order, count: int, noun: str) -> str:
    if not len(picks):
        return ""
    if isinstance(picks, range):
        return "" if len(picks) == count else f"split off: {len(picks):,} of {count:,} {noun}"
    if kind := orders.rotary_kind(picks):
        return f"rotary {'pairs' if kind[0] == 'rotary' else 'halves'} in {words.count(kind[1], 'head')}"
    steps, stretches = np.diff(picks), orders.runs(picks)
    if (steps > 0).all():
        return f"split off: {len(picks):,} of {count:,} {noun}, in {len(stretches):,} groups"
    if len(np.unique(picks)) < len(picks):
        return f"{noun} repeated"
    block = int(np.gcd.reduce([len(run) for run in stretches]))
    if len(picks) // block > _MOST_LISTED:
        return f"{noun} reordered" + (f" in blocks of {block:,}" if block > 1 else "")
    listed = " ".join(str(start) for start in (picks[::block] - picks.min()) // block)
    return f"{noun} in blocks of {block:,}, in the order {listed}" if block > 1 else f"{noun} in the order {listed}"


def _arithmetic(arithmetic: Arithmetic) -> list[str]:
    scale, offset, via = arithmetic
    steps = [f"times {scale:.6g}"] if scale != 1 else []
    if offset:
        steps.append(f"{'plus' if offset > 0 else 'minus'} {abs(offset):.6g}")
    return [*steps, f"rounded to {via.name}"] if via else steps


def _storage(weight: Weight) -> str:
    return weight.scheme or weight.dtype.name


def _telling_parts(keys: list[str]) -> list[str]:
    """Each key without the parts that all have."""
    common = set.intersection(*(set(key.split(".")) for key in keys))
    return [".".join(part for part in key.split(".") if part not in common) for key in keys]
