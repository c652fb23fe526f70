"""Noticing a process or a descriptor that a test leaves behind."""

import contextlib
import gc
import os
import time

import psutil
import pytest

# A daemon is nobody's child, but inherits this.
os.environ["SAMERUN_TESTS_PID"] = _OWNER = str(os.getpid())


def _processes():
    found = set(psutil.Process().children(recursive=True))
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("SAMERUN_TESTS_PID") == _OWNER:
                found.add(process)
    return found


@contextlib.contextmanager
def nothing_left(patience=60):
    """A process that was killed may take a while to go."""
    processes, descriptors = _processes(), psutil.Process().num_fds()
    yield
    deadline = time.monotonic() + patience
    while len(now := _processes()) > len(processes):
        assert time.monotonic() < deadline, f"processes were left: {now - processes}"
        time.sleep(0.1)
    if psutil.Process().num_fds() > descriptors:
        gc.collect()  # a caught exception holds its frames' files
    assert psutil.Process().num_fds() <= descriptors, "descriptors were left"


@pytest.fixture(autouse=True)
def no_leaks():
    with nothing_left():
        yield
