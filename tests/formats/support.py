"""What the format tests and the fuzzer share."""

import contextlib
import hashlib
import itertools
import json
import re
import shutil
from pathlib import Path

import pytest

from samerun import SamerunError, open_checkpoint
from samerun.core.reader import Reader
from samerun.formats.guards import check_guard
from samerun.formats.quantized import decode
from samerun.storage.memory import MemoryStore
from tests.support import CORPUS, ROOT

DATA = ROOT / "tests" / "data" / "checkpoints"
TRUTHS = {
    path.name.removesuffix(".truth.json"): path
    for folder in (CORPUS / "checkpoints", DATA)
    for path in sorted(folder.glob("*.truth.json"))
}
"""Our own copies, and the rest of the corpus where it is present."""


def truth_of(case):
    return json.loads(TRUTHS[case].read_text())


def path_of(case):
    return TRUTHS[case].parent / truth_of(case)["path"]


def copy_of(path, folder):
    """A writable copy under the same name."""
    path = path if isinstance(path, Path) else path_of(path)
    target = folder / path.name
    if path.is_file():
        return shutil.copyfile(path, target)
    for name, data in contents_of(path).items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(data)
    return target


def contents_of(path):
    if path.is_file():
        return {path.name: path.read_bytes()}
    return {str(file.relative_to(path)): file.read_bytes() for file in sorted(path.rglob("*")) if file.is_file()}


def store_of(path, contents):
    store = MemoryStore(path.name, contents)
    store.single = path.is_file()
    return store


def raw(checkpoint, tensor):
    return Reader(checkpoint.source).read(tensor.window()).tobytes()


def tensors_of(checkpoint):
    checkpoint = open_checkpoint(checkpoint)
    return [
        (tensor.path, tensor.dtype.name, tensor.shape, hashlib.sha256(raw(checkpoint, tensor)).hexdigest())
        for tensor in checkpoint.tensors
    ]


def values_of(checkpoint):
    return {value.key: value.value for value in open_checkpoint(checkpoint).values}


def description(checkpoint):
    """Everything that a diff could tell apart."""
    checkpoint = open_checkpoint(checkpoint)
    values = [(value.path, type(value.value).__name__, repr(value.value)) for value in checkpoint.values]
    return sorted(map(repr, [*tensors_of(checkpoint), *values]))


def faults_of(path):
    """What opening shows to be wrong, raised or listed."""
    try:
        return open_checkpoint(path).flaws
    except SamerunError as error:
        return [error]


def only_fault(path, kind, words):
    [fault] = faults_of(path)
    assert (getattr(fault, "kind", fault.cause), words in str(fault)) == (kind, True), fault
    return fault


def refusal(checkpoint, words):
    with pytest.raises(SamerunError, match=words) as caught:
        description(checkpoint)
    assert "\n" not in str(caught.value)
    return caught.value


def exercise(store, changed):
    """Use a checkpoint with one changed file as the checks do. Only our own errors may come of that."""
    try:
        checkpoint = open_checkpoint(store)
    except SamerunError as error:
        assert error.file
        return
    repr([(value.key, value.value) for value in checkpoint.values])
    for tensor in checkpoint.tensors:
        for piece in tensor.pieces:
            axes = zip(piece.start, piece.shape, tensor.grid, strict=True)
            assert all(0 <= at <= at + size <= whole for at, size, whole in axes), tensor.key
    tensors = [tensor for tensor in checkpoint.tensors if any(piece.file == changed for piece in tensor.pieces)]
    for guard in checkpoint.guards:
        with contextlib.suppress(SamerunError):
            assert guard.file != changed or check_guard(store, guard)
    for tensor in tensors or checkpoint.tensors:
        with contextlib.suppress(SamerunError):
            for slab in itertools.islice(tensor.window().slabs(max(1, (1 << 18) // tensor.dtype.itemsize)), 1):
                Reader(store).read(slab)
    decoded = decode(checkpoint)
    weights = [tensor for tensor in decoded.checkpoint.tensors if tensor.key in decoded.weights]
    for tensor in [*weights, *(weight.allowed for weight in decoded.weights.values())]:
        with contextlib.suppress(SamerunError):
            for slab in itertools.islice(tensor.window().slabs(1 << 16), 1):
                Reader(store).read(slab)


def without_crcs(data):
    """Zips as `set_crc32_options(False)` writes them, so that damage gets past the CRC to the parsers behind it."""
    return re.sub(rb"(?s)(PK\x01\x02.{12}).{4}", lambda match: match[1] + bytes(4), data)
