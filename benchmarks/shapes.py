"""Checkpoints that are not a few large tensors, each beside the script that a user would write for it.

`python -m benchmarks.shapes tensors` (or `pieces`, `million`, `columns`) runs one part.
"""

import os
import subprocess
import sys

import numpy as np

from benchmarks.common import DIFF, SAMERUN, heading, in_turn, inputs, row
from benchmarks.scale import pieces, write_safetensors

SAFE_OPEN_LOOP = """
import sys, numpy as np
from safetensors import safe_open
with safe_open(sys.argv[1], "np") as a, safe_open(sys.argv[2], "np") as b:
    for key in a.keys():
        x, y = a.get_tensor(key), b.get_tensor(key)
        if not np.array_equal(x, y):
            difference = x - y
            print(key, np.abs(difference).max(), np.linalg.norm(difference))
"""

PICKLE_LOAD = """
import os, pickle, sys, time
import torch.distributed.checkpoint
started = time.perf_counter()
metadata = pickle.load(open(sys.argv[1], "rb"))
print(time.perf_counter() - started, flush=True)
os._exit(0)
"""

TORCH_EQUAL = """
import sys, torch
a, b = map(torch.load, sys.argv[1:])
assert all(torch.equal(a[key], b[key]) for key in a)
"""


def write_experts(folder):
    shapes = {f"layers.{i // 1000}.experts.{i % 1000}.weight": [32, 32] for i in range(100_000)}
    data = np.random.default_rng(0).standard_normal(1024 * len(shapes), "f4")
    for name, values in (("a", data), ("same", data), ("other", data + np.roll(data, 1) / 100)):
        path = write_safetensors(folder / f"{name}.safetensors", shapes, values)
        os.utime(path, (0, 0))  # or `seal` waits to see whether it is still being written


def write_columns(folder):
    import torch

    bits = np.random.default_rng(0).integers(0, 30_000, (64_000, 4096), np.int16)
    weight = torch.from_numpy(bits).view(torch.float16)
    for name, stored in (("rows", weight), ("same", weight), ("columns", weight.T.contiguous().T)):
        torch.save({"weight": stored}, folder / f"{name}.pt")


def many_tensors():
    with inputs("experts", write_experts) as folder:
        a = folder / "a.safetensors"
        for label, name, status in (("equal", "same", 0), ("all differ", "other", 1)):
            b = folder / f"{name}.safetensors"
            jobs = ([*DIFF, a, b], status), ([sys.executable, "-c", SAFE_OPEN_LOOP, a, b], 0)
            ours, loop = in_turn(*jobs, repeats=3)
            figure = f"{ours.seconds / loop.seconds:.2f} times ({ours} against {loop})"
            row(f"100,000 tensors, {label}: over the safe_open loop", figure, "at most 1, under 250 MB")
        commands = [["show", a], ["seal", "--force", a], ["verify", a]]
        costs = in_turn(*(([*SAMERUN, *words], 0) for words in commands), repeats=3)
        for words, cost in zip(commands, costs, strict=True):
            row(f"100,000 tensors: {words[0]}", cost)


def many_pieces(ranks=102, repeats=3):
    with inputs(f"ranks-{ranks}", lambda folder: pieces(folder, ranks)) as folder:
        [ours] = in_turn(([*DIFF, folder / "sharded", folder / "whole.safetensors"], 0), repeats=repeats)
        load = [sys.executable, "-c", PICKLE_LOAD, folder / "sharded/.metadata"]
        alone = np.median([float(subprocess.check_output(load)) for _ in range(repeats)])
    figure = f"{ours.seconds / alone:.2f} times ({ours} against {alone:.2f} s)"
    row(f"DCP of {1000 * ranks:,} pieces: diff over the call of pickle.load", figure, "at most 1.5")


def column_major():
    with inputs("columns", write_columns) as folder:
        rows, same, columns = (folder / f"{name}.pt" for name in ("rows", "same", "columns"))
        script = [sys.executable, "-c", TORCH_EQUAL, rows, columns]
        jobs = [*DIFF, rows, columns], [*DIFF, rows, same], script
        ours, plain, peer = in_turn(*((job, 0) for job in jobs), repeats=3)
    figure = f"{ours.seconds / peer.seconds:.2f} times ({ours} against {peer})"
    row("524 MB column-major: over torch.load and equal", figure, "at most 1")
    figure = f"{ours.cpu_seconds / plain.cpu_seconds:.2f} times ({ours.cpu_seconds:.2f} s)"
    row("524 MB column-major: CPU over a plain pair's", figure, "at most 4")


PARTS = {
    "tensors": many_tensors,
    "pieces": many_pieces,
    "million": lambda: many_pieces(1024, repeats=1),
    "columns": column_major,
}


def main():
    heading("Many tensors, many pieces, and another order")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()


if __name__ == "__main__":
    main()
