"""Long work says how far it is; whoever listens draws it. By default nobody does."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Advance = Callable[[int], None]
Listener = Callable[[str, int], AbstractContextManager[Advance]]


@contextmanager
def _silent(label: str, total: int) -> Iterator[Advance]:
    yield lambda amount: None


listener: ContextVar[Listener] = ContextVar("listener", default=_silent)


def progress(label: str, total: int) -> AbstractContextManager[Advance]:
    """Use as `with progress("hashing", nbytes) as advance`, and call `advance(n)` from the same thread."""
    return listener.get()(label, total)
