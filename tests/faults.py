"""Failing the Nth I/O call, for every N.

    for report in each_failure(lambda: samerun.verify(path), tmp_path, for_good=True):
        assert report.verdict != "pass"

Only calls on paths below the given folder, or on files opened there, are counted: imports go on working.
"""

import builtins
import contextlib
import errno
import io
import itertools
import os
import threading
from pathlib import Path
from unittest import mock

from samerun.kernels import native

_BY_PATH = ("open", "stat", "scandir", "listdir", "replace", "rename", "unlink", "mkdir")
_BY_DESCRIPTOR = ("fstat", "fsync", "pread", "preadv", "read", "write")
_FILE_METHODS = ("read", "readinto", "readline", "write", "flush")


def raising(code):
    def fault():
        raise OSError(code, os.strerror(code))

    return fault


def interrupt():
    raise KeyboardInterrupt


IO_ERROR, FULL_DISK, NO_PERMISSION = map(raising, (errno.EIO, errno.ENOSPC, errno.EACCES))


class Calls:
    """`names` are the calls so far. `fault()` runs before call number `nth`, from 1; it need not raise."""

    def __init__(self, nth, fault, for_good):
        self.names = []
        self.fired = False
        self._nth, self._fault, self._for_good = nth, fault, for_good
        self._lock = threading.RLock()
        self._faulting = False

    def note(self, name):
        with self._lock:
            if self._faulting:  # the fault's own I/O
                return
            self.names.append(name)
            if len(self.names) == self._nth or (self.fired and self._for_good):
                self.fired = self._faulting = True
                try:
                    self._fault()
                finally:
                    self._faulting = False


class _File:
    def __init__(self, file, calls):
        self._file, self._calls = file, calls

    def __getattr__(self, name):
        if name in _FILE_METHODS:
            self._calls.note(f"file.{name}")
        return getattr(self._file, name)

    def __iter__(self):
        self._calls.note("file.read")
        return iter(self._file)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._file.close()


@contextlib.contextmanager
def failing_io(folder, nth, *, fault=IO_ERROR, for_good=False):
    calls = Calls(nth, fault, for_good)
    watched = {}

    def is_watched(target):
        if isinstance(target, int):
            return watched.get(target, False)
        return Path(os.path.abspath(os.fsdecode(target))).is_relative_to(folder)

    def wrap(name, real):
        def call(target=".", *arguments, **options):
            if ours := is_watched(target):
                calls.note(name)
            result = real(target, *arguments, **options)
            if name == "open":
                watched[result] = ours
            elif name == "io.open":
                watched[result.fileno()] = ours
                return _File(result, calls) if ours else result
            return result

        return call

    with contextlib.ExitStack() as stack:
        for name in (*_BY_PATH, *_BY_DESCRIPTOR):
            stack.enter_context(mock.patch.object(os, name, wrap(name, getattr(os, name))))
        if native:
            stack.enter_context(mock.patch.object(native, "read_ranges", wrap("preadv", native.read_ranges)))
        for module in (builtins, io):
            stack.enter_context(mock.patch.object(module, "open", wrap("io.open", module.open)))
        yield calls


def each_failure(action, folder, *, fault=IO_ERROR, for_good=False, before=None):
    """What `action()` returns with its first call failing, then its second, and so on. Ctrl-C comes as a result."""
    for nth in itertools.count(1):
        if before:
            before()
        with failing_io(folder, nth, fault=fault, for_good=for_good) as calls:
            try:
                result = action()
            except KeyboardInterrupt as error:
                result = error
        if not calls.fired:
            assert nth > 1, f"no I/O below {folder} was seen"
            return
        yield result


def snapshot(folder):
    """Every file's bytes, to show that nothing of the user's was changed."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
