"""The pair that `map-v1.toml` describes."""

from pathlib import Path

import numpy as np

from tests.match.models import grouped, randn, rotary

MAP = Path(__file__).with_name("map-v1.toml")


def pair():
    shapes = {"embed": (10, 8), "conv": (8, 2, 3), "x": (8, 8)}
    for i in range(2):
        own = {"q.weight": (16, 8), "q.bias": (16,), "k": (8, 8), "v": (8, 8), "norm": (8,)}
        own |= {f"expert.{e}": (8, 12) for e in range(3)}
        shapes |= {f"layers.{i}.{name}": shape for name, shape in own.items()}
    a = {key: randn(*shape, seed=seed) for seed, (key, shape) in enumerate(shapes.items())}
    b = {"words": np.pad(a["embed"], [(0, 6), (0, 0)]), "conv": a["conv"].T, "table": randn(9, seed=99)}
    b["mixed"] = np.zeros((16, 9), "f4")
    b["mixed"][::2, :8] = np.roll(a["x"], 4, 0)
    for i in range(2):
        b |= {f"h.{i}.q.{kind}": rotary(a[f"layers.{i}.q.{kind}"], 2) for kind in ("weight", "bias")}
        b[f"h.{i}.kv"] = grouped([a[f"layers.{i}.k"], a[f"layers.{i}.v"]], 2).T
        b[f"h.{i}.experts"] = np.stack([a[f"layers.{i}.expert.{e}"].T / 2 for e in range(3)])
        b[f"h.{i}.norm"] = (a[f"layers.{i}.norm"] + 1).astype("f2").astype("f4")
    return a | {"num_attention_heads": 2}, b | {"n_head": 2}
