"""Many tensors, many pieces and many bytes: time and memory from a tenth of each size to the whole.

`python -m benchmarks.scale tensors` (or `pieces`, or `bytes`) runs one part.
"""

import io
import json
import math
import os
import pickle
import resource
import sys
from pathlib import Path

import numpy as np

from benchmarks.common import SAMERUN, Cost, heading, measure, row, scratch

OPEN_FILES = 256


def write_safetensors(path, shapes, data=None):
    """Without `data`, the file is a hole: zeros that take no room on disk."""
    header, end = {}, 0
    for key, shape in shapes.items():
        header[key] = {"dtype": "F32", "shape": shape, "data_offsets": [end, end := end + 4 * math.prod(shape)]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + (b"" if data is None else data.tobytes()))
        file.truncate(8 + len(text) + end)
    return path


def write_dcp(folder, ranks, keys):
    """What `ranks` ranks write when each holds one row of each tensor: torch's own records, with no process group."""
    import torch
    from torch.distributed.checkpoint import metadata as md
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    folder.mkdir()
    offsets, one_row = [torch.Size([rank, 0]) for rank in range(ranks)], torch.Size([1, 16])
    places = {}
    for rank in range(ranks):
        torch.save(torch.full(one_row, float(rank)), piece := io.BytesIO())
        name, length = f"__{rank}_0.distcp", piece.tell()
        (folder / name).write_bytes(piece.getvalue() * len(keys))
        for i, key in enumerate(keys):
            places[md.MetadataIndex(key, offsets[rank], rank)] = _StorageInfo(name, i * length, length)
    tensors = {
        key: md.TensorStorageMetadata(
            md.TensorProperties(torch.float32),
            torch.Size([ranks, 16]),
            [md.ChunkStorageMetadata(torch.Size([rank, 0]), torch.Size([1, 16])) for rank in range(ranks)],
        )
        for key in keys
    }
    (folder / ".metadata").write_bytes(pickle.dumps(md.Metadata(tensors, storage_data=places)))
    return folder


def tensors(folder, count):
    shapes = {f"layers.{i // 1000}.experts.{i % 1000}.weight": [8, 8] for i in range(count)}
    data = np.random.default_rng(0).standard_normal(64 * count, "f4")
    a, b = (write_safetensors(folder / f"{name}.safetensors", shapes, data) for name in "ab")
    c = write_safetensors(folder / "c.safetensors", shapes, data + np.roll(data, 1) / 100)
    for path in (a, b, c):
        os.utime(path, (0, 0))  # or `seal` waits to see whether it is still being written
    return {
        "show": (0, "show", a),
        "diff, equal": (0, "diff", a, b),
        "diff, every tensor differs": (1, "diff", a, c),
        "seal": (0, "seal", "--force", a),
        "verify": (0, "verify", a),
    }


def pieces(folder, ranks):
    keys = [f"layers.{i}.weight" for i in range(1000)]
    sharded = write_dcp(folder / "sharded", ranks, keys)
    rows = np.tile(np.arange(ranks, dtype="f4").repeat(16), len(keys))
    whole = write_safetensors(folder / "whole.safetensors", {key: [ranks, 16] for key in keys}, rows)
    return {"diff against one file": (0, "diff", sharded, whole)}


def large(folder, gigabytes):
    shapes = {f"layers.{i}.weight": [5000, 10_000] for i in range(5 * gigabytes)}
    a, b = (write_safetensors(folder / f"{name}.safetensors", shapes) for name in "ab")
    with open(b, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(0.3).tobytes())
    return {"diff, the last element differs": (1, "diff", a, b)}


PARTS = {
    "tensors": ("100,000 tensors", tensors, 10_000, 100_000),
    "pieces": ("DCP, 1,024 files, 1,024,000 pieces", pieces, 102, 1024),
    "bytes": ("20 GB a side, in sparse files", large, 2, 20),
}


def costs(write, tenth, whole):
    """The tenth runs before and after the whole, and its mean is taken: a machine's speed drifts over minutes."""
    with scratch() as first, scratch() as second:
        small, large = write(Path(first), tenth), write(Path(second), whole)
        for name in small:
            runs = [
                measure([*SAMERUN, *words], repeats=1, status=status)
                for status, *words in [small[name]] * 2 + [large[name]] + [small[name]] * 2
            ]
            cost = runs.pop(2)
            yield name, Cost(*np.mean(runs, axis=0)), cost


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    heading(f"Scale, under ulimit -n {OPEN_FILES}: the whole size, and its ratio to a tenth of it")
    for part in sys.argv[1:] or PARTS:
        title, write, tenth, whole = PARTS[part]
        for name, small, (seconds, megabytes, _) in costs(write, tenth, whole):
            figure = f"{seconds:.1f} s ({seconds / small.seconds:.1f} x), "
            figure += f"{megabytes:.0f} MB ({megabytes / small.megabytes:.1f} x)"
            row(f"{title}: {name}", figure, "200 MB" if part == "bytes" else "10 x or less")


if __name__ == "__main__":
    main()
