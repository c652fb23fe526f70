"""What happened to a tensor. Each explanation is given only when it holds for every element."""

import functools
import math

from samerun.checkpoints.evidence import Evidence, Sample
from samerun.checkpoints.heads import Heads
from samerun.checkpoints.order import casts, permuted, transposed
from samerun.checkpoints.pair import Explanation, TensorPair
from samerun.checkpoints.places import element_at
from samerun.checkpoints.zeros import zeroed
from samerun.core import words
from samerun.core.boxes import Shape
from samerun.core.dtypes import DType, epsilon
from samerun.core.lazy_numpy import np
from samerun.core.numbers import numbers

_ELEMENTS_PER_FLIP = 8  # in a tensor much smaller, a real change is too often a single bit
_TOO_MANY_FOR_CHANCE = 64  # noise does not move this many elements all the same way


def explain(pair: TensorPair, evidence: Evidence, heads: Heads) -> Explanation:
    """Why two tensors of one shape differ. They must have at least one mismatch."""
    return (
        _cast(pair, evidence, heads)
        or _scaled(pair, evidence)
        or _reordered(pair, evidence)
        or _bitflip(pair, evidence)
        or _nonfinite(pair, evidence)
        or _signs_of_zeros(pair, evidence)
        or zeroed(pair, evidence)
        or _rounding(pair, evidence)
        or _changed(pair, evidence)
    )


def _cast(pair: TensorPair, evidence: Evidence, heads: Heads) -> Explanation | None:
    for side, via in evidence.casts:
        stored = pair.tensors[side].dtype
        # Fresh ones and zeros are what slightly trained weights round to, and a step of 1001 rounds to 1000.
        if via != stored and (heads[side] is None or evidence.differences.mismatched < 3):
            continue
        cast = f"{pair.options.names[side]} is {pair.options.names[1 - side]} rounded to {via.name}"
        text = cast
        if via != stored:
            text += f", then stored as {stored.name}"
        if (evidence.differences.nonfinite_a, evidence.differences.nonfinite_b)[side]:
            text += ", and some elements overflowed"
        return Explanation("cast", text, cast=cast)
    return None


def _scaled(pair: TensorPair, evidence: Evidence) -> Explanation | None:
    (low, high), found = evidence.factors, evidence.differences
    if found.mismatched < 2 or found.nonfinite_a or found.nonfinite_b or not -math.inf < low <= high < math.inf:
        return None
    middle = (low + high) / 2
    if low <= 0 <= high or low <= 1 <= high:
        return None
    if abs(middle - 1) <= pair.comparer.noise and found.mismatched < _TOO_MANY_FOR_CHANCE:
        return None
    a, b = pair.options.names
    return Explanation("scaled", f"{b} is {_simplest_between(low, high)} times {a}")


def _simplest_between(low: float, high: float) -> str:
    """The number in this range that is shortest to write: a whole number, a few digits, or a fraction such as 1/3."""
    middle = (low + high) / 2
    texts = [f"{middle:.{digits}g}" for digits in range(1, 18)]
    candidates = [(text, float(text)) for text in texts]
    divisor = round(1 / middle, 0)
    if 2 <= abs(divisor) < 1e9:
        candidates.insert(2, (f"1/{divisor:.0f}", 1 / divisor))
    if low <= round(middle) <= high and abs(middle) < 1e9:
        candidates.insert(0, (str(round(middle)), round(middle)))
    return next(text for text, value in candidates if low <= value <= high)


def _reordered(pair: TensorPair, evidence: Evidence) -> Explanation | None:
    found = evidence.differences
    if found.mismatched < 2:
        return None
    if casts(pair) == [None]:
        may_be_reordered = not found.bit_balance
    else:
        precision = max(epsilon(tensor.dtype) for tensor in pair.tensors)
        may_be_reordered = abs(found.aa - found.bb) <= 2 * precision * found.aa and found.dd > precision**2 * found.aa
    return (transposed(pair) or permuted(pair)) if may_be_reordered else None


def _nonfinite(pair: TensorPair, evidence: Evidence) -> Explanation | None:
    found = evidence.differences
    counts = (found.nonfinite_a, found.nonfinite_b)
    if not any(counts):
        return None
    kind = "infinite"
    if found.nans:
        kind = "NaN" if found.nans >= sum(counts) else "NaN or infinite"
    parts = [
        f"{name} has {words.count(count, f'{kind} element')}"
        for name, count in zip(pair.options.names, counts, strict=True)
        if count
    ]
    if all(counts):
        return Explanation("nonfinite", f"where they differ, {parts[0]} and {parts[1]}")
    text = f"{parts[0]} where {pair.options.names[0 if counts[1] else 1]} is finite"
    if found.mismatched == max(counts):
        text += f", {'at' if found.mismatched == 1 else 'the first at'} {_place(pair, evidence.samples[0])}"
    else:
        text += f", and differs in {found.mismatched - max(counts):,} more"
    return Explanation("nonfinite", text)


