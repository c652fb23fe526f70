"""A progress bar on standard error, for work that turns out to be long."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from samerun.core.progress import Advance

_PATIENCE_SECONDS = 1.0


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Advance]:
    started = time.monotonic()
    done = 0
    draw: Advance | None = None

    def advance(amount: int) -> None:
        nonlocal done, draw
        done += amount
        if draw is None and time.monotonic() - started > _PATIENCE_SECONDS:
            draw = stack.enter_context(_bar(label, total))
        if draw is not None:
            draw(done)

    with ExitStack() as stack:
        yield advance


@contextmanager
def _bar(label: str, total: int) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done)
