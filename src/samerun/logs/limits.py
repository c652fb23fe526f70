"""How much one text log may hold. Within these it is read in seconds and under 1 GB; docs/logs.md lists them."""

from typing import NamedTuple

from samerun.core.errors import UnsupportedError


class Limit(NamedTuple):
    most: int
    what: str
    fix: str = "Keep just the lines or columns that you need, or log to TensorBoard, whose files have no limit."

    def check(self, count: int, file: str) -> None:
        if count > self.most:
            raise UnsupportedError(f"the file is past the limit of {self.most:,} {self.what}", file=file, fix=self.fix)


BYTES = Limit(64 << 20, "bytes")
LINES = Limit(1 << 20, "lines")
VALUES = Limit(2 << 20, "cells or values")
SERIES = Limit(10_000, "series")
WORDING = Limit(
    4 << 20,
    "characters in lines that differ by more than their digits",
    "Keep just the lines that hold metrics, with grep, or give a --pattern with a step.",
)
