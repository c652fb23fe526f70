"""Whether the error of a quantized tensor is one that its format explains.

Errors are measured in the RMS error that each block's step allows. A quantizer that only rounds keeps every element
within about 2 of those. One that is calibrated on data, as GPTQ and llama.cpp's importance matrix are, goes beyond
that in many lines, and clips some weights by far more. So it gets looser limits, where the errors show that it is one.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from samerun.core.numbers import Array


class Worst(NamedTuple):
    line: float = 0.0
    element: float = 0.0


# Rounding reaches 0.6 in a tensor, and GPTQ 0.93. A zero point that is off by one gives 1.39.
_TENSOR_LIMIT = 1.2
_ROUNDED = Worst(line=1.5, element=5.0)
_CALIBRATED = Worst(line=3.5, element=48.0)
_BEYOND_ROUNDING = 2.25
_MOST_BIAS = 0.25
_SHORTEST_LINE = 32
_NEARLY_ALL = 0.98
_FLOOR = 1e-3  # of a typical element: the scale of a block of tiny numbers may itself be rounded to nothing
_MOST_RELATIVE_ERROR = 0.9  # a step so large that little is left of the weights excuses nothing


@dataclass(slots=True)
class QuantizationErrors:
    """Sums over a tensor, added piece by piece."""

    scheme: str
    count: int = 0
    norm: float = 0.0
    error: float = 0.0
    allowed: float = 0.0
    drift: float = 0.0
    """The error's projection on the weights. Rounding leaves it near 0, and a wrong scale does not."""
    bias: float = 0.0
    """Its projection on the allowed error. A wrong zero point moves that."""
    repacked: int = 0
    """How many elements equal those of a source that is quantized itself."""
    lines: Array = field(default_factory=lambda: np.zeros(3, int))
    """How many lines have their worst element within rounding, a little beyond it, and far beyond."""
    worst: Worst = field(default_factory=Worst)
    worst_unclipped: Worst = field(default_factory=Worst)

    def add(self, wanted: Array, difference: Array, allowed: Array) -> None:
        """Each is a matrix: some rows of the tensor, or pieces of them."""
        norm = float(np.einsum("ij,ij->", wanted, wanted))
        allowed = allowed + np.float32(_FLOOR * math.sqrt(norm / wanted.size) + 1e-18)
        errors, limits = np.einsum("ij,ij->i", difference, difference), np.einsum("ij,ij->i", allowed, allowed)
        self.count += wanted.size
        self.norm += norm
        self.error += float(errors.sum())
        self.allowed += float(limits.sum())
        self.drift += float(np.einsum("ij,ij->", wanted, difference))
        self.bias += float(np.einsum("ij,ij->", allowed, difference))
        # Beside an outlier, the small scale of a block is itself rounded coarsely.
        allowed = np.maximum(allowed, np.sqrt(limits / wanted.shape[1])[:, None], out=allowed)
        sizes = np.abs(difference)
        peaks = np.nan_to_num((sizes / allowed).max(axis=1), nan=math.inf)
        self.lines += np.bincount(np.searchsorted([_BEYOND_ROUNDING, _ROUNDED.element], peaks), minlength=3)
        self.worst = _worse(self.worst, errors / limits, peaks, wanted.shape[1])
        if peaks.max() > _ROUNDED.element:
            is_clipped = (difference * wanted < 0) & (sizes < np.abs(wanted))
            sizes = np.where(is_clipped, np.minimum(sizes, _ROUNDED.element * allowed), sizes)
            errors, peaks = np.einsum("ij,ij->i", sizes, sizes), (sizes / allowed).max(axis=1)
        self.worst_unclipped = _worse(self.worst_unclipped, errors / limits, peaks, wanted.shape[1])

    @property
    def allowed_rel_l2(self) -> float:
        """The relative L2 distance at which the tensor would fail."""
        return min(_TENSOR_LIMIT * math.sqrt(self.allowed / self.norm), _MOST_RELATIVE_ERROR) if self.norm else 0.0

    @property
    def is_mostly_rounded(self) -> bool:
        """True if most lines are within what rounding explains."""
        return bool(2 * self.lines[0] > self.lines.sum())

    @property
    def is_hopeless(self) -> bool:
        """True if no further piece could make the tensor pass."""
        return self._beyond(self.worst_unclipped, _CALIBRATED) is not None

    @property
    def excess(self) -> str | None:
        """What the format does not explain, in words; None if it explains all."""
        if not self.error:
            return None
        if not self.norm:
            return "it is not zero, as its source is"
        relative = math.sqrt(self.error / self.norm)
        if not math.isfinite(relative) or not math.isfinite(self.allowed):
            return "it has elements that are not finite"
        if self.repacked > _NEARLY_ALL * self.count:
            return f"it keeps the source's own levels in all but {self.count - self.repacked:,} of its elements"
        systematic = self._systematic(relative)
        if relative > self.allowed_rel_l2:
            text = f"the error is {relative:.2%}, where {self.scheme} allows {self.allowed_rel_l2:.2%}"
            return f"{text}; {systematic}" if systematic else text
        # A fault puts a few lines far beyond rounding, and leaves the others within it.
        _, a_little, _ = self.lines
        if a_little > max(2, self.lines.sum() / 200):
            return systematic or self._beyond(self.worst_unclipped, _CALIBRATED)
        return systematic or self._beyond(self.worst, _ROUNDED)

    def _beyond(self, worst: Worst, limits: Worst) -> str | None:
        if worst.line > limits.line:
            return f"one row is off by {worst.line:.3g} times what {self.scheme} allows"
        if worst.element > limits.element:
            return f"one element is off by {worst.element:.3g} times what {self.scheme} allows"
        return None

    def _systematic(self, relative: float) -> str | None:
        chance = 6 / math.sqrt(self.count)
        gain = self.drift / self.norm
        # A quantizer that minimises the error shrinks the weights by about its square.
        most_gain = 0.02 + 1.5 * (min(self.error - gain * self.drift, self.allowed) / self.norm) + chance * relative
        if abs(gain) > most_gain and gain > -0.75:
            return f"it is {1 + gain:.3g} times its source"
        if abs(self.bias) > (_MOST_BIAS + chance) * max(self.allowed, math.sqrt(self.allowed * self.error)):
            return f"it is too {'high' if self.bias > 0 else 'low'} throughout, as with a wrong zero point"
        return None


def _worse(worst: Worst, squared_lines: Array, peaks: Array, length: int) -> Worst:
    line = math.sqrt(squared_lines.max()) if length >= _SHORTEST_LINE else 0.0
    return Worst(max(worst.line, line), max(worst.element, float(peaks.max())))
