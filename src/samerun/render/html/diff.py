"""Which tensors differ, and where in them."""

import base64
import math
import struct
import zlib
from bisect import bisect_right
from typing import Any

from samerun.render.html import layers
from samerun.render.html.charts import finite

_MOST_ROWS = 3000
_DISTANCES = (1e-6, 1e-4, 1e-2, 0.5)
_INKS = ("same", "heat0", "heat1", "heat2", "heat3", "heat4", "odd")
_ODD = len(_INKS) - 1
_RED = bytes([235, 60, 60])
_FAINTEST = 130  # of 255: one wrong element in a cell of a million must still show


def view(report: dict[str, Any]) -> dict[str, Any]:
    tensors = sorted(report.get("tensors", ()), key=_distance, reverse=True)
    levels = dict.fromkeys(report.get("equal", ()), 0)
    notes = dict.fromkeys(levels, "equal")
    for finding in report["findings"]:
        if finding["cause"] in ("only_a", "only_b", "unreadable"):
            levels.update(dict.fromkeys(finding["keys"], _ODD))
            notes.update(dict.fromkeys(finding["keys"], finding["cause"]))
    for tensor in tensors:
        levels[tensor["key"]] = _level(tensor)
        notes[tensor["key"]] = f"{tensor['cause']}: {tensor['explanation']}"
    grids, hidden = layers.grids(levels)
    maps = [_map(tensor) for tensor in tensors if "map" in tensor]
    return {
        "grids": grids,
        "hidden_grids": hidden,
        "longest_name": max((len(name) for grid in grids for name in grid.rows), default=0),
        "inks": _INKS,
        "notes": notes,
        "rows": tensors[:_MOST_ROWS],
        "anchors": {tensor["key"]: f"tensor-{i}" for i, tensor in enumerate(tensors[:_MOST_ROWS])},
        # A tensor that differs all over has nothing to show, so the others come first.
        "maps": sorted(maps, key=lambda drawn: drawn["all_over"]),
    }


def _level(tensor: dict[str, Any]) -> int:
    if tensor["cause"] in ("shape", "dtype", "nonfinite"):
        return _ODD
    return 1 + bisect_right(_DISTANCES, _distance(tensor))


def _distance(tensor: dict[str, Any]) -> float:
    distance = finite(tensor["rel_l2"])
    return math.inf if distance is None else distance


def _map(tensor: dict[str, Any]) -> dict[str, Any]:
    counts, row_step, column_step = (tensor["map"][field] for field in ("counts", "row_step", "column_step"))
    rows = tensor["shape"][0] if len(tensor["shape"]) > 1 else 1
    columns = tensor["elements"] // rows
    shares = [
        [
            count / (min(row_step, rows - y * row_step) * min(column_step, columns - x * column_step))
            for x, count in enumerate(row)
        ]
        for y, row in enumerate(counts)
    ]
    return {"tensor": tensor, "rows": rows, "columns": columns, "png": _png(shares), "all_over": all(map(all, counts))}


def _png(shares: list[list[float]]) -> str:
    """Red, more opaque where more differs. As SVG, 200 noisy maps would take 20 MB."""
    opacities = [[share and round(_FAINTEST + (255 - _FAINTEST) * min(share, 1)) for share in row] for row in shares]
    pixels = b"".join(b"\0" + b"".join(_RED + bytes([int(opacity)]) for opacity in row) for row in opacities)
    header = struct.pack(">2I5B", len(shares[0]), len(shares), 8, 6, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(pixels), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(framed)).decode()
