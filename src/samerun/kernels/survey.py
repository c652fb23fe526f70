"""The range of a flat array of raw items, and its NaNs and infinities. NumPy alone is fast enough."""

from typing import NamedTuple

import numpy as np

from samerun.core.dtypes import DType, real_part
from samerun.core.numbers import Array, numbers


class Survey(NamedTuple):
    """`low` and `high` are of the finite elements, and for complex ones of both parts. None if there are none."""

    nans: int = 0
    infinities: int = 0
    all_zero: bool = True
    low: float | None = None
    high: float | None = None

    def merged(self, other: "Survey") -> "Survey":
        return Survey(
            self.nans + other.nans,
            self.infinities + other.infinities,
            self.all_zero and other.all_zero,
            min((x for x in (self.low, other.low) if x is not None), default=None),
            max((x for x in (self.high, other.high) if x is not None), default=None),
        )


def survey(dtype: DType, items: Array) -> Survey:
    """`items` is not empty."""
    if dtype.kind == "opaque":
        return Survey(all_zero=not items.view("u1").any())
    part = real_part(dtype)
    values = items.view(part.bits)
    ends = _half_ends(part, values) if part.kind == "float" and part.itemsize == 2 else numbers(part, values)
    with np.errstate(invalid="ignore"):
        low, high = ends.min().item(), ends.max().item()
    if part.kind == "int" or np.isfinite([low, high]).all():
        return Survey(0, 0, low == high == 0, low, high)
    values = numbers(part, values).reshape(len(items), -1)
    nans, finite = np.isnan(values).any(1), values[np.isfinite(values)]
    counts = int(nans.sum()), int((np.isinf(values).any(1) & ~nans).sum())
    if not finite.size:
        return Survey(*counts, all_zero=False)
    return Survey(*counts, False, finite.min().item(), finite.max().item())


def _half_ends(dtype: DType, items: Array) -> Array:
    """The extremes of 16-bit floats are among those of their bits, which are far quicker to find."""
    signed = items.view("i2")
    ends = np.array([items.min(), items.max(), signed.min().view("u2"), signed.max().view("u2")], "u2")
    return numbers(dtype, ends)
