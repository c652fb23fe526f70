"""DCP items of one size differ only in their entries' bytes and CRCs. Parsing each costs ten times its check."""

import itertools
import struct
from typing import NamedTuple

from zlib_ng import zlib_ng

from samerun.formats.base.zips import Zip

_MOST_FRAMES = 1024
_MOST_ENTRIES = 16


class _Frame(NamedTuple):
    """All that `Zip` reads of a zip, but for the CRCs."""

    fixed: struct.Struct
    values: tuple[bytes, ...]
    crcs: struct.Struct
    entries: list[slice]


_frames: dict[int, _Frame] = {}


def is_sound(data: bytes) -> bool:
    """True if this zip has the frame of one that was sound, and its CRCs match. False says nothing: parse it."""
    frame = _frames.get(len(data))
    if frame is None or frame.fixed.unpack_from(data) != frame.values:
        return False
    return frame.crcs.unpack_from(data) == tuple([zlib_ng.crc32(data[entry]) for entry in frame.entries])


def learn(sound: Zip) -> None:
    """Remember the frame of a small zip that has CRCs and no damage."""
    if len(sound.entries) > _MOST_ENTRIES or any(entry.method for entry in sound.entries.values()):
        return
    headers, directory, crcs, entries = [], [], [], []
    position = sound.directory
    for entry in sound.entries.values():
        start = sound.blob(entry.name).file.offset - sound.file.offset
        crc = sound.directory + entry.crc_position
        headers.append((entry.header, start))
        entries.append(slice(start, start + entry.stored))
        directory.append((position, crc))
        position = crc + 4
        crcs.append((crc, position))
    spans = [*sorted(headers), *directory, (position, sound.file.size)]
    if any(end > start for (_, end), (start, _) in itertools.pairwise(spans)):
        return
    if len(_frames) >= _MOST_FRAMES:
        _frames.clear()
    fixed = _picking(spans, "{}s")
    _frames[sound.file.size] = _Frame(fixed, fixed.unpack_from(sound.file.read()), _picking(crcs, "I"), entries)


def _picking(spans: list[tuple[int, int]], code: str) -> struct.Struct:
    steps = itertools.pairwise([(0, 0), *spans])
    return struct.Struct("<" + "".join(f"{start - at}x{code.format(end - start)}" for (_, at), (start, end) in steps))
