"""Comparing plain values."""

import math
from typing import Any

from samerun.checkpoints.options import Options


def is_empty(value: Any) -> bool:
    return isinstance(value, dict | list | tuple) and not value


def same_value(a: Any, b: Any, options: Options) -> bool:
    """`1`, `1.0` and `True` all differ. A tolerance applies only where one side is a float."""
    if is_empty(a) and is_empty(b):
        return True
    if options.tolerant and {type(a), type(b)} in ({float}, {int, float}) and _is_close(a, b, options):
        return True
    if isinstance(a, float) and isinstance(b, float):
        return a.hex() == b.hex()
    return type(a) is type(b) and bool(a == b)


def _is_close(a: float, b: float, options: Options) -> bool:
    try:
        return math.isfinite(b) and abs(a - b) <= options.atol + options.rtol * abs(b)
    except OverflowError:
        return False
