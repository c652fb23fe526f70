"""Telling the user's code from libraries, Python and the probe."""

import functools
import os
import sys
from collections.abc import Iterator
from types import FrameType

_PROBE = os.path.dirname(__file__) + os.sep
_NOT_USERS = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen")


@functools.cache
def is_users(file: str) -> bool:
    return not (file.startswith(_NOT_USERS) or "site-packages" in file or "dist-packages" in file)


def stack() -> Iterator[FrameType]:
    """From the innermost frame outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def place(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def direct_site() -> str | None:
    """The line of the user's code that called us, with nothing but `random`, `secrets` or NumPy in between."""
    for frame in stack():
        file = frame.f_code.co_filename
        if is_users(file):
            return place(frame)
        if not file.startswith(_PROBE) and not file.endswith(("/random.py", "/secrets.py")) and "/numpy/" not in file:
            break
    return None


def user_site() -> str | None:
    """The innermost line of the user's code that is running, unless that only imports a library."""
    for frame in stack():
        if is_users(frame.f_code.co_filename):
            return place(frame)
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            break
    return None
