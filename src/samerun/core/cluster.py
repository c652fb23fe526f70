"""Where work units run: here, on the caller's executor, or on a dask cluster."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import contextmanager, suppress
from typing import Any

from samerun.core.errors import SamerunError, UsageError, missing_extra

WORKERLESS_SECONDS = 120.0
"""How long a cluster may have no worker, at the start or after losing them all, before we give up."""
_POLL_SECONDS = 1.0
_SAME_SETUP = "Start the scheduler and the workers from an environment with this version of samerun."


@contextmanager
def executor_for(dask: str | None, executor: Executor | None) -> Iterator[Executor | None]:
    """The executor for `run_units`, or None for this machine's threads. The caller's own is left running."""
    if dask is not None and executor is not None:
        raise UsageError("give either dask or executor, not both")
    try:
        if dask is None:
            yield executor
        else:
            with _cluster(dask) as cluster:
                yield cluster
    except BrokenExecutor as error:
        raise SamerunError(f"the executor broke down: {error}") from None


class _Units(Executor):
    def __init__(self, client: Any) -> None:
        self._executor = client.get_executor(pure=False)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        # dask searches arguments for its own tasks and rebuilds their tuples. It leaves a function alone.
        future: Future[Any] = self._executor.submit(functools.partial(fn, *args, **kwargs))
        return future


@contextmanager
def _cluster(address: str) -> Iterator[Executor]:
    try:
        import distributed
    except ImportError:
        raise missing_extra("dask", "--dask") from None
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        fix = "Give the address that `dask scheduler` printed, such as tcp://node1:8786."
        raise SamerunError(f"no dask scheduler answers: {error}", file=address, fix=fix) from None
    finished, deserted = threading.Event(), threading.Event()
    threading.Thread(target=_watch, args=(client, finished, deserted), daemon=True).start()
    try:
        yield _Units(client)
    except distributed.KilledWorker:
        raise SamerunError("one piece of work killed every worker that took it", file=address) from None
    except Exception as error:
        if deserted.is_set():
            raise SamerunError(f"the cluster had no worker for {WORKERLESS_SECONDS:g} s", file=address) from None
        if isinstance(error, CancelledError) or client.status != "running":
            raise SamerunError("the connection to the scheduler was lost", file=address) from None
        if isinstance(error, ImportError) or "deserializ" in str(error):
            raise SamerunError(f"the cluster cannot load our work: {error}", file=address, fix=_SAME_SETUP) from None
        raise
    finally:
        finished.set()
        client.close()


def _watch(client: Any, finished: threading.Event, deserted: threading.Event) -> None:
    """dask would wait for a worker for ever. Closing the client cancels the work."""
    last_seen, said = time.monotonic(), False
    while not finished.wait(_POLL_SECONDS):
        with suppress(Exception):  # a lost scheduler cancels the work by itself
            if client.nthreads():
                last_seen, said = time.monotonic(), False
            elif time.monotonic() - last_seen > WORKERLESS_SECONDS:
                deserted.set()
                client.close()
                return
            elif not said:
                logging.getLogger("samerun").info("Waiting for a dask worker...")
                said = True
