"""Cutting a process's writes into saves, where no optimizer step lies between them."""

import os

from samerun.resume.contents import is_text, is_within
from samerun.resume.saves import CheckpointFiles
from samerun.saves.families import counters, family
from samerun.saves.names import is_temporary
from samerun.traces.reader import Trace
from samerun.traces.records import Write

_LOOK_AHEAD = 1000


def final_name(writes: list[Write], place: int) -> str:
    """What the file of this write is called once it, or its folder, has been renamed."""
    name = writes[place].file or ""
    for write in writes[place : place + _LOOK_AHEAD]:
        if write.op == "rename" and write.file and write.to and is_within(name, write.file):
            return write.to + name[len(write.file) :]
    return name


def final_names(writes: list[Write]) -> list[str]:
    """For each write the file that it makes, or "": a removal makes none, nor does a rename of what was seen made."""
    names: list[str] = []
    made: set[str] = set()
    for place, write in enumerate(writes):
        name = ""
        if write.op == "write" and write.file:
            # A temporary file is often created first, and then opened.
            if not (place and writes[place - 1] == write and is_temporary(write.file)):
                name = final_name(writes, place)
            made.add(write.file)
        elif write.op == "rename" and not any(f"{other}/".startswith(f"{write.file}/") for other in made):
            name = write.to or ""
        names.append(name)
    return names


def saves_in_background(trace: Trace, layout: CheckpointFiles, out: str) -> bool:
    """True if anything but a training loop's own thread writes a checkpoint. Loggers write text from theirs."""
    for own in trace.writes:
        names = [final_name(own, at) for at, write in enumerate(own) if write.background and write.op != "remove"]
        for name in dict.fromkeys(names):
            if layout.is_main(name) or (not layout.is_log(name) and not is_text(os.path.join(out, name))):
                return True
    return False


def main_writes(writes: list[Write], layout: CheckpointFiles) -> int:
    return sum(layout.is_main(name) for name in final_names(writes))


def save_starts(writes: list[Write], layout: CheckpointFiles) -> list[int]:
    """The index of each save's first write: that of the first file which is written as often as the main one."""
    names = [name if name and layout.admits(name) else "" for name in final_names(writes)]
    kinds = _without_counters(names)
    mains = [kind for name, kind in zip(names, kinds, strict=True) if layout.is_main(name)]
    if not mains:
        return []
    first = next(kind for kind in kinds if kind and kinds.count(kind) == mains.count(mains[0]))
    return [index for index, kind in enumerate(kinds) if kind == first]


def _without_counters(names: list[str]) -> list[str]:
    """Mask the numbers that only grow, as a step does. A shard's number comes round again, and stays."""
    numbers = list(map(counters, names))
    rows: dict[str, list[list[int]]] = {}
    for name, row in zip(names, numbers, strict=True):
        rows.setdefault(family(name), []).append(row)
    returning = {
        kind: [place for place, column in enumerate(zip(*own, strict=False)) if list(column) != sorted(column)]
        for kind, own in rows.items()
    }
    return [
        name and f"{family(name)} {[row[place] for place in returning[family(name)]]}"
        for name, row in zip(names, numbers, strict=True)
    ]
