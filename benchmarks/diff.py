"""`samerun diff` on two 2 GB bfloat16 checkpoints, beside a torch script and beside only reading the files."""

import json
import sys
from pathlib import Path

import torch

from benchmarks.common import DIFF, SAMERUN, evict, heading, in_turn, inputs, measure, read_only, row, scratch
from tests.sharding import evenly, save_sharded

# What teams write today: load both, and take the L1 norm of each difference.
TORCH_SCRIPT = """
import sys, torch
a, b = (torch.load(path, map_location="cpu") for path in sys.argv[1:])
for key in a:
    print(key, torch.linalg.vector_norm(a[key] - b[key], ord=1).item())
"""


def weights(seed):
    """1.0 billion parameters, in the shapes of a 16-layer transformer."""
    shapes = {"embed.weight": (48_000, 2048), "head.weight": (48_000, 2048)}
    for layer in range(16):
        for name, shape in {"qkv": (6144, 2048), "out": (2048, 2048), "up": (8192, 2048), "down": (2048, 8192)}.items():
            shapes[f"layers.{layer}.{name}.weight"] = shape
        shapes[f"layers.{layer}.norm.weight"] = (2048,)
    # Drawing a billion numbers is slow, so each tensor is another stretch of one pool.
    pool = (0.02 * torch.randn(100_000_000, generator=torch.Generator().manual_seed(seed))).bfloat16()
    return {
        key: pool[1001 * i :][: torch.Size(shape).numel()].view(shape).clone()
        for i, (key, shape) in enumerate(shapes.items())
    }


def diff(a, b, status=0, **options):
    return measure([*DIFF, a, b], status=status, **options)


def write_pairs(folder):
    for name, seed in (("a", 0), ("same", 0), ("other", 1)):
        torch.save(weights(seed), folder / f"{name}.pt")


def against_torch(folder):
    a, same, other = (folder / f"{name}.pt" for name in ("a", "same", "other"))
    for label, b, status, limit in (("equal", same, 0, 1.25), ("all differ", other, 1, 1.5)):
        jobs = ([*DIFF, a, b], status), (read_only(a, b), 0)
        cold, cold_read = in_turn(*jobs, repeats=3, before=lambda b=b: evict(a, b))
        ours, read = in_turn(*jobs, repeats=15)
        script = measure([sys.executable, "-c", TORCH_SCRIPT, a, b], repeats=3)
        row(f"{label}: diff", f"{ours.seconds:.2f} s, {ours.megabytes:.0f} MB", "under 200 MB")
        ratio = f"{script.seconds / ours.seconds:.1f} times faster"
        row(f"{label}: against the torch script", f"{ratio} ({script.seconds:.1f} s, {script.megabytes:,.0f} MB)", "20")
        ratio = f"{ours.seconds / read.seconds:.2f} times"
        row(f"{label}: against only reading", f"{ratio} ({read.seconds:.2f} s)", f"at most {limit}")
        row(f"{label}: cold cache", f"{cold.seconds:.2f} s, {cold.seconds / cold_read.seconds:.2f} times only reading")


def across_layouts(folder):
    state = weights(0)
    rows, again, columns = (
        save_sharded(state, folder / name, evenly(axis, 4))
        for name, axis in (("rows", 0), ("again", 0), ("columns", 1))
    )
    same, across = diff(rows, again), diff(rows, columns)
    figure = f"{across.seconds / same.seconds:.2f} times ({across.seconds:.2f} s, {across.megabytes:.0f} MB)"
    row("DCP of 4 ranks, rows against columns, over rows against rows", figure, "at most 2")


def one_huge_tensor(folder):
    header = json.dumps({"w": {"dtype": "BF16", "shape": [65536, 32768], "data_offsets": [0, 1 << 32]}}).encode()
    for name, seed in (("a", 0), ("b", 1)):
        block = torch.randn(1 << 24, generator=torch.Generator().manual_seed(seed)).bfloat16().view(torch.uint8).numpy()
        with open(folder / name, "wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.writelines([block] * 128)
    cost = diff(folder / "a", folder / "b", 1, repeats=1)
    row("one tensor of 4.3 GB, all different", f"{cost.megabytes:.0f} MB", "under 200 MB")


def main():
    heading("diff")
    row("`samerun --help`", f"{1000 * measure([*SAMERUN, '--help'], repeats=9).seconds:.0f} ms", "under 150 ms")
    with inputs("2GB", write_pairs) as folder:
        against_torch(folder)
    for part in (across_layouts, one_huge_tensor):
        with scratch() as folder:
            part(Path(folder))


if __name__ == "__main__":
    main()
