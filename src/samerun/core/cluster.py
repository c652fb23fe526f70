"""Where work units run: here, on the caller's executor, or on a dask cluster."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from samerun.core.errors import SamerunError, UsageError, missing_extra


@contextmanager
def executor_for(dask: str | None, executor: Executor | None) -> Iterator[Executor | None]:
    """The executor for `run_units`, or None for this machine's threads. The caller's own is left running."""
    if dask is None:
        yield executor
        return
    if executor is not None:
        raise UsageError("give either dask or executor, not both")
    try:
        from distributed import Client
    except ImportError:
        raise missing_extra("dask", "--dask") from None
    try:
        client = Client(dask, set_as_default=False)
    except OSError as error:
        raise SamerunError(f"no dask scheduler answers: {error}", file=dask) from None
    with client:
        yield client.get_executor(pure=False)
