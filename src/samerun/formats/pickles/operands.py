"""What a pickle's steps carry, made safe to use."""

from typing import Any

from samerun.formats.base.files import File
from samerun.formats.base.nodes import Global, Object, Spelled


def safe_key(key: Any) -> Any:
    """The key, or a stand-in where hashing it could overflow the C stack, take for ever or collide by design."""
    if type(key) is int:
        return key if -(1 << 64) <= key <= 1 << 64 else Spelled(key)
    if type(key) is tuple:
        inside = list(key[:65])
        for item in inside:
            inside += item[:65] if type(item) is tuple else ()
            if len(inside) > 64 or (type(item) is int and abs(item) > 1 << 64):
                return Object(Global("builtins.tuple"), key, called=True)
    return key


def sized_value(data: bytes, kind: str) -> Any:
    if kind == "text":
        return data.decode("utf-8", "surrogatepass")
    if kind == "int":
        number = int.from_bytes(data, "little", signed=True)
        return number if len(data) < 256 else Spelled(hex(number))  # Python refuses to print a very long integer.
    # Python 2's strings hold both names and binary data.
    return data.decode() if kind == "either" and data.isascii() else data


def read_lines(file: File, offset: int, near: bytes, count: int) -> tuple[list[bytes], int]:
    """The next lines, and how many bytes they take."""
    left = file.size - offset
    data = near[:left]
    while len(lines := data.split(b"\n", count)) <= count:
        if len(data) >= left:
            raise file.cut_short(file.size + 1)
        data = file.read(offset, min(8 * len(data) + 8, left))
    return lines[:count], len(data) - len(lines[count])
