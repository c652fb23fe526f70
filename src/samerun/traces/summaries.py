"""Comparing summaries: `digest:dtype:sketch`, where a sketch is a norm and a few samples, as float32 in base 64."""

import base64
import functools
import math
import struct
from collections.abc import Iterable, Mapping
from statistics import median
from typing import NamedTuple

from samerun.core.errors import DamageError
from samerun.traces.records import Summaries

_NO_DIGEST = "0" * 16
_EPSILON = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-24, "float64": 2**-24}
# A tensor that is nearly zero by cancellation has no relative precision, so it is measured against the largest.
_FLOOR = 0.05


class Summary(NamedTuple):
    digest: str | None
    dtype: str
    norm: float
    samples: tuple[float, ...]

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


@functools.lru_cache(maxsize=1 << 14)
def parse(summary: str) -> Summary:
    try:
        digest, dtype, sketch = summary.split(":")
        norm, *samples = (value for (value,) in struct.iter_unpack("<f", base64.b64decode(sketch)))
    except (ValueError, struct.error):
        raise DamageError(f"a trace holds a damaged summary, {summary[:60]!r}") from None
    return Summary(None if digest == _NO_DIGEST else digest, dtype, norm, tuple(samples))


def digest(summary: str) -> str:
    return summary[:16]


def same(a: str | None, b: str | None) -> bool:
    """Equal bit for bit, as far as the summaries tell."""
    if a == b or a is None or b is None:
        return a == b
    x, y = parse(a), parse(b)
    if x.dtype != y.dtype:  # a counter may come back as another type
        return len(x.samples) == 1 and x.samples == y.samples and x.samples[0].is_integer()
    return x.digest == y.digest if x.digest and y.digest else a[16:] == b[16:]


def differing(a: Summaries, b: Summaries) -> list[str]:
    """Of the names that both have."""
    return [] if a == b else [name for name in a if name in b and not same(a[name], b[name])]


def all_same(a: Summaries, b: Summaries) -> bool:
    return a.keys() == b.keys() and not differing(a, b)


def numbered(summaries: Iterable[str]) -> Summaries:
    return {str(place): summary for place, summary in enumerate(summaries)}


def only(summaries: Mapping[str, str], names: Iterable[str]) -> Summaries:
    return {name: summaries[name] for name in names if name in summaries}


def distance(a: Summaries, b: Summaries, *, floor: float = 0.0) -> float:
    """About how far apart the furthest pair is, relative to its size. Integers and NaNs are equal or infinitely far."""
    if not (names := differing(a, b)):
        return 0.0
    floats = [summary for summary in map(parse, a.values()) if summary.is_float]
    norm_floor = _FLOOR * max(_finite(summary.norm for summary in floats), default=0)
    sample_floor = _FLOOR * max(_finite(math.hypot(*summary.samples) for summary in floats), default=0)
    return max(_gap(parse(a[name]), parse(b[name]), max(norm_floor, floor), max(sample_floor, floor)) for name in names)


def total_norm(summaries: Summaries) -> float:
    return math.hypot(*(parse(summary).norm for summary in summaries.values()))


def typical(summaries: Iterable[str]) -> float:
    """The median size of an element."""
    return median(_finite(abs(sample) for summary in summaries for sample in parse(summary).samples) or [0.0])


def coarsest(summaries: Summaries) -> float:
    """The relative size of the last bit in the least precise of these."""
    return max((_EPSILON.get(parse(summary).dtype, 0.0) for summary in summaries.values()), default=0.0)


def change_distance(before: Summaries, a: Summaries, b: Summaries) -> float:
    """How differently two runs moved from `before`. A median, as Adam makes whole steps of noise in tiny gradients."""
    gaps = []
    for name in before.keys() & a.keys() & b.keys():
        start, x, y = parse(before[name]), parse(a[name]), parse(b[name])
        for s, p, q in zip(start.samples, x.samples, y.samples, strict=False):
            if (moved := max(abs(p - s), abs(q - s))) > 0:
                gaps.append(max(abs(p - q) - 4 * _EPSILON.get(x.dtype, 0) * abs(p), 0) / moved)
    return median(_finite(gaps) or [0.0])


def cast_through(a: Summaries, b: Summaries) -> str | None:
    """The type through which `a` was rounded to give `b`, if there is one."""
    pairs = [pair for name in a for pair in zip(parse(a[name]).samples, parse(b[name]).samples, strict=False)]
    changed = [(x, y) for x, y in pairs if x != y and abs(x) < 65504]
    for dtype, rounded in (("bfloat16", _to_bfloat16), ("float16", _to_float16)):
        if changed and all(rounded(x) == y for x, y in changed):
            return dtype
    return None


def scalar(summary: str) -> float | None:
    samples = parse(summary).samples
    return samples[0] if len(samples) == 1 else None


def is_zero(summaries: Mapping[str, str]) -> bool:
    return not any(any(parse(summary).samples) for summary in summaries.values())


def _finite(values: Iterable[float]) -> list[float]:
    return list(filter(math.isfinite, values))


def _gap(x: Summary, y: Summary, norm_floor: float, sample_floor: float) -> float:
    if not (x.is_float and y.is_float) or len(x.samples) != len(y.samples):
        return math.inf
    if not all(map(math.isfinite, (x.norm, y.norm, *x.samples, *y.samples))):
        return 0.0 if math.isfinite(x.norm + sum(x.samples)) == math.isfinite(y.norm + sum(y.samples)) else math.inf
    by_norm = abs(x.norm - y.norm) / max(x.norm, y.norm, norm_floor, 1e-38)
    size = max(math.hypot(*x.samples), math.hypot(*y.samples), sample_floor, 1e-38)
    return max(by_norm, math.dist(x.samples, y.samples) / size)


def _to_bfloat16(value: float) -> float:
    (bits,) = struct.unpack("<I", struct.pack("<f", value))
    return float(struct.unpack("<f", struct.pack("<I", (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000))[0])


def _to_float16(value: float) -> float:
    return float(struct.unpack("<e", struct.pack("<e", value))[0])
