"""Whether the error of a quantized tensor is one that its format explains."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samerun.core.numbers import Array


class Limits(NamedTuple):
    """Multiples of the RMS error that the blocks' steps allow."""

    line: float
    element: float


# Rounding reaches 0.6 in a tensor, and GPTQ 0.93. A zero point that is off by one gives 1.39.
_TENSOR_LIMIT = 1.2
_ROUNDED = Limits(line=1.5, element=5.0)
# GPTQ and the like pass errors on to other elements, in nearly every line. A fault is in a few.
_COMPENSATED = Limits(line=4.0, element=48.0)
_BEYOND_ROUNDING = 1.5
_LINES_BEYOND_ROUNDING = 0.1
_MOST_BIAS = 0.25
_SHORTEST_LINE = 32
_FLOOR = 1e-3  # of a typical element: the scale of a block of tiny numbers may itself be rounded to nothing
_MOST_RELATIVE_ERROR = 0.9  # a step so large that little is left of the weights excuses nothing


@dataclass(slots=True)
class Noise:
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
    lines: int = 0
    lines_beyond_rounding: int = 0
    worst_line: float = 0.0
    worst_element: float = 0.0

    def add(self, wanted: Array, difference: Array, allowed: Array) -> None:
        """Each is a matrix with one line in a row."""
        norm = float(np.einsum("ij,ij->", wanted, wanted))
        allowed = allowed + np.float32(_FLOOR * math.sqrt(norm / wanted.size) + 1e-18)
        errors, limits = np.einsum("ij,ij->i", difference, difference), np.einsum("ij,ij->i", allowed, allowed)
        self.count += wanted.size
        self.norm += norm
        self.error += float(errors.sum())
        self.allowed += float(limits.sum())
        self.drift += float(np.einsum("ij,ij->", wanted, difference))
        self.bias += float(np.einsum("ij,ij->", allowed, difference))
        if wanted.shape[1] >= _SHORTEST_LINE:
            self.worst_line = max(self.worst_line, math.sqrt((errors / limits).max()))
        # Beside an outlier, the small scale of a block is itself rounded coarsely.
        usual = np.sqrt(limits / wanted.shape[1])[:, None]
        worst = (np.abs(difference) / np.maximum(allowed, usual, out=allowed)).max(axis=1)
        self.lines += len(worst)
        self.lines_beyond_rounding += int(np.count_nonzero(worst > _BEYOND_ROUNDING))
        self.worst_element = max(self.worst_element, float(np.nan_to_num(worst.max(), nan=math.inf)))

    @property
    def allowed_rel_l2(self) -> float:
        """The relative L2 distance at which the tensor would fail."""
        return min(_TENSOR_LIMIT * math.sqrt(self.allowed / self.norm), _MOST_RELATIVE_ERROR) if self.norm else 0.0

    @property
    def is_hopeless(self) -> bool:
        """True if no further piece could make the tensor pass."""
        return self.worst_line > _COMPENSATED.line or self.worst_element > _COMPENSATED.element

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
        systematic = self._systematic(relative)
        if relative > self.allowed_rel_l2:
            text = f"the error is {relative:.2%}, where {self.scheme} allows {self.allowed_rel_l2:.2%}"
            return f"{text}; {systematic}" if systematic else text
        is_compensated = self.lines_beyond_rounding > max(_LINES_BEYOND_ROUNDING * self.lines, 2)
        limits = _COMPENSATED if is_compensated else _ROUNDED
        if self.worst_line > limits.line:
            return f"one row or column is off by {self.worst_line:.3g} times what {self.scheme} allows"
        if self.worst_element > limits.element:
            return f"one element is off by {self.worst_element:.3g} times what {self.scheme} allows"
        return systematic

    def _systematic(self, relative: float) -> str | None:
        chance = 6 / math.sqrt(self.count)
        gain = self.drift / self.norm
        # A quantizer that minimises the error shrinks the weights by about its square.
        most_gain = 0.01 + 2 * min(self.error, self.allowed) / self.norm + chance * relative
        if abs(gain) > most_gain and gain > -0.75:
            return f"it is {1 + gain:.3g} times its source"
        if abs(self.bias) > (_MOST_BIAS + chance) * max(self.allowed, math.sqrt(self.allowed * self.error)):
            return f"it is too {'high' if self.bias > 0 else 'low'} throughout, as with a wrong zero point"
        return None
