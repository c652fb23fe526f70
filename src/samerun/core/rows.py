"""The items of several tensors side by side in memory, as the kernels take them."""

from collections.abc import Iterable

import msgspec

from samerun.core.dtypes import DType
from samerun.core.lazy_numpy import np
from samerun.core.numbers import Array


class Rows(msgspec.Struct, frozen=True, gc=False):
    """A matrix of raw items in C order. It is never empty."""

    data: memoryview
    """A flat view of bytes."""
    dtype: DType
    row_bytes: int

    @classmethod
    def of(cls, dtype: DType, items: Array, count: int = 1) -> "Rows":
        """The items of a C-order array of any shape, in `count` rows."""
        return cls(items.reshape(-1).view("u1").data, dtype, items.nbytes // count)

    @property
    def count(self) -> int:
        return len(self.data) // self.row_bytes

    @property
    def columns(self) -> int:
        return self.row_bytes // self.dtype.itemsize

    def row(self, index: int) -> memoryview:
        size = self.row_bytes
        return self.data[index * size : (index + 1) * size]

    def item(self, row: int, column: int) -> bytes:
        size = self.dtype.itemsize
        start = row * self.row_bytes + column * size
        return self.data[start : start + size].tobytes()

    def select(self, indices: Iterable[int]) -> "Rows":
        """A copy of these rows."""
        return Rows(memoryview(b"".join(map(self.row, indices))), self.dtype, self.row_bytes)

    def array(self) -> Array:
        """The same memory as a matrix of `dtype.bits`."""
        return np.frombuffer(self.data, self.dtype.bits).reshape(self.count, -1)
