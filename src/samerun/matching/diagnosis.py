"""What happened to a tensor of B for which no link holds."""

import math
from dataclasses import replace

import numpy as np

from samerun.core.numbers import Array
from samerun.matching import describe, orders
from samerun.matching.adapters import Merged
from samerun.matching.arithmetic import mismatches
from samerun.matching.links import Link
from samerun.matching.problems import Problem
from samerun.matching.proof import Proof, prove, sample
from samerun.matching.weights import Weight, Weights

_RELATED = 0.5
"""The cosine from which a tensor counts as a changed copy, and not as another one."""
_ALIKE = 0.99
_MOST_MEASURED = 3
_ABOUT_AS_GOOD = 0.8
_TELLING_LENGTH = 16
_SIDE = 384
_RANK_GAP = 3.0


def nearest_miss(failures: list[Link], sources: Weights, target: Weight) -> Proof | None:
    """Of the links that do not hold, that which explains the most, measured in full. None if all are unrelated."""
    # A few short lines are alike by chance.
    likely = [link for link in failures if not 1 < link.cut.length < _TELLING_LENGTH or link.filled == link.lines]
    likeness = [_likeness(link, sources, target) for link in likely]
    best = [link for link, own in zip(likely, likeness, strict=True) if own >= _ABOUT_AS_GOOD * max(likeness)]
    # Padding counts against a link's likeness, though it may be all but right.
    padded = [link for link, own in zip(likely, likeness, strict=True) if own > _ALIKE * link.filled / link.lines]
    padded = [link for link in padded if link.filled < link.lines]
    proofs = [prove(link, sources, target, thorough=True) for link in best[:_MOST_MEASURED] + padded[:1]]
    related = [proof for proof in proofs if _is_related(proof, target)]
    least = min((_shortfall(proof, target) for proof in related), default=0)
    # The simpler links were tried first.
    return next((proof for proof in related if _ABOUT_AS_GOOD * _shortfall(proof, target) <= least), None)


def fuller_links(link: Link, failures: list[Link]) -> list[Link]:
    """Those that fill the tensor from the same sources, and take some lines that this one leaves out."""
    alike = [other for other in failures if other.filled == other.lines and set(other.sources) == set(link.sources)]
    return [other for other in alike if _elements_taken(link) < _elements_taken(other)]


def _elements_taken(link: Link) -> int:
    return sum(len(np.unique(orders.as_array(part.picks))) * part.cut.length for part in link.parts)


def is_near(link: Link, sources: Weights, target: Weight) -> bool:
    """True if a sample shows the target to be a changed copy of what the link gives."""
    return _likeness(link, sources, target) > _RELATED


def problem_of(proof: Proof, sources: Weights, target: Weight) -> Problem:
    link, key = proof.link, target.key
    if proof.parts_hold:
        lines = describe.spans(orders.compact(link.padding()))
        noun = describe.line_noun(link.cut, target)
        return Problem("only_b", key, f"has {noun} {lines} with no source in A, and they are not all zero")
    if problem := unmerged(proof, sources, target):
        return problem
    excess = proof.noise.excess if proof.noise else None
    if excess:
        return Problem("quantization", key, f"is not its source quantized: {excess}", stored=target.stored)
    rank = _rank_of_difference(proof, sources, target)
    if rank:
        is_merged = any(isinstance(sources[source], Merged) for source in link.sources)
        hint = (
            "Check the adapter, and its lora_alpha." if is_merged else "If a LoRA was merged in, give it as --adapter."
        )
        return Problem("low_rank", key, f"differs from its source by an update of rank {rank}", fix=hint)
    is_quantized = any(sources[source].scheme for source in link.sources)
    fix = "A is quantized and B is not. If A was made from B, give B first." if is_quantized else None
    return Problem("changed", key, _change(proof, target), fix=fix)


def unmerged(proof: Proof, sources: Weights, target: Weight) -> Problem | None:
    """A problem if B is the base without the update. The update may be less than the error that B is allowed."""
    merged = [source for source in map(sources.get, proof.link.sources) if isinstance(source, Merged)]
    if not merged:
        return None
    bases = {key: sources[key] for key in proof.link.sources} | {source.key: source.base for source in merged}
    without = prove(proof.link, bases, target, thorough=True)
    if without.holds and without.error < proof.error:
        return Problem("low_rank", target.key, "is the base weight: the adapter's update is not in it")
    return None


