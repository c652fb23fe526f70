"""Element types, by PyTorch's names."""

from typing import Literal, NamedTuple

from samerun.core.errors import UnsupportedError


class DType(NamedTuple):
    """An item is `itemsize` little-endian bytes. It holds `block` elements, which is 1 except in GGUF's block types."""

    name: str
    itemsize: int
    kind: Literal["float", "complex", "int", "opaque"]
    numpy: str
    """The NumPy type that holds an item: its own where NumPy has one, else just its bits."""
    block: int = 1

    @property
    def bits(self) -> str:
        """A NumPy type under which equal means bit for bit."""
        return f"u{self.itemsize}" if self.itemsize in (1, 2, 4, 8) else f"V{self.itemsize}"


def opaque(name: str, itemsize: int, block: int = 1) -> DType:
    """A type whose items are only ever compared as bytes."""
    return DType(name, itemsize, "opaque", f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}", block)


# Exponent bits, mantissa bits and bias.
FLOAT8 = {
    "float8_e4m3fn": (4, 3, 7),
    "float8_e4m3fnuz": (4, 3, 8),
    "float8_e5m2": (5, 2, 15),
    "float8_e5m2fnuz": (5, 2, 16),
    "float8_e8m0fnu": (8, 0, 127),
}
_MANTISSA_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}
_MANTISSA_BITS |= {name: mantissa_bits for name, (_, mantissa_bits, _) in FLOAT8.items()}
_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}

DTYPES = {
    dtype.name: dtype
    for dtype in [
        *(DType(f"float{8 * size}", size, "float", f"f{size}") for size in (2, 4, 8)),
        *(DType(f"int{8 * size}", size, "int", f"i{size}") for size in (1, 2, 4, 8)),
        *(DType(f"uint{8 * size}", size, "int", f"u{size}") for size in (1, 2, 4, 8)),
        *(DType(name, 1, "float", "u1") for name in FLOAT8),
        DType("bfloat16", 2, "float", "u2"),
        DType("bool", 1, "int", "?"),
        DType("complex32", 4, "complex", "u4"),
        DType("complex64", 8, "complex", "c8"),
        DType("complex128", 16, "complex", "c16"),
        DType("qint8", 1, "int", "i1"),
        DType("quint8", 1, "int", "u1"),
        DType("qint32", 4, "int", "i4"),
        *(opaque(name, 1) for name in ("float4_e2m1fn_x2", "quint4x2", "quint2x4", "bits8", "bits1x8", "bits2x4")),
        opaque("bits4x2", 1),
        opaque("bits16", 2),
    ]
}


def dtype_named(name: str) -> DType:
    if name not in DTYPES:
        raise UnsupportedError(f"unknown dtype {name}")
    return DTYPES[name]


def real_part(dtype: DType) -> DType:
    return DTYPES[_COMPLEX_PARTS[dtype.name]] if dtype.kind == "complex" else dtype


def epsilon(dtype: DType) -> float:
    """The gap between 1 and the next number of a float or complex type."""
    return 2.0 ** -_MANTISSA_BITS[real_part(dtype).name]
