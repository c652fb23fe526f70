"""Reading many headers without waiting for remote storage once for each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from typing import TypeVar

from samerun.core.source import Range
from samerun.core.work import run_units
from samerun.formats.base.files import File
from samerun.storage import is_url

Name = TypeVar("Name")
Result = TypeVar("Result")

_HEAD_BYTES = 32 << 10
_TAIL_BYTES = 8 << 10
_BATCH = 256
REMOTE_THREADS = 32


def preloaded(files: Sequence[File], ranges_of: Callable[[File], Iterable[Range]]) -> Iterator[File]:
    """The same files, all of one store, with these ranges fetched side by side, a batch of files at a time."""
    for first in range(0, len(files), _BATCH):
        batch = files[first : first + _BATCH]
        store = batch[0].store.preload(chain.from_iterable(map(ranges_of, batch)))
        yield from (file._replace(store=store) for file in batch)


def with_heads(files: dict[Name, File]) -> Iterator[tuple[Name, File]]:
    """Each name and file, with its first and last bytes preloaded."""
    return zip(files, preloaded(list(files.values()), _ends), strict=True)


def side_by_side(files: dict[Name, File], read: Callable[[File, Name], Result]) -> Iterator[tuple[Name, File, Result]]:
    """What `read` makes of each file, in order. At a URL it runs on threads: a zip takes several round trips."""
    if len(files) < 2 or not is_url(next(iter(files.values())).store.location):
        yield from ((name, file, read(file, name)) for name, file in with_heads(files))
        return
    with closing(run_units(lambda unit: read(unit[1], unit[0]), with_heads(files), threads=REMOTE_THREADS)) as results:
        yield from ((name, file, result) for (name, file), result in results)


def _ends(file: File) -> Iterator[Range]:
    yield Range(file.name, file.offset, min(file.size, _HEAD_BYTES))
    if file.size > _HEAD_BYTES and not file.name.endswith(".safetensors"):  # A zip's directory is at its end.
        yield Range(file.name, file.offset + file.size - _TAIL_BYTES, _TAIL_BYTES)
