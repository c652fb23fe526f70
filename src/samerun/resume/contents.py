"""Looking inside the files that a job wrote."""

import codecs
import contextlib
import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath

from samerun.core.boxes import Box
from samerun.core.checkpoint import Checkpoint, Tensor, Value
from samerun.core.errors import DamageError, SamerunError
from samerun.core.numbers import numbers
from samerun.core.reader import Reader
from samerun.formats import open_checkpoint
from samerun.runs.inventory import Inventory
from samerun.traces import summaries
from samerun.traces.reader import Trace

_WHOLE_FOLDER = (".metadata", "_METADATA", ".index.json", "manifest.ocdbt")
_OPTIMIZER = re.compile(r"(?<![a-z])(opt|optim|optimizer|momentum|velocity|exp_avg|adam)s?(?![a-z])", re.IGNORECASE)
_LARGEST_MARKER_BYTES = 256
_MOST_LATE_UPDATES = 50


def units(names: Collection[str]) -> list[str]:
    """What to open, in order: a sharded checkpoint as a folder, and anything else file by file."""
    folders = sorted({str(PurePosixPath(name).parent) for name in names if name.endswith(_WHOLE_FOLDER)}, key=len)
    found = (next((top for top in folders if top == "." or name.startswith(f"{top}/")), name) for name in names)
    return list(dict.fromkeys(found))


def is_within(file: str, unit: str) -> bool:
    """True if `unit` is this file, or a folder above it."""
    return unit == "." or f"{file}/".startswith(f"{unit}/")


def open_unit(path: str) -> Checkpoint:
    """A JSON file is no checkpoint by itself, but it may hold a part of the state."""
    if not path.endswith(".json"):
        return open_checkpoint(path)
    try:
        with open(path, "rb") as file:
            state = json.load(file)
    except (ValueError, RecursionError) as error:
        raise DamageError(f"is not JSON: {error}", file=path) from None
    return open_checkpoint(state if isinstance(state, dict) else {"value": state})


def items(checkpoint: Checkpoint) -> list[Tensor | Value]:
    return [*checkpoint.tensors, *checkpoint.values]


def is_readable(path: str) -> bool:
    try:
        open_unit(path)
    except (SamerunError, OSError):
        return False
    return True


def holds_tensors(path: str) -> bool:
    try:
        return bool(open_unit(path).tensors)
    except (SamerunError, OSError):
        return False


def first_bytes(path: str) -> bytes:
    """Empty for anything but a plain file that can be read."""
    if os.path.isfile(path):  # a pipe would block
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(4096)
    return b""


def is_text(path: str) -> bool:
    try:
        return os.path.isfile(path) and "\0" not in codecs.getincrementaldecoder("utf-8")().decode(first_bytes(path))
    except ValueError:
        return False


def may_be_checkpoint(trace: Trace, out: str, name: str, update: int) -> bool:
    """False for text, and for a file that has neither an optimizer's keys nor any weight of that update."""
    path = os.path.join(out, name)
    try:
        found = open_unit(path)
        if not trace.ranks or any(_OPTIMIZER.search(item.key) for item in items(found)):
            return True
        floats = [tensor for tensor in found.tensors if "float" in tensor.dtype.name and tensor.nbytes]
        if not found.tensors or any(tensor.dtype.itemsize < 4 for tensor in floats):  # rounded ones would not match
            return not name.endswith(".json")
        known = _first_elements(trace, update)
        for tensor in floats:
            corner = Reader(found.source).read(tensor.window(Box((0,) * len(tensor.grid), (1,) * len(tensor.grid))))
            if numbers(tensor.dtype, corner).astype("f4").item() in known:
                return True
    except (SamerunError, OSError):
        return not is_text(path)
    return False


def _first_elements(trace: Trace, update: int) -> set[float]:
    """Of each weight, at this update and those just before. Zero and one turn up by chance."""
    found = set()
    for updates in trace.ranks.values():
        for recent in updates[max(update - _MOST_LATE_UPDATES, 0) : update + 1]:
            found |= {summaries.parse(summary).samples[0] for summary in (recent.weights | recent.after).values()}
    return found - {0, 1}


def inventory(out: str, sizes: Mapping[str, int]) -> Inventory:
    """Of one save's files. It must be taken before the restart, which may overwrite them."""
    found = Inventory(complete=bool(sizes))
    for name in units(sizes):
        try:
            found.add(open_unit(os.path.join(out, name)))
        except (SamerunError, OSError):
            found.complete &= name in sizes and sizes[name] <= _LARGEST_MARKER_BYTES
    return found
