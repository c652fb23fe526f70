"""How far apart two tensors are, in the figures that a report gives."""

import math

import msgspec

from samerun.checkpoints.evidence import Evidence


class Figures(msgspec.Struct, frozen=True, gc=False):
    """Over the whole tensor, with `rel_l2` relative to A."""

    mismatched: int
    excess: float
    """The most by which a difference exceeds last-bit noise."""
    largest_finite: float
    max_abs: float
    l1: float
    l2: float
    rel_l2: float
    cosine: float
    norm: float


def relative_to(distance: float, size: float) -> float:
    """`distance / size`, where any distance from a size of 0 is infinite."""
    if size:
        return distance / size
    return math.inf if distance else 0.0


def figures_of(evidence: Evidence) -> Figures:
    found = evidence.differences
    counted = found.mismatched, found.excess, found.max_abs
    if found.nonfinite_a or found.nonfinite_b:
        distance = math.nan if found.nans else math.inf
        relative = math.nan if found.nonfinite_a else distance
        return Figures(*counted, distance, distance, distance, relative, math.nan, distance)
    l2, size_a, size_b = math.sqrt(found.dd), math.sqrt(found.aa), math.sqrt(found.bb)
    relative = relative_to(l2, size_a)
    cosine = min(max(found.ab / size_a / size_b, -1.0), 1.0) if size_a and size_b else math.nan
    return Figures(*counted, found.max_abs, found.l1, l2, relative, cosine, evidence.norm)
