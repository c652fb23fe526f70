"""HDF5. h5py says where each dataset's bytes lie, and they are then read like any other piece."""

import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from typing import Any

from samerun.core.errors import missing_extra
from samerun.formats.base import limits
from samerun.formats.base.files import File
from samerun.formats.base.nodes import Spelled
from samerun.formats.base.part import Part
from samerun.formats.base.tree import describe_tree
from samerun.formats.hdf5.datasets import array_of

_LISTER = os.path.join(os.path.dirname(__file__), "lister.py")
# libhdf5 would otherwise load any filter that the file names from the user's plugin folder.
_LISTER_ENVIRONMENT = {"HDF5_PLUGIN_PRELOAD": "::", "OPENBLAS_NUM_THREADS": "1"}
# For each version of the superblock: where it gives the width of an address, and where its addresses start.
_SUPERBLOCKS = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}


def describe(file: File) -> Part:
    if find_spec("h5py") is None:
        error = missing_extra("hdf5", "Reading an HDF5 file")
        raise file.foreign(error.reason, error.fix)
    part = Part("hdf5")
    with file.parsing("the HDF5 file"):
        end = _recorded_end(file)
        if end > file.size:
            raise file.cut_short(end)
        if end < file.size:
            reason = f"the save did not finish: {file.size - end:,} bytes follow the end that its header records"
            raise file.damaged(reason, end, file.size - end, kind="incomplete")
        for kind, path, *facts in _listing(file):
            _add(part, file, kind, tuple(path), facts)
    return part


def _recorded_end(file: File) -> int:
    width_at, addresses_at = _SUPERBLOCKS[file.read(8, 1)[0]]
    width = file.read(width_at, 1)[0]
    return int.from_bytes(file.read(addresses_at + 2 * width, width), "little")


def _add(part: Part, file: File, kind: str, path: tuple[str, ...], facts: list[Any]) -> None:
    if kind == "link":
        describe_tree(part, Spelled(facts[0]), file.name, path)
        return
    attributes, *contents = facts
    if kind == "value":
        describe_tree(part, contents[0], file.name, path)
    elif kind == "tensor":
        typestr, shape, storage = contents
        # HDF5 has no bfloat16, so Keras stores opaque items and names their type.
        if typestr == "|V2" and attributes.get("dtype") == "bfloat16":
            typestr = attributes.pop("dtype")
        describe_tree(part, array_of(file, typestr, shape, storage), file.name, path)
    elif path[-1:] == ("vars",):
        attributes.pop("name", None)  # Keras notes a layer's name, such as dense_17, and loads by position.
    for name, value in attributes.items():
        describe_tree(part, value, file.name, (*path, name))


def _listing(file: File) -> list[list[Any]]:
    """The lister's records of groups, tensors, values and links."""
    command = [sys.executable, "-P", _LISTER, str(file.size)]
    environment = os.environ | _LISTER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment) as lister:
        try:
            records = _converse(lister, file)
        except BaseException:
            lister.kill()
            raise
    if lister.returncode == -signal.SIGXCPU:
        raise file.unsupported("listing it is past the limit of 8 s; it may be damaged")
    if lister.returncode < 0:
        raise file.unsupported(f"h5py died of {signal.Signals(-lister.returncode).name} on it; it may be damaged")
    if lister.returncode or not records:
        raise file.unsupported("h5py could not be started", fix="Try: python -c 'import h5py'")
    outcome, *reason = records.pop()
    if outcome == "unsupported":
        raise file.unsupported(reason[0])
    if outcome == "damaged":
        raise ValueError(reason[0])
    return records


def _converse(lister: "subprocess.Popen[bytes]", file: File) -> list[list[Any]]:
    assert lister.stdin and lister.stdout
    records = []
    room = 2 * limits.HEADER_BYTES
    while (line := lister.stdout.readline(room)).endswith(b"\n"):
        record = json.loads(line)
        if record[0] == "read":
            lister.stdin.write(file.read(record[1], record[2]))
            lister.stdin.flush()
        else:
            records.append(record)
            room -= len(line)
    if len(line) == room:
        raise file.unsupported("its attributes and small datasets are past the limit of 200 MB")
    return records
