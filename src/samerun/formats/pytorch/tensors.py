"""What PyTorch's rebuild functions would make, as descriptions."""

from collections.abc import Callable
from typing import Any

from samerun.core.checkpoint import Tensor
from samerun.core.dtypes import DTYPES, DType, dtype_named
from samerun.core.errors import UnsupportedError
from samerun.formats.base import limits, nodes
from samerun.formats.base.blobs import Blob, byteswap, transformed
from samerun.formats.base.nodes import Global, Lazy, Object, Spelled, attributes_of, resolved
from samerun.formats.base.part import natural_number, shape_of, tensor_shape, text_of
from samerun.formats.pickles import numpy, python
from samerun.formats.pickles.machine import Machine, make_shape

_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
    "QUInt4x2": "quint4x2",
    "QUInt2x4": "quint2x4",
}
_PACKED = {"quint4x2": 2, "quint2x4": 4}
_PLAIN_CLASSES = (Global("torch.Tensor"), Global("torch.nn.parameter.Parameter"))


class Storage(nodes.Array):
    """Saved on its own, a storage is a tensor of one dimension."""

    blob: Blob | None = None
    swap: bool = False


def storage_dtype(cls: Any) -> DType:
    name = cls.name.rpartition(".")[2].removesuffix("Storage").removeprefix("_")
    if name not in _STORAGE_DTYPES:
        raise UnsupportedError(f"unknown kind of storage {cls.name}")
    return DTYPES[_STORAGE_DTYPES[name]]


def storage_in(blob: Blob, dtype: DType, count: int, *, swap: bool = False) -> Storage:
    piece = transformed(blob.piece((natural_number(count),), dtype.itemsize), byteswap(swap))
    return Storage(dtype, (count,), [piece], None, blob, swap)


