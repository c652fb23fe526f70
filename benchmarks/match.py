"""`samerun match` on a renamed, fused and transposed 2 GB pair, and on ever more tensors."""

import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import save_file

from benchmarks.common import SAMERUN, heading, in_turn, measure, row, scratch

LAYERS = 16

# What a converter's author writes: load both, apply the map that they know, and compare.
TORCH_SCRIPT = f"""
import sys, torch
from safetensors.torch import load_file
a, b = map(load_file, sys.argv[1:])
assert torch.equal(a["embed.weight"], b["table"]) and torch.equal(a["head.weight"].T, b["logits"])
for i in range({LAYERS}):
    weight = lambda name: a[f"layers.{{i}}.{{name}}.weight"]
    assert torch.equal(weight("norm"), b[f"blocks.{{i}}.gain"])
    for fused, names in dict(qkv="q k v", proj="o", wi="gate up", wo="down").items():
        assert torch.equal(torch.cat(list(map(weight, names.split()))).T, b[f"blocks.{{i}}.{{fused}}"])
"""


def model(layers, hidden, draw):
    """A transformer, and its conversion. `draw` makes a tensor of a shape."""
    shapes = dict.fromkeys("qkvo", (hidden, hidden))
    shapes |= {"gate": (11 * hidden // 4, hidden), "up": (11 * hidden // 4, hidden), "down": (hidden, 11 * hidden // 4)}
    a = {"embed.weight": draw(24 * hidden, hidden), "head.weight": draw(24 * hidden, hidden)}
    b = {"table": a["embed.weight"], "logits": a["head.weight"].T.contiguous()}
    for layer in range(layers):
        weights = {name: draw(*shape) for name, shape in shapes.items()} | {"norm": draw(hidden)}
        a |= {f"layers.{layer}.{name}.weight": weight for name, weight in weights.items()}
        b[f"blocks.{layer}.gain"] = weights["norm"]
        for fused, names in {"qkv": "qkv", "proj": "o", "wi": ["gate", "up"], "wo": ["down"]}.items():
            b[f"blocks.{layer}.{fused}"] = torch.cat([weights[name] for name in names]).T.contiguous()
    return a, b


def against_torch(folder):
    generator = torch.Generator().manual_seed(0)
    pool = (0.02 * torch.randn(50_000_000, generator=generator)).bfloat16().repeat(3)

    def draw(*shape):
        """Drawing a billion numbers is slow, so each tensor is a stretch of one pool, with its low bits changed."""
        salt = torch.randint(1 << 7, (shape[-1],), generator=generator, dtype=torch.int16)
        start = int(torch.randint(len(pool) - np.prod(shape), (), generator=generator))
        return (pool[start:][: np.prod(shape)].view(torch.int16).view(shape) ^ salt).view(torch.bfloat16)

    paths = folder / "a.safetensors", folder / "b.safetensors"
    for state, path in zip(model(LAYERS, 2048, draw), paths, strict=True):
        save_file(state, path)
    ours, script = in_turn(
        ([*SAMERUN, "match", *paths], 0), ([sys.executable, "-c", TORCH_SCRIPT, *paths], 0), repeats=3
    )
    row("2 GB: match", f"{ours.seconds:.2f} s, {ours.megabytes:.0f} MB", "under 500 MB")
    ratio = f"{script.seconds / ours.seconds:.1f} times faster ({script.seconds:.1f} s, {script.megabytes:,.0f} MB)"
    row("2 GB: against a torch script that is told the map", ratio, "1.5")


def many_tensors(folder):
    rng = np.random.default_rng(0)
    paths = folder / "a.safetensors", folder / "b.safetensors"
    for label, is_anonymous in (("numbered by layer", False), ("with random names", True)):
        for count in (1_000, 10_000, 100_000):
            a, b = model(count // 8, 16, lambda *shape: torch.from_numpy(rng.standard_normal(shape, "f4")))
            if is_anonymous:
                b = {rng.bytes(8).hex(): tensor for tensor in b.values()}
            for state, path in zip((a, b), paths, strict=True):
                save_arrays({key: tensor.numpy() for key, tensor in state.items()}, path)
            cost = measure([*SAMERUN, "match", *paths], repeats=1)
            figure = f"{cost.seconds:.1f} s, {1e6 * cost.seconds / count:,.0f} µs a tensor, {cost.megabytes:.0f} MB"
            row(f"{count:,} tensors, B's {label}", figure, "linear")


def main():
    heading("match")
    for benchmark in (against_torch, many_tensors):
        with scratch() as folder:
            benchmark(Path(folder))


if __name__ == "__main__":
    main()
