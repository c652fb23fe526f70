"""A coarse picture of where a tensor differs."""

import base64
import struct
import zlib
from collections.abc import Sequence
from itertools import chain

# The colours of a tensor's picture, from the least change to the most.
_RAMP = ((251, 224, 138), (242, 139, 50), (163, 21, 31))


def picture(sizes: Sequence[Sequence[float | None]]) -> tuple[str, float]:
    """A PNG in base64, and the size that its darkest colour stands for. A size is None where it is not finite."""
    largest = max(filter(None, chain.from_iterable(sizes)), default=0)
    pixels = []
    for row in sizes:
        pixels.append([_pixel(size, largest) for size in row])
    return _png(pixels), largest


def _pixel(size: float | None, largest: float) -> bytes:
    """Clear where nothing differs. A change that is not finite gets the darkest colour."""
    if size == 0:
        return bytes(4)
    place = (len(_RAMP) - 1) * (1 if size is None else size / largest)
    below = min(int(place), len(_RAMP) - 2)
    channels = zip(_RAMP[below], _RAMP[below + 1], strict=True)
    colour = [round(low + (high - low) * (place - below)) for low, high in channels]
    return bytes([*colour, 255])


def _png(pixels: list[list[bytes]]) -> str:
    """The RGBA pixels as a PNG, in base64. As SVG, 200 noisy maps would take 20 MB."""
    lines = b"".join(b"\0" + b"".join(row) for row in pixels)
    header = struct.pack(">2I5B", len(pixels[0]), len(pixels), 8, 6, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND"):
        png += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return base64.b64encode(png).decode()
