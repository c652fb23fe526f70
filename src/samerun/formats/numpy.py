"""NumPy's .npy and .npz."""

import ast
import math
import threading
import warnings
from typing import Any

from samerun.core.dtypes import DType, opaque
from samerun.formats.base.blobs import Blob
from samerun.formats.base.fetching import preloaded
from samerun.formats.base.files import File
from samerun.formats.base.numpy_types import dense_array, typestr_dtype
from samerun.formats.base.part import Part, tensor_shape
from samerun.formats.base.tree import describe_tree
from samerun.formats.base.zips import Zip
from samerun.storage.codecs import expand
from samerun.storage.expanded import Held

_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 64 << 10
_MOST_ARRAYS = 100_000
# Threads that overlap in `catch_warnings` would leave every warning of the process switched off.
_ONE_AT_A_TIME = threading.Lock()


def describe(file: File) -> Part:
    """Calling `save` again on an open file adds an array; then they are numbered."""
    part, start = Part("npy"), 0
    arrays: list[Any] = []
    while start < file.size:
        rest = file.slice(start, file.size - start)
        if arrays and not rest.head().startswith(_MAGIC):
            part.flaws.append(rest.damaged(f"{rest.size:,} bytes follow the last array", 0, rest.size))
            break
        if len(arrays) >= _MOST_ARRAYS:
            raise file.unsupported(f"an .npy file is past the limit of {_MOST_ARRAYS:,} arrays")
        array, length = _array(Blob(rest), rest, rest.size)
        arrays.append(array)
        start += length
    describe_tree(part, arrays if len(arrays) > 1 else arrays[0], file.name)
    return part


def describe_npz(archive: Zip) -> Part:
    part = Part("npz")
    part.guards += archive.guards()
    blobs = [archive.blob(name) for name in archive.entries]
    files = preloaded([blob.file for blob in blobs], lambda file: [file.slice(0, min(file.size, 4 << 10)).span])
    for entry, blob, file in zip(archive.entries.values(), blobs, files, strict=True):
        with part.surviving(), file.parsing(f"the entry {entry.name}"):
            _add_entry(part, Blob(file, blob.wrapping), entry.size, entry.name.removesuffix(".npy"))
    return part


def _add_entry(part: Part, blob: Blob, size: int, key: str) -> None:
    head = _expanded_head(blob) if blob.wrapping else blob.file
    if blob.wrapping and _header(head)[1] is None:  # A pickle follows, so all of it is needed.
        inner, whole = Part("", spent=part.spent), blob.open()
        describe_tree(inner, _array(Blob(whole), whole, size)[0], "", (key,))
        part.spent = inner.spent
        part.include(inner.wrapped_in(blob))
    else:
        describe_tree(part, _array(blob, head, size)[0], blob.file.name, (key,))


def _expanded_head(blob: Blob) -> File:
    assert blob.wrapping
    data = b""
    for chunk in expand(blob.file.store, blob.file.span, blob.wrapping.codec, step=4 << 10):
        data += chunk
        if len(data) >= 12 and len(data) >= min(12 + _header_length(data)[1], _LONGEST_HEADER):
            break
    return File.whole(Held(blob.file.store, blob.file.span, data), "")


def _array(blob: Blob, head: File, size: int) -> tuple[Any, int]:
    """The array that a blob of `size` bytes starts with, and how many of them it takes."""
    header, dtype, start = _header(head)
    if dtype is None:
        from samerun.formats.pickles.machine import Machine
        from samerun.formats.pytorch.tensors import BUILDERS

        machine = Machine(head, BUILDERS, end=start)
        return machine.load(), machine.end
    shape = tensor_shape(header["shape"])
    end = start + math.prod(shape) * dtype[0].itemsize
    if end > size:
        raise head.damaged("an array is shorter than its header says") if blob.wrapping else head.cut_short(end)
    return dense_array(blob, dtype[0], shape, offset=start, fortran=bool(header["fortran_order"]), swap=dtype[1]), end


def _header_length(head: bytes) -> tuple[int, int]:
    start = 10 if head[6] == 1 else 12
    return start, int.from_bytes(head[8:start], "little")


def _header(file: File) -> tuple[dict[str, Any], tuple[DType, bool] | None, int]:
    """The header, its dtype (None for Python objects), and where the data starts."""
    lead = file.read(0, 12)
    start, length = _header_length(lead)
    if not lead.startswith(_MAGIC) or lead[6] not in (1, 2, 3):
        raise file.damaged("it does not start as an .npy file does", 0, 8)
    if length > _LONGEST_HEADER:
        raise file.unsupported("an .npy header is past the limit of 64 KiB")
    text = file.read(start, length).decode("utf-8" if lead[6] == 3 else "latin1")
    try:
        with _ONE_AT_A_TIME, warnings.catch_warnings(action="ignore"):  # A damaged header can hold a bad escape.
            header = ast.literal_eval(text)
    except (SyntaxError, MemoryError):
        raise file.damaged("the .npy header is not a Python literal", start, length) from None
    return header, _dtype(header["descr"]), start + length


def _dtype(descr: Any) -> tuple[DType, bool] | None:
    if isinstance(descr, str):
        return None if descr.lstrip("<>|=").startswith("O") else typestr_dtype(descr)
    from numpy.lib.format import descr_to_dtype

    record = descr_to_dtype(descr)
    if not record.itemsize:
        raise ValueError("its records are empty")
    return None if record.hasobject else (opaque(repr(descr), record.itemsize), False)
