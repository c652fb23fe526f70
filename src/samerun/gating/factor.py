"""Naming a loss that is a constant multiple of the baseline's."""

import numpy as np

from samerun.gating.align import Paired

_PARTS = 4
# In log ratios. Closer to 1 than this, an ordinary regression looks constant too.
_LEAST_FACTOR = 0.3
_MOST_SPREAD = 0.1
_ROUNDING = 0.03
_FRACTIONS = {2: "half", 3: "a third", 4: "a quarter", 8: "an eighth", 10: "a tenth"}


def constant_factor(paired: Paired, first: int) -> str:
    """A sentence, with a leading space, if the run is a constant multiple from point `first` on. Otherwise ""."""
    ratios = paired.moved[first:] / paired.band.center[first:]
    if len(ratios) < _PARTS:
        return ""
    if not paired.moved[first + 1 :].any():
        return " It stays at zero, which some trainers log in place of NaN."
    by_part = np.log([np.median(part) for part in np.array_split(ratios, _PARTS)])
    size = abs(by_part.mean())
    if not (size > _LEAST_FACTOR and np.ptp(by_part) < _MOST_SPREAD * min(size, 1)):
        return ""
    multiple = _in_words(float(np.exp(by_part.mean())))
    return f" It stays at {multiple} the baseline's: check how the loss is averaged over batches, ranks or tokens."


def _in_words(factor: float) -> str:
    large = max(factor, 1 / factor)
    whole = round(large) if large < 1e9 else 0
    if abs(whole / large - 1) > _ROUNDING:
        return f"{factor:.3g} times"
    if factor > 1:
        return f"{whole:,} times"
    return _FRACTIONS.get(whole, f"1/{whole:,}") + " of"
