"""Stopping this process at an exact place, so that a kill does not depend on timing."""

import faulthandler
import os
import resource
import signal
import sys
import threading
import time
from typing import NoReturn

from .journal import world_size
from .plan import PARKED, SIGNALLED

_PATIENCE_SECONDS = 5
# A thread whose innermost frame is in one of these waits for work.
_IDLE = ("threading.py", "queue.py", "queues.py", "selectors.py", "connection.py", "socket.py", "thread.py", "pool.py")


def park(folder: str, *, saving: bool = False) -> NoReturn:
    """Tell the launcher that this process waits to be killed. With `saving`, other threads finish their work first."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    calm = 0
    while saving and calm < 3 and time.monotonic() < deadline:
        time.sleep(0.02)
        calm = 0 if _others_busy() else calm + 1
    _leave_marker(folder, PARKED)
    while True:
        time.sleep(3600)


def park_at_size(folder: str, size: int) -> None:
    """Park in the first write that takes a file past `size` bytes, whoever makes it."""
    import ctypes

    # The kernel cuts the write at the limit, and signals. faulthandler fills the marker, then calls a handler that
    # never returns, so the writer cannot see the error and clean up, which a killed process could not do either.
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGXFSZ, libc.pause)
    marker = os.open(os.path.join(folder, f"{PARKED}{os.getpid()}"), os.O_WRONLY | os.O_CREAT, 0o666)
    faulthandler.register(signal.SIGXFSZ, marker, all_threads=False, chain=True)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def terminate(folder: str) -> None:
    _leave_marker(folder, SIGNALLED)
    signal.raise_signal(signal.SIGTERM)


def _leave_marker(folder: str, kind: str) -> None:
    with open(os.path.join(folder, f"{kind}{os.getpid()}"), "wb") as marker:
        marker.write(str(world_size()).encode())


def _others_busy() -> bool:
    frames = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    return any(os.path.basename(frame.f_code.co_filename) not in _IDLE for frame in frames)