def fitted_scale(link: Link, sources: Weights, target: Weight) -> float | None:
    """The factor on the link's adapters that leaves the least error, which is a parabola in that factor."""
    merged = [source for source in map(sources.get, link.sources) if isinstance(source, Merged)]
    errors = []
    for scale in (-1.0, 0.0, 1.0):
        tried = {key: sources[key] for key in link.sources} | {own.key: replace(own, scale=scale) for own in merged}
        errors.append(prove(link, tried, target, thorough=True).error)
    curvature = errors[0] + errors[2] - 2 * errors[1]
    return (errors[0] - errors[2]) / (2 * curvature) if 0 < curvature < math.inf else None


def _is_related(proof: Proof, target: Weight) -> bool:
    """True if the target is like what the link gives: by the cosine, or in most elements despite a few huge errors."""
    is_mostly_right = proof.noise.is_mostly_rounded if proof.noise else 0 < 2 * proof.mismatched < target.size
    return is_mostly_right or not proof.cosine < _RELATED


def _likeness(link: Link, sources: Weights, target: Weight) -> float:
    """About what share of the tensor the link explains, from a sample."""
    a, b = sample(link, link.parts[0], sources[link.parts[0].key], target, 32, 128)
    equal = 1 - float(mismatches(a, b, link.parts[0].arithmetic, target.dtype).mean())
    a, b = (np.nan_to_num(values.astype("f8"), posinf=0, neginf=0).reshape(-1) for values in (a, b))
    with np.errstate(all="ignore"):
        cosine = float(np.nan_to_num(abs(a @ b) / np.sqrt((a @ a) * (b @ b))))
    return max(cosine, equal) * link.filled / link.lines


def _shortfall(proof: Proof, target: Weight) -> float:
    """About what share of the tensor the link leaves unexplained: few elements, or a little of each."""
    distance = 1.0 if math.isnan(proof.cosine) else max(1 - proof.cosine, 0)
    wrong = distance if proof.noise or 2 * proof.mismatched > target.size else proof.mismatched / target.size
    return wrong + 2 * proof.filled_padding / proof.link.lines


def _rank_of_difference(proof: Proof, sources: Weights, target: Weight) -> int | None:
    """The rank of a dense difference, if its singular values then fall to the level of rounding."""
    if not math.isfinite(proof.error) or len(target.shape) < 2:
        return None
    link = proof.link
    for part in link.parts:
        a, b = sample(link, part, sources[part.key], target, _SIDE, _SIDE)
        difference: Array = (b - part.arithmetic.apply(a))[:_SIDE].astype("f8")
        wrong = mismatches(a, b, part.arithmetic, target.dtype)[:_SIDE]
        touched = min(wrong.any(axis=axis).mean() for axis in (0, 1))
        if min(difference.shape) < 4 or touched < 0.5:
            continue
        values = np.linalg.svd(difference, compute_uv=False)[: min(difference.shape) * 3 // 4 + 1]
        drops = values[:-1] / np.maximum(values[1:], values[0] * 1e-7)
        if drops.max() > _RANK_GAP:
            return int(np.flatnonzero(drops > _RANK_GAP)[-1]) + 1
    return None


def _change(proof: Proof, target: Weight) -> str:
    assert proof.first is not None
    position, wanted, found = proof.first
    place = [int(index) for index in np.unravel_index(position, target.shape)]
    first = f"at {place} it has {found:.8g} for {wanted:.8g}"
    if proof.mismatched == 1:
        return f"differs from its source in one element: {first}"
    if math.isnan(proof.cosine) and math.isclose(proof.rel_l2, 1, rel_tol=1e-4):
        return "is all zeros, and its source is not"
    share = f"{proof.mismatched:,} of {target.size:,} elements"
    return f"differs from its source in {share}, by a relative L2 of {proof.rel_l2:.2g}: {first}"
