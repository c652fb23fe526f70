"""Writing our own files so that a crash leaves the old one or the new."""

import contextlib
import os

from samerun.core.errors import SamerunError

TEMPORARY_SUFFIX = ".samerun-tmp"


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    path = os.fspath(path)
    folder, name = os.path.split(os.path.abspath(path))
    temporary = os.path.join(folder, f".{name[:100]}.{os.urandom(4).hex()}{TEMPORARY_SUFFIX}")
    try:
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise SamerunError(f"cannot be written: {error.strerror or error}", file=path) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
    # Some network file systems cannot sync a folder; the file itself is whole either way.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
