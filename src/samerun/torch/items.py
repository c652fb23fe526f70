"""One item of a .distcp file, in memory: checking its CRCs, and viewing its tensor."""

import io
import sys
from typing import Any

import torch
from zlib_ng import zlib_ng

from samerun.formats.base.files import File
from samerun.formats.base.zips import MAGIC, Zip, crc_mismatch, is_ended
from samerun.storage.memory import MemoryStore
from samerun.torch.opening import Stream

_WORTH_A_VIEW_BYTES = 256 << 10


def is_zip(item: memoryview) -> bool:
    """Whether either end says so. A planner may save plain values in a form of its own."""
    return item[:4] == MAGIC or is_ended(item)


def check_crcs(item: memoryview) -> bool:
    """Raises DamageError. False if the writer stored no CRCs."""
    zip = _zip(item)
    for name, entry in zip.entries.items() if zip.has_crcs else ():
        data = zip.blob(name).file
        if zlib_ng.crc32(item[data.offset : data.offset + data.size]) != entry.crc:
            raise crc_mismatch(name, data)
    return zip.has_crcs


def tensor_in(item: memoryview) -> Any:
    """What `torch.load` gives. A large plain tensor shares the item's memory: the copy saved pays for the check."""
    if len(item) < _WORTH_A_VIEW_BYTES or item[:4] != MAGIC:
        return torch.load(io.BytesIO(item), map_location="cpu", weights_only=True)
    zip = _zip(item)
    entries = {name.partition("/")[2]: name for name in zip.entries}
    pickle = zip.read(entries["data.pkl"])
    native = "byteorder" in entries and zip.read(entries["byteorder"]) == sys.byteorder.encode()
    # Sparse, quantized and subclassed tensors name other builders.
    if native and pickle.startswith(b"\x80\x02ctorch._utils\n_rebuild_tensor_v") and "data/1" not in entries:
        like = torch.load(io.BufferedReader(Stream(zip.file.store)), map_location="meta", weights_only=True)
        data = zip.blob(entries["data/0"])
        if data.wrapping is None and data.file.size and not (like.is_conj() or like.is_neg()):
            storage = torch.frombuffer(item[data.file.offset :][: data.file.size], dtype=like.dtype)
            return storage.as_strided(like.shape, like.stride(), like.storage_offset())
    return torch.load(io.BufferedReader(Stream(zip.file.store)), map_location="cpu", weights_only=True)


def _zip(item: memoryview) -> Zip:
    return Zip(File.whole(MemoryStore("the item", {"": item}), ""))
