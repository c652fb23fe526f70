"""Telling logs and pictures from state, by how they are written and by what they hold. Their names play no part."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable

from samerun.probe.folder import Stamp, Version
from samerun.resume.contents import first_bytes, is_readable
from samerun.saves.families import family
from samerun.traces.reader import Trace

_PICTURES = (b"\x89PNG\r\n", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"%PDF-")


def classify_logs(trace: Trace, versions: Iterable[Version], out: str) -> dict[str, bool]:
    """For each family, True if it is pictures, or was only added to and cannot be read as state."""
    stamps: defaultdict[str, defaultdict[str, list[Stamp]]] = defaultdict(lambda: defaultdict(list))
    for name, stamp in sorted(versions, key=lambda version: (version[1][1], version[1][0])):
        stamps[family(name)][name].append(stamp)
    opened = Counter(write.to or write.file for own in trace.writes for write in own)
    found = {}
    for kind, files in stamps.items():
        newest = os.path.join(out, list(files)[-1])
        is_kept_open = all(opened[name] <= 1 for name in files) and _grow_together(list(files.values()))
        is_added_to = is_kept_open or trace.appended.issuperset(files)
        found[kind] = first_bytes(newest).startswith(_PICTURES) or (is_added_to and not is_readable(newest))
    return found


def _grow_together(files: list[list[Stamp]]) -> bool:
    """Each rank's log grows beside the others. Checkpoints that are seen half written follow one another."""
    last_begun, first_ended = max(own[0][1] for own in files), min(own[-1][1] for own in files)
    return last_begun <= first_ended and all(map(_grows, files))


def _grows(stamps: list[Stamp]) -> bool:
    sizes, _, inodes = zip(*stamps, strict=True)
    mostly_new = len(set(sizes)) > max(len(sizes) / 2, 1)
    return mostly_new and list(sizes) == sorted(sizes) and len(set(inodes)) == 1
