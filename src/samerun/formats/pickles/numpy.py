"""NumPy's arrays and scalars, which lie inside the pickle."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from samerun.core.boxes import c_strides
from samerun.core.dtypes import DType
from samerun.core.errors import UnsupportedError
from samerun.core.lazy_numpy import np
from samerun.core.numbers import numbers
from samerun.formats.base.blobs import Blob, byteswap, transformed
from samerun.formats.base.nodes import Deferred, Global, Lazy, Object, Spelled, resolved
from samerun.formats.base.numpy_types import dense_array, named_dtype, typestr_dtype
from samerun.formats.base.part import tensor_shape
from samerun.formats.pickles.machine import Machine

_RECONSTRUCT = Global("numpy._core.multiarray._reconstruct")


def scalar_value(dtype: DType, data: bytes) -> Any:
    """One little-endian item as a Python number."""
    if dtype.kind == "opaque":
        return Spelled(f"{dtype.name}({data!r})")
    value = numbers(dtype, np.frombuffer(data, dtype.bits)).item()
    if isinstance(value, complex):
        return Object(Global("builtins.complex"), (value.real, value.imag), called=True)
    return bool(value) if dtype.name == "bool" else value


def _dtype(node: Any) -> tuple[DType, bool] | None:
    """None for records, dates and arrays of objects, which are then described as any other object is."""
    if type(node) is not Object or node.name != "numpy.dtype":
        raise TypeError("an array has no dtype")
    code, order = node.args[0], node.state[1]
    try:
        if type(code) is Global:
            return named_dtype(code.name.rpartition(".")[2]), order == ">"
        return None if code[0] in "OVMm" else typestr_dtype(order + code)
    except UnsupportedError:
        return None


def _array(machine: Machine, shape: Any, dtype: tuple[DType, bool], fortran: bool, data: Any) -> Any:
    machine.spend(6)
    if type(data) is str:
        data = data.encode("ascii")  # From Python 2.
    if type(data) not in (Lazy, bytes):
        raise TypeError("an array has no bytes")
    blob = data.blob if type(data) is Lazy else Blob.holding(data, machine.file)
    shape = tensor_shape(shape)
    if blob.size not in (None, math.prod(shape) * dtype[0].itemsize):
        raise ValueError("an array's size disagrees with its shape")
    return dense_array(blob, dtype[0], shape, fortran=fortran, swap=dtype[1])


def _finish(machine: Machine, node: Deferred) -> Any:
    plain = node.args[:1] == (Global("numpy.ndarray"),) and type(node.state) is tuple and len(node.state) == 5
    # An array of objects, as from `numpy.save(file, a_dict)`.
    if plain and node.state[2].args[0] in ("O4", "O8") and len(node.state[1]) < 2:
        return node.state[4] if node.state[1] else resolved(node.state[4][0])
    dtype = _dtype(node.state[2]) if plain else None
    if dtype is None:
        return Object(_RECONSTRUCT, node.args[:1], state=node.state)
    _, shape, _, fortran, data = node.state
    return _array(machine, shape, dtype, bool(fortran), data)


def _from_buffer(machine: Machine, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    known = _dtype(dtype)
    if known is None:
        return Object(_RECONSTRUCT, (Global("numpy.ndarray"),), state=(1, shape, dtype, order == "F", data))
    array = _array(machine, shape, known, order == "F", data)
    if axes is None:
        return array
    # NumPy 2.3 and later keep a transposed array's bytes in their order, with the axes to put it back.
    if sorted(axes) != list(range(len(array.shape))):
        raise ValueError("an array's axes are not a permutation")
    blob = data.blob if type(data) is Lazy else Blob.holding(data, machine.file)
    strides = tuple(c_strides(array.shape)[axis] for axis in axes)
    array.shape = tuple(array.shape[axis] for axis in axes)
    array.pieces = [transformed(blob.piece(array.shape, known[0].itemsize, 0, strides), byteswap(known[1]))]
    return array


def _scalar(machine: Machine, dtype: Any, data: Any) -> Any:
    known = _dtype(dtype)
    if known is None or known[1] or type(data) is not bytes:
        return Object(Global("numpy._core.multiarray.scalar"), (dtype, data), called=True)
    if known[0].name.startswith("U"):
        return data.decode("utf-32-le", "surrogatepass")
    return scalar_value(known[0], data)


def _jax_array(machine: Machine, function: Any, args: Any, state: Any, *rest: Any) -> Any:
    array = machine.call(function, args)
    array.state = state
    return resolved(array)


BUILDERS: dict[str, Callable[..., Any]] = {
    _RECONSTRUCT.name: lambda machine, *args: Deferred(partial(_finish, machine), args),
    "numpy._core.numeric._frombuffer": _from_buffer,
    "numpy._core.multiarray.scalar": _scalar,
    "jax._src.array._reconstruct_array": _jax_array,
}
