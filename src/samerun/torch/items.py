"""One item of a .distcp file, in memory: checking its CRCs, and viewing its tensor."""

import contextlib
import functools
import io
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from zlib_ng import zlib_ng

from samerun.formats.base.files import File
from samerun.formats.base.zips import MAGIC, Zip, crc_mismatch, is_ended
from samerun.storage.memory import MemoryStore


class Item:
    def __init__(self, data: memoryview) -> None:
        self.data = data

    def is_zip(self) -> bool:
        """True if it begins or ends as a zip file does. A planner may save plain values in a form of its own."""
        return self.data[:4] == MAGIC or is_ended(self.data)

    def check_crcs(self) -> bool:
        """Raise DamageError if a CRC is wrong. Returns False if the writer stored none."""
        if not self._zip.has_crcs:
            return False
        for name, entry in self._zip.entries.items():
            stored = self._zip.blob(name).file
            if zlib_ng.crc32(self.data[stored.offset : stored.offset + stored.size]) != entry.crc:
                raise crc_mismatch(name, stored)
        return True

    def tensor(self) -> Any:
        """What `torch.load` gives. A plain tensor is only a view of the item: the time saved pays for the check."""
        with contextlib.suppress(_NotPlainError):
            if self.data[:4] == MAGIC and self._entry("byteorder") == sys.byteorder.encode():
                return _PlainUnpickler(self._entry).load()
        return torch.load(io.BytesIO(self.data), map_location="cpu", weights_only=True)

    @functools.cached_property
    def _zip(self) -> Zip:
        return Zip(File.whole(MemoryStore("the item", {"": self.data}), ""))

    def _entry(self, name: str) -> memoryview:
        name = next(iter(self._zip.entries), "").partition("/")[0] + "/" + name
        blob = self._zip.blob(name) if name in self._zip.entries else None
        if blob is None or blob.wrapping or not blob.file.size:
            raise _NotPlainError
        return self.data[blob.file.offset : blob.file.offset + blob.file.size]


class _NotPlainError(Exception):
    """The item holds a sparse, quantized, subclassed, conjugated or empty tensor, say."""


class _PlainUnpickler(pickle.Unpickler):
    """Knows only the names in a plain tensor's pickle. `weights_only` is written in Python, and is most of a load."""

    def __init__(self, entry: Callable[[str], memoryview]) -> None:
        super().__init__(io.BytesIO(entry("data.pkl")))
        self._entry = entry

    def find_class(self, module: str, name: str) -> Any:
        found = _plain_names().get(f"{module}.{name}")
        if found is None:
            raise _NotPlainError
        return found

    def persistent_load(self, identifier: Any) -> torch.Tensor:
        _, dtype, key, _, _ = identifier
        return torch.frombuffer(self._entry(f"data/{key}"), dtype=dtype)


@functools.cache
def _plain_names() -> dict[str, Any]:
    """The names that a plain tensor's pickle may use, and what each gives. A storage class gives its dtype."""
    storages = torch.storage._storage_type_to_dtype_map()
    return {
        **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
        **{f"torch.{name}": dtype for name, dtype in storages.items() if not name.startswith("Q")},
        "torch.storage.UntypedStorage": torch.uint8,
        "collections.OrderedDict": OrderedDict,
        "torch._utils._rebuild_tensor_v2": _view,
        "torch._utils._rebuild_tensor_v3": _view,
    }


def _view(storage: torch.Tensor, offset: int, shape: Any, strides: Any, _grad: bool, _hooks: Any, *more: Any) -> Any:
    """`more` is the dtype if the storage has none, and then any flags, such as that for a conjugate."""
    if not all(isinstance(each, torch.dtype) for each in more):
        raise _NotPlainError
    return (storage.view(*more) if more else storage).as_strided(shape, strides, offset)
