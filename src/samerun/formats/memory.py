"""A state in memory, described as its torch.save file would be: it is pickled, less the tensors' bytes, and loaded."""

import ctypes
import io
import pickle
import sys
import types
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from samerun.core.dtypes import DTYPES, dtype_named
from samerun.core.errors import SamerunError, UnsupportedError, UsageError
from samerun.core.pieces import extent
from samerun.formats.base import nodes
from samerun.formats.base.blobs import Blob, byteswap, transformed
from samerun.formats.base.files import File
from samerun.formats.base.nodes import Deferred, Global
from samerun.formats.base.numpy_types import typestr_dtype
from samerun.formats.base.part import Part, tensor_shape
from samerun.formats.base.tree import describe_tree
from samerun.formats.jax_trees import from_jax
from samerun.formats.pickles.machine import Machine
from samerun.formats.pytorch.tensors import BUILDERS, storage_in
from samerun.storage import Store
from samerun.storage.listing import changed
from samerun.storage.memory import MemoryStore

LOCATION = "<memory>"


def describe_state(state: Any) -> tuple[Store, Part]:
    store, stream = _LiveStore(), io.BytesIO()
    pickler = _Pickler(stream, store)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "backward hook|TypedStorage is deprecated")
            pickler.dump(state)
    except RecursionError:
        raise UnsupportedError("the state is nested too deeply", file=LOCATION) from None
    except (pickle.PicklingError, AttributeError, RuntimeError, TypeError) as error:
        raise UsageError(f"the state could not be saved either: {error}", file=LOCATION) from error
    file = store.add(stream.getbuffer())
    builders = {
        **BUILDERS,
        f"{__name__}._held": lambda machine, index: pickler.held[index],
        f"{__name__}._replaced": lambda machine, value: value,
    }
    part = Part("memory")
    with file.parsing("the state"):
        describe_tree(part, Machine(file, builders).load(), "")
    return store, part


def _held() -> None:
    """Only its name is used: it marks a node that was made while pickling."""


def _replaced() -> None:
    """Only its name is used: it marks an object that its state dict, or another plain value, stands for."""


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, store: "_LiveStore") -> None:
        super().__init__(stream, protocol=4)
        self.held: list[Any] = []
        self._store = store
        self._torch = sys.modules.get("torch")
        self._jax = sys.modules.get("jax")
        self._storages: dict[int, File] = {}

    def reducer_override(self, value: Any) -> Any:
        if value is _held or value is _replaced:
            return NotImplemented
        node: Any = None
        if isinstance(value, type | types.FunctionType):
            node = _named(value)
        elif type(value) in (np.ndarray, np.memmap):
            node = self._array(value)
        elif self._torch and isinstance(value, self._torch.TypedStorage | self._torch.UntypedStorage):
            node = self._storage(value)
        elif self._jax and (plain := from_jax(self._jax, value)) is not value:
            return _replaced, (plain,)
        elif callable(getattr(type(value), "state_dict", None)):
            return _replaced, (value.state_dict(),)
        if node is None:
            return NotImplemented
        self.held.append(node)
        return _held, (len(self.held) - 1,)

    def _storage(self, storage: Any) -> nodes.Array:
        untyped = getattr(storage, "_untyped_storage", storage)
        dtype = DTYPES["uint8"] if untyped is storage else dtype_named(str(storage.dtype).removeprefix("torch."))
        if untyped._cdata not in self._storages:
            self._storages[untyped._cdata] = self._store.add(untyped)
        file = self._storages[untyped._cdata]
        return storage_in(Blob(file), dtype, file.size // dtype.itemsize, swap=sys.byteorder == "big")

    def _array(self, array: Any) -> nodes.Array | None:
        """None for the kinds that NumPy's own pickle describes."""
        extended = array.dtype.type.__module__.startswith("ml_dtypes")
        if not array.itemsize or not (extended or array.dtype.kind in "biufcSU"):
            return None
        dtype, swap = typestr_dtype(array.dtype.name if extended else array.dtype.str)
        if any(stride < 0 or stride % array.itemsize for stride in array.strides):
            array = array.copy()
        shape, strides = tensor_shape(array.shape), tuple(stride // array.itemsize for stride in array.strides)
        flat = np.lib.stride_tricks.as_strided(array.view(dtype.bits), [extent(shape, strides)], [array.itemsize])
        piece = Blob(self._store.add(flat.view("u1").data)).piece(shape, dtype.itemsize, 0, strides)
        return nodes.Array(dtype, shape, [transformed(piece, byteswap(swap))])


def _named(value: Any) -> Any:
    """Local classes have a usable name too. Two lambdas or closures can share theirs, so they are refused."""
    name = f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, type) or "<" not in name:
        return Global.named(value.__module__ or "", value.__qualname__)

    def refuse(node: Deferred) -> None:
        raise UsageError(f"the state holds the function {name}, which cannot be saved or compared", file=LOCATION)

    return Deferred(refuse, ())


class _LiveStore(Store):
    """Buffers and torch storages, read where they lie."""

    def __init__(self) -> None:
        super().__init__(LOCATION)
        self.single = True
        self.readers = 2
        self._contents: dict[str, Any] = {}
        self._sizes: dict[str, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryStore, (LOCATION, {name: self.read(name) for name in self._sizes})

    def add(self, data: Any) -> File:
        name = str(len(self._contents))
        if not isinstance(data, memoryview) and data.device.type != "cpu":
            _synchronize(data.device)
        self._contents[name] = data
        self._sizes[name] = len(data) if isinstance(data, memoryview) else data.nbytes()
        return File.whole(self, name)

    def files(self) -> Mapping[str, int]:
        return self._sizes

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        self.require(name, offset, len(buffer))
        data = self._contents[name]
        if isinstance(data, memoryview):
            buffer[:] = data[offset : offset + len(buffer)]
        elif data.nbytes() != self._sizes[name]:  # FSDP frees a parameter by resizing its storage.
            raise changed(LOCATION)
        elif buffer and data.device.type == "cpu":
            # Not through .numpy(), after which the storage could never be resized again.
            ctypes.memmove((ctypes.c_char * len(buffer)).from_buffer(buffer), data.data_ptr() + offset, len(buffer))
        elif buffer:
            copy_from_device(data, offset, buffer)


def copy_from_device(storage: Any, offset: int, buffer: memoryview) -> None:
    torch = sys.modules["torch"]
    try:
        source = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, offset, (len(buffer),))
        torch.frombuffer(buffer, dtype=torch.uint8).copy_(source)
    except RuntimeError as error:
        raise SamerunError(f"a tensor on {storage.device} cannot be read: {error}", file=LOCATION) from error


def _synchronize(device: Any) -> None:
    """Reads come from other threads, whose stream does not wait for the caller's."""
    module = getattr(sys.modules["torch"], device.type, None)
    if hasattr(module, "synchronize"):
        module.synchronize(*(() if device.type == "mps" else (device,)))  # type: ignore[union-attr]