def _bitflip(pair: TensorPair, evidence: Evidence) -> Explanation | None:
    (a, b), samples = pair.tensors, evidence.samples
    if len(samples) != evidence.differences.mismatched or a.dtype != b.dtype or a.dtype.name == "bool":
        return None
    if math.prod(a.shape) < _ELEMENTS_PER_FLIP * len(samples) or (len(samples) > 1 and _rounding(pair, evidence)):
        return None
    for sample in samples:
        if _is_usual_nonfinite(a.dtype, sample.a) or _is_usual_nonfinite(a.dtype, sample.b):
            return None
    flips = [int.from_bytes(sample.a, "little") ^ int.from_bytes(sample.b, "little") for sample in samples]
    if any(flip.bit_count() != 1 for flip in flips):
        return None
    places = words.some([_place(pair, sample) for sample in samples])
    if len(flips) > 1:
        return Explanation("bitflip", f"{len(flips)} flipped bits, at {places}")
    bit = flips[0].bit_length() - 1
    return Explanation("bitflip", f"one flipped bit at {places}: bit {bit}, {_before_and_after(pair, samples[0])}")


def _is_usual_nonfinite(dtype: DType, data: bytes) -> bool:
    """True for an infinity or a NaN with no payload, as arithmetic makes. A flipped exponent keeps its mantissa."""
    if dtype.kind not in ("float", "complex"):
        return False
    number = numbers(dtype, np.frombuffer(data, dtype.bits))
    if np.isfinite(number[0]):
        return False
    with np.errstate(invalid="ignore"):
        has_payload = dtype.kind == "float" and number.astype("f8").view("u8")[0] % 2**51
    return not has_payload


def _signs_of_zeros(pair: TensorPair, evidence: Evidence) -> Explanation | None:
    if not pair.comparer.inexact or evidence.differences.max_abs:
        return None
    return Explanation("rounding", "only the signs of zeros differ")


def _rounding(pair: TensorPair, evidence: Evidence) -> Explanation | None:
    found, comparer = evidence.differences, pair.comparer
    # A sum's error follows the size of its terms, so an element near zero may be off by the noise of a typical one.
    typical = math.sqrt(found.aa / math.prod(pair.tensors[0].shape)) if comparer.epsilon < 1e-6 else 0.0
    if not comparer.inexact or not found.excess <= comparer.noise * typical < math.inf:
        return None
    return Explanation("rounding", "only the last bits differ")


def _changed(pair: TensorPair, evidence: Evidence) -> Explanation:
    mismatched, first, tensor = evidence.differences.mismatched, evidence.samples[0], pair.tensors[0]
    if mismatched > 1:
        return _many_changed(mismatched, first.position, tensor.grid, tensor.dtype.block)
    if math.prod(tensor.grid) == 1:
        return Explanation("changed", _before_and_after(pair, first))
    return Explanation("changed", f"one element differs, at {_place(pair, first)}: {_before_and_after(pair, first)}")


@functools.lru_cache(maxsize=1024)
def _many_changed(mismatched: int, first: int, grid: Shape, block: int) -> Explanation:
    """Cached, since after training most of a model's tensors share a few of these texts."""
    counted = f"{mismatched:,} of {math.prod(grid):,} {'elements' if block == 1 else 'blocks'}"
    return Explanation("changed", f"{counted} differ, the first at {element_at(first, grid)}")


def _place(pair: TensorPair, sample: Sample) -> str:
    return element_at(sample.position, pair.tensors[0].grid)


def _before_and_after(pair: TensorPair, sample: Sample) -> str:
    (a, b), names = pair.tensors, pair.options.names
    return f"{_number(a.dtype, sample.a)} in {names[0]} and {_number(b.dtype, sample.b)} in {names[1]}"


def _number(dtype: DType, data: bytes) -> str:
    if dtype.kind == "opaque":
        return f"0x{data[:8].hex()}" + ("..." if len(data) > 8 else "")
    return str(numbers(dtype, np.frombuffer(data, dtype.bits))[0])