def read_small(machine: Machine, array: nodes.Array) -> Any:
    """The numbers of a tensor that describes another: scales, or sizes."""
    from samerun.core.numbers import numbers
    from samerun.core.reader import Reader

    tensor = Tensor((), array.dtype, array.shape, array.pieces)
    machine.spend(30 + tensor.nbytes // 64)
    if tensor.nbytes > limits.HEADER_BYTES:
        raise UnsupportedError("a tensor's scales are past the limit of 100 MB")
    return numbers(array.dtype, Reader(machine.file.store).read(tensor.window()))


def _view(storage: Storage, offset: Any, shape: Any, strides: Any, dtype: DType, flags: Any = None) -> nodes.Array:
    shape, strides = tensor_shape(shape), shape_of(strides)
    if len(shape) != len(strides) or storage.blob is None:
        raise ValueError("a tensor's strides do not fit its shape")
    if flags and not {"conj", "neg"}.issuperset(flags):
        unknown = set(flags) - {"conj", "neg"}
        raise UnsupportedError(f"a tensor has the unknown flag {min(unknown)}")
    piece = storage.blob.piece(shape, dtype.itemsize, natural_number(offset) * dtype.itemsize, strides)
    if storage.swap or flags:
        # PyTorch treats a flag that is present as set, whatever its value.
        piece = transformed(piece, byteswap(storage.swap) + tuple(sorted(flags or ())))
    return nodes.Array(dtype, shape, [piece])


def _tensor_v2(machine: Machine, storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> nodes.Array:
    machine.spend(6)
    return _view(storage, offset, shape, strides, storage.dtype, *rest[2:])


def _tensor_v3(machine: Machine, storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> nodes.Array:
    machine.spend(6)
    return _view(storage, offset, shape, strides, dtype_named(rest[2].name.removeprefix("torch.")), *rest[3:])


def _quantized(machine: Machine, storage: Any, offset: Any, shape: Any, strides: Any, how: Any, *rest: Any) -> Any:
    scheme, *parameters = how
    listed = [
        Spelled(read_small(machine, value).tolist()) if type(value) is nodes.Array else value for value in parameters
    ]
    attributes = {"qscheme": scheme} | dict(zip(("scale", "zero_point", "axis"), listed, strict=False))
    if storage.dtype.name in _PACKED:  # Several elements share a byte, and the strides count elements.
        return nodes.Array(
            storage.dtype, storage.shape, storage.pieces, attributes | {"view": (offset, shape, strides)}
        )
    array = _view(storage, offset, shape, strides, storage.dtype)
    array.attributes = attributes
    return array


def _with_attributes(machine: Machine, tensor: Any, attributes: dict[Any, Any]) -> Any:
    machine.spend(len(attributes))
    if not attributes:
        return tensor
    if type(tensor) is nodes.Array:
        return nodes.Array(tensor.dtype, tensor.shape, tensor.pieces, (tensor.attributes or {}) | attributes)
    return Object(tensor.cls, tensor.args, state=attributes_of(tensor.state) | attributes)


def _subclass(machine: Machine, function: Any, cls: Any, args: Any, state: Any) -> Any:
    tensor, attributes = machine.call(function, args), attributes_of(state)
    if type(cls) is Global and cls.name.endswith(".DTensor") and attributes.keys() >= {"_local_tensor", "_spec"}:
        return _dtensor(cls, args[2], attributes)
    if type(tensor) is nodes.Array and cls not in _PLAIN_CLASSES:
        attributes = {"__class__": cls} | attributes
    return _with_attributes(machine, tensor, attributes)


def _dtensor(cls: Global, shape: Any, attributes: dict[Any, Any]) -> Any:
    """One rank's view. It is the tensor itself only when the rank holds all of it."""
    local, placements = attributes["_local_tensor"], attributes_of(attributes["_spec"].state)["placements"]
    partial = any("Partial" in placement.name for placement in placements)
    if type(local) is nodes.Array and local.shape == shape and not partial:
        return local
    return Object(cls, state={"_local_tensor": local, "shape": shape, "placements": placements})


def _wrapper(machine: Machine, cls: Any, dtype: Any, shape: Any, *rest: Any) -> Object:
    return Object(cls, state={"dtype": dtype, "shape": shape})


def _sparse(machine: Machine, layout: Any, data: Any) -> Any:
    from samerun.formats.pytorch.sparse import sparse_array

    machine.spend(10)
    return sparse_array(layout.name, data)


def _from_bytes(machine: Machine, data: Any) -> Any:
    """Under plain `pickle.dump`, each storage is a legacy torch.save file of its own."""
    from samerun.formats.pytorch.legacy import load

    machine.spend(100)
    if type(data) is Lazy and data.blob.wrapping is None:
        return load(data.blob.file, nested=True)
    outer = data.blob if type(data) is Lazy else Blob.holding(data, machine.file)
    inner = load(outer.open(), nested=True)
    return storage_in(outer._replace(skip=inner.blob.file.offset), inner.dtype, inner.shape[0], swap=inner.swap)


def _unwrapped(machine: Machine, tensor: Any, *rest: Any) -> Any:
    return resolved(tensor)


BUILDERS: dict[str, Callable[..., Any]] = {
    **python.BUILDERS,
    **numpy.BUILDERS,
    "torch.Size": make_shape,
    "torch.torch_version.TorchVersion": lambda machine, version: version,
    "torch.serialization._get_layout": lambda machine, name: Global(text_of(name)[:100]),
    "torch.storage._load_from_bytes": _from_bytes,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_sparse_csr_tensor": _sparse,
    "torch._utils._rebuild_wrapper_subclass": _wrapper,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _unwrapped,
    "torch._utils._rebuild_device_tensor_from_numpy": _unwrapped,
    "torch._utils._rebuild_xla_tensor": _unwrapped,
    "torch._utils._rebuild_parameter": _unwrapped,
    "torch._utils._rebuild_parameter_with_state": lambda machine, tensor, grad, hooks, state: _with_attributes(
        machine, tensor, attributes_of(state)
    ),
}
