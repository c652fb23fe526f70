"""Runs of zeros, as a write that never reached the disk leaves them."""

import re

from samerun.seals.labels import Span

_SHORTEST_RUN = 256
_NOT_ZERO = re.compile(rb"[^\0]")


def longest_zeros(data: bytes, offset: int) -> Span | None:
    """The longest run in bytes that lie at `offset`. A short run counts only if it is all of them."""
    needle = bytes(min(_SHORTEST_RUN, len(data)))
    longest, position = None, 0
    while needle and (start := data.find(needle, position)) >= 0:
        other = _NOT_ZERO.search(data, start)
        position = other.start() if other else len(data)
        longest = longer(longest, (offset + start, offset + position))
    return longest


def longer(first: Span | None, second: Span | None) -> Span | None:
    """The longer of two runs, or both as one where they touch."""
    if first is None or second is None:
        return first or second
    if first[1] == second[0]:
        return first[0], second[1]
    return max(first, second, key=lambda span: span[1] - span[0])
