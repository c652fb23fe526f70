import shlex

import torch

from samerun.cli.diff import command


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def model(layers=3, seed=0):
    state = {"embed.weight": randn(20, 8, seed=seed)}
    for layer in range(layers):
        state[f"layers.{layer}.up.weight"] = randn(16, 8, seed=seed + 10 * layer + 1)
        state[f"layers.{layer}.up.bias"] = randn(16, seed=seed + 10 * layer + 2)
        state[f"layers.{layer}.norm.weight"] = torch.ones(8)
    return state


def edited(tensor, index, value):
    copy = tensor.clone()
    copy[index] = value
    return copy


def flipped(tensor, index, bit):
    copy = tensor.clone()
    bits = copy.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[copy.element_size()])
    bits[index] ^= 1 << bit
    return copy


def keywords(*fixes):
    """The keywords for the flags that findings give as their fix, read by the real command."""
    given = command.make_context("diff", ["a", "b", *shlex.split(" ".join(fixes))]).params
    return {name: given[name] for name in ("rtol", "atol", "ignore", "tensors_only", "rename", "a_root", "b_root")}
