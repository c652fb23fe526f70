"""Running bounded units of work, on threads or on any executor."""

import functools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import TypeVar

Part = TypeVar("Part")
Unit = TypeVar("Unit")
Result = TypeVar("Result")

_IN_FLIGHT_ELSEWHERE = 256
_LARGEST_BATCH = 16


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def bounded(parts: Iterable[tuple[int, Part]], limit: int) -> Iterator[list[Part]]:
    """Consecutive parts, given with their sizes, in units of at most `limit`. A larger part is a unit of its own."""
    unit: list[Part] = []
    total = 0
    for size, part in parts:
        if unit and total + size > limit:
            yield unit
            unit, total = [], 0
        unit.append(part)
        total += size
    if unit:
        yield unit


def run_units(
    function: Callable[[Unit], Result], units: Iterable[Unit], *, threads: int, executor: Executor | None = None
) -> Generator[tuple[Unit, Result], None, None]:
    """Yield each unit with its result, in order, so that sums do not depend on timing. `units` is consumed lazily.

    For an `executor` in other processes, `function` must be at a module's top level, and units and results picklable.
    """
    if executor is None:
        with ThreadPoolExecutor(threads) as pool:
            yield from _in_order(pool, function, units, 4 * threads)
        return
    batches = _in_order(executor, functools.partial(_each, function), _batches(units), _IN_FLIGHT_ELSEWHERE)
    with closing(batches):
        for batch, results in batches:
            yield from zip(batch, results, strict=True)


def _in_order(
    pool: Executor, function: Callable[[Unit], Result], units: Iterable[Unit], window: int
) -> Generator[tuple[Unit, Result], None, None]:
    pending: deque[tuple[Unit, Future[Result]]] = deque()
    try:
        for unit in units:
            pending.append((unit, pool.submit(function, unit)))
            if len(pending) >= window:
                yield pending[0][0], pending.popleft()[1].result()
        while pending:
            yield pending[0][0], pending.popleft()[1].result()
    finally:
        for _, future in pending:
            future.cancel()


def _batches(units: Iterable[Unit]) -> Iterator[list[Unit]]:
    """The units in batches, since a scheduler starts few tasks a second. The first are small, to spread little work."""
    rest = iter(units)
    for count, first in enumerate(rest):
        yield [first, *islice(rest, min(count // 32, _LARGEST_BATCH - 1))]


def _each(function: Callable[[Unit], Result], batch: list[Unit]) -> list[Result]:
    return [function(unit) for unit in batch]
