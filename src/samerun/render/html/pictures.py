"""A coarse picture of where a tensor differs."""

import base64
import struct
import zlib
from collections.abc import Sequence

# The colours of a tensor's picture, from the least change to the most.
_RAMP = ((251, 224, 138), (242, 139, 50), (163, 21, 31))


def picture(sizes: Sequence[Sequence[float | None]]) -> tuple[str, float]:
    """A PNG in base64, and the size that its darkest colour stands for. A size is None where it is not finite."""
    largest = max((size or 0 for row in sizes for size in row), default=0)
    return _png([[_pixel(size, largest) for size in row] for row in sizes]), largest


def _pixel(size: float | None, largest: float) -> bytes:
    """Clear where nothing differs. A change that is not finite gets the darkest colour."""
    if size == 0:
        return bytes(4)
    place = (len(_RAMP) - 1) * (1 if size is None else size / largest)
    below = min(int(place), len(_RAMP) - 2)
    channels = zip(_RAMP[below], _RAMP[below + 1], strict=True)
    return bytes([*(round(low + (high - low) * (place - below)) for low, high in channels), 255])


def _png(pixels: list[list[bytes]]) -> str:
    """In base64. As SVG, 200 noisy maps would take 20 MB."""
    lines = b"".join(b"\0" + b"".join(row) for row in pixels)
    header = struct.pack(">2I5B", len(pixels[0]), len(pixels), 8, 6, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(framed)).decode()
