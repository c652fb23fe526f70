"""Sequences of line numbers, the patterns that converters follow in them, and their notation in map files."""

import functools
import math
import re
from collections.abc import Callable, Hashable

import numpy as np

from samerun.core.numbers import Array
from samerun.matching.lines import divisors

Order = range | Array
"""A range where the numbers rise by one, which takes no memory."""
Loops = list[tuple[int, int]]
"""Nested loops, the outermost first: how often each runs, and its step."""

MOST_LINES = 1 << 32
_NAMED = re.compile(r"(rotary|unrotary)\((\w+)\)")
_RANGE = re.compile(r"([0-9]{1,12}):([0-9]{1,12})")
_LOOPS = re.compile(r"(-?[0-9]{1,12})((?: [0-9]{1,12}x-?[0-9]{1,12}){0,16})")


def as_array(order: Order) -> Array:
    return np.arange(order.start, order.stop) if isinstance(order, range) else order


def compact(numbers: Array) -> Order:
    if len(numbers) and numbers[-1] - numbers[0] == len(numbers) - 1 and (np.diff(numbers) == 1).all():
        return range(int(numbers[0]), int(numbers[-1]) + 1)
    return numbers


def are_equal(a: Order | None, b: Order | None) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a is b or np.array_equal(a, b)
    return type(a) is type(b) and bool(a == b)


def shifted(order: Order, by: int) -> Order:
    if isinstance(order, range):
        return range(order.start + by, order.stop + by)
    return order + by if by else order


def bounds(order: Order) -> range:
    return order if isinstance(order, range) else range(int(order.min()), int(order.max()) + 1)


def pattern(order: Order) -> Hashable:
    """The same for two orders if one is the other shifted."""
    return len(order) if isinstance(order, range) else (order - order[0]).tobytes()


def as_index(order: Order, origin: int = 0) -> slice | Array:
    """An index into an array whose first row is line `origin`."""
    return slice(order.start - origin, order.stop - origin) if isinstance(order, range) else order - origin


@functools.lru_cache(64)
def rotary(count: int, heads: int) -> Order:
    """In each head, the two halves become adjacent pairs."""
    return compact(np.arange(count).reshape(heads, 2, -1).swapaxes(1, 2).reshape(-1))


@functools.lru_cache(64)
def unrotary(count: int, heads: int) -> Order:
    """In each head, adjacent pairs become two halves."""
    return compact(np.arange(count).reshape(heads, -1, 2).swapaxes(1, 2).reshape(-1))


def rotary_kind(order: Order) -> tuple[str, int] | None:
    """The name of the rotary order that this is, if any, and its number of heads."""
    if isinstance(order, range) or len(order) % 2:
        return None
    relative = order - order[0]
    half = int(np.argmax(relative == 1))
    for name, make, size in (("rotary", rotary, 2 * int(relative[1])), ("unrotary", unrotary, 2 * half)):
        if size >= 4 and len(order) % size == 0:
            heads = len(order) // size
            if np.array_equal(relative, as_array(make(len(order), heads))):
                return name, heads
    return None


def grouped(counts: list[int], groups: int, first: int = 0) -> list[Order]:
    """Where the lines of several tensors go if each is cut into `groups` blocks, and they take turns."""
    period, places = sum(counts) // groups, []
    for count in counts:
        places.append(compact((first + period * np.arange(groups)[:, None] + np.arange(count // groups)).reshape(-1)))
        first += count // groups
    return places


def loops(order: Order) -> Loops | None:
    """The loops that count through an order from its first number, or None if it has no such pattern."""
    if isinstance(order, range):
        return [(len(order), 1)]
    found: Loops = []
    while len(order) > 1:
        steps = np.diff(order)
        run = int(np.argmax(np.append(steps != steps[0], True))) + 1
        for count in reversed(divisors(math.gcd(run, len(order)))[1:]):
            if (np.diff(order.reshape(-1, count)) == steps[0]).all():
                break
        else:
            return None
        found.insert(0, (count, int(steps[0])))
        order = order[::count]
    return found


def runs(order: Order) -> list[range]:
    """The order as stretches that rise by one."""
    if isinstance(order, range):
        return [order]
    ends = [*(np.flatnonzero(np.diff(order) != 1) + 1).tolist(), len(order)]
    return [range(int(order[start]), int(order[end - 1]) + 1) for start, end in zip([0, *ends], ends, strict=False)]


def spell(order: Order, count: int) -> str:
    """The notation of an order of lines in a tensor that has `count` of them."""
    if isinstance(order, range):
        return f"{order.start}:{order.stop}"
    if len(order) == count and order[0] == 0 and (kind := rotary_kind(order)):
        return f"{kind[0]}({kind[1]})"
    if nest := loops(order):
        return " ".join([str(order[0]), *(f"{times}x{step}" for times, step in nest)])
    return ", ".join(str(run.start) if len(run) == 1 else f"{run.start}:{run.stop}" for run in runs(order))


def parse(text: str, count: int, number: Callable[[str], int], most: int) -> Order:
    """The reverse of `spell`, for at most `most` lines. `number` gives a pattern's argument. Raises ValueError."""
    if named := _NAMED.fullmatch(text):
        heads = number(named[2])
        if heads < 1 or count % (2 * heads):
            raise ValueError(f"{count} lines do not make {heads} heads of pairs")
        return (rotary if named[1] == "rotary" else unrotary)(count, heads)
    return _parse_literal(text, most)


def arguments(text: str) -> list[str]:
    """The numbers or names that an order's pattern takes. Raises ValueError if the text is no order."""
    if named := _NAMED.fullmatch(text):
        return [named[2]]
    _terms(text, MOST_LINES)
    return []


@functools.lru_cache(64)
def _parse_literal(text: str, most: int) -> Order:
    terms = _terms(text, most)
    if len(terms) == 1 and [step for _, step in terms[0][1]] == [1]:
        return range(terms[0][0], terms[0][0] + terms[0][1][0][0])
    return compact(np.concatenate([_counted(first, nest) for first, nest in terms]))


def _terms(text: str, most: int) -> list[tuple[int, Loops]]:
    terms = [_term(term.strip()) for term in text.split(",")]
    if sum(math.prod(times for times, _ in nest) for _, nest in terms) > most:
        raise ValueError(f"the order {text[:40]!r} has more than {most:,} lines")
    return terms


def _term(text: str) -> tuple[int, Loops]:
    first, nest = 0, [(0, 0)]
    if span := _RANGE.fullmatch(text):
        first, nest = int(span[1]), [(int(span[2]) - int(span[1]), 1)]
    elif looped := _LOOPS.fullmatch(text):
        pairs = [loop.split("x") for loop in looped[2].split()]
        first, nest = int(looped[1]), [(int(times), int(step)) for times, step in pairs]
    if any(not 0 < times <= MOST_LINES or abs(step) > MOST_LINES for times, step in nest):
        raise ValueError(f"{text[:40]!r} is no order of lines")
    return first, nest


def _counted(first: int, nest: Loops) -> Array:
    numbers = np.array([first])
    for times, step in nest:
        numbers = (numbers[:, None] + step * np.arange(times)).reshape(-1)
    return numbers
