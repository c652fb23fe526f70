"""How much one text log may hold. Within these it is read in seconds and under 1 GB; docs/logs.md lists them."""

import os
from typing import NamedTuple

from samerun.core.errors import UnsupportedError, UsageError

_FACTOR = "SAMERUN_LOG_LIMITS"


class SizeLimit(NamedTuple):
    default: int
    what: str
    fix: str = "Keep just the lines or columns that you need."

    @property
    def most(self) -> int:
        factor = os.environ.get(_FACTOR) or "1"
        if not (factor.isdecimal() and len(factor) < 7 and int(factor)):
            raise UsageError(f"{_FACTOR} must be a whole number from 1 to 999999, not {factor!r}")
        return self.default * int(factor)

    def check(self, count: int, file: str) -> None:
        if count > self.default and count > self.most:
            fix = f"{self.fix} Or, given the memory, multiply the limits: {_FACTOR}=10."
            raise UnsupportedError(f"the file is past the limit of {self.most:,} {self.what}", file=file, fix=fix)


BYTES = SizeLimit(64 << 20, "bytes")
LINES = SizeLimit(1 << 20, "lines")
VALUES = SizeLimit(2 << 20, "cells or values")
SERIES = SizeLimit(10_000, "series")
WORDING = SizeLimit(
    4 << 20,
    "characters in lines that differ by more than their digits",
    "Keep just the lines that hold metrics, with grep, or give a --pattern with a step.",
)
