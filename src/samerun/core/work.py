"""Running bounded units of work, on threads or on any executor."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

Unit = TypeVar("Unit")
Result = TypeVar("Result")

_IN_FLIGHT_ELSEWHERE = 256


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_units(
    function: Callable[[Unit], Result], units: Iterable[Unit], *, threads: int, executor: Executor | None = None
) -> Generator[tuple[Unit, Result], None, None]:
    """Yield each unit with its result, in order, so that sums do not depend on timing. `units` is consumed lazily.

    For an `executor` in other processes, `function` must be at a module's top level, and units and results picklable.
    """
    window = 4 * threads if executor is None else _IN_FLIGHT_ELSEWHERE
    pending: deque[tuple[Unit, Future[Result]]] = deque()
    with ExitStack() as stack:
        pool = executor or stack.enter_context(ThreadPoolExecutor(threads))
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
