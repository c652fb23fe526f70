"""Where work units run: here, on the caller's executor, or on a dask cluster."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import Any

from samerun.core.errors import SamerunError, UsageError, missing_extra

WORKERLESS_SECONDS = 120.0
"""How long a cluster may have no worker, at the start or after losing them all, before we give up."""
_POLL_SECONDS = 1.0
_ANSWER_SECONDS = 10.0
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
        self._pending: set[Future[Any]] = set()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        # dask searches arguments for its own tasks and rebuilds their tuples. It leaves a function alone.
        future: Future[Any] = self._executor.submit(functools.partial(fn, *args, **kwargs))
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def give_up(self) -> None:
        """Wake whoever waits for a result. dask never settles one that it was fetching when the scheduler died."""
        for future in self._pending.copy():
            with suppress(InvalidStateError):
                future.set_exception(CancelledError())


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
    units, finished, deserted = _Units(client), threading.Event(), threading.Event()
    threading.Thread(target=_watch, args=(client, units, finished, deserted), daemon=True).start()
    try:
        yield units
    except distributed.KilledWorker:
        raise SamerunError("one piece of work killed every worker that took it", file=address) from None
    except Exception as error:
        if deserted.is_set():
            raise SamerunError(f"the cluster had no worker for {WORKERLESS_SECONDS:g} s", file=address) from None
        if isinstance(error, CancelledError) or client.status != "running":
            raise SamerunError("the connection to the scheduler was lost", file=address) from None
        # dask raises a plain RuntimeError for a task that the scheduler cannot unpickle.
        if isinstance(error, ImportError) or "deserializ" in str(error):
            raise SamerunError(f"the cluster cannot load our work: {error}", file=address, fix=_SAME_SETUP) from None
        raise
    finally:
        finished.set()
        with suppress(OSError):  # a lost scheduler cannot be told
            client.close(timeout=_ANSWER_SECONDS)


def _watch(client: Any, units: _Units, finished: threading.Event, deserted: threading.Event) -> None:
    """End the work if the scheduler is lost or has no worker for too long. dask would wait for ever."""
    last_seen, said = time.monotonic(), False
    while not finished.wait(_POLL_SECONDS):
        workers = _workers(client)
        if workers:
            last_seen, said = time.monotonic(), False
        elif client.status != "running":
            units.give_up()
        elif time.monotonic() - last_seen > WORKERLESS_SECONDS:
            if workers == 0:
                deserted.set()
            units.give_up()
        elif workers == 0 and not said:
            logging.getLogger("samerun").info("Waiting for a dask worker...")
            said = True


def _workers(client: Any) -> int | None:
    """How many workers the scheduler has, or None if it does not answer."""
    try:
        return len(client.nthreads(callback_timeout=_ANSWER_SECONDS))
    except Exception:
        return None
