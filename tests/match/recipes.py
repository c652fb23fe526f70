"""Random conversions: a model, and the same after a random composition of the transforms that converters use."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

TYPES = [np.float32, np.float16, ml_dtypes.bfloat16]


class Made(NamedTuple):
    array: np.ndarray
    sources: frozenset


class Pair(NamedTuple):
    a: dict
    b: dict
    sources: dict
    steps: list


def fuse(rng, tensors):
    axis, groups = int(rng.integers(2)), int(rng.choice([1, 1, 2, 4]))
    blocks = zip(*(np.split(each, groups, axis) for each in tensors), strict=True)
    return np.concatenate([block for group in blocks for block in group], axis), f"fuse {axis} {groups}"


def transpose(rng, array):
    return [array.T], ""


def rotary(rng, array):
    heads = int(rng.choice([1, 2]))
    halves = (heads, 2, -1) if rng.integers(2) else (heads, -1, 2)
    order = np.arange(len(array)).reshape(halves).swapaxes(1, 2).reshape(-1)
    return [array[order]], f"{halves}"


def reorder_heads(rng, array):
    return [np.concatenate([np.split(array, 4)[head] for head in (2, 0, 3, 1)])], ""


def pad(rng, array):
    return [np.concatenate([array, np.zeros_like(array[:16])])], ""


def split(rng, array):
    return np.split(array, 2), ""


def scale(rng, array):
    factor = rng.choice([0.5, 8, -1, 3, 48**0.5])
    return [array * np.float32(factor)], f"{factor}"


MOVES = [transpose, transpose, rotary, reorder_heads, pad, split, scale]


def converted(seed, tensors):
    """The same seed gives every layer the same steps."""
    rng = np.random.default_rng(seed)
    steps = []
    if len(tensors) > 1:
        array, how = fuse(rng, list(tensors.values()))
        made = [array]
        steps.append(how)
    else:
        made = list(tensors.values())
    for move in rng.choice(len(MOVES), rng.integers(4), replace=False):
        if MOVES[move] is split and len(tensors) > 1:
            continue
        state = rng.integers(1 << 30)
        results = [MOVES[move](np.random.default_rng(state), array) for array in made]
        made = [array for arrays, _ in results for array in arrays]
        steps.append(f"{MOVES[move].__name__} {results[0][1]}".strip())
    if rng.integers(4) == 0:
        axis = int(rng.integers(2))
        made = [each.reshape(*each.shape[:axis], 4, -1, *each.shape[axis + 1 :]) for each in made]
        steps.append(f"reshape {axis}")
    return [Made(array, frozenset(tensors)) for array in made], steps


def random_pair(seed):
    rng = np.random.default_rng(seed)
    layers, hidden = int(rng.integers(1, 4)), int(rng.choice([32, 48, 64]))
    source_type, target_type = (TYPES[i] for i in rng.integers(len(TYPES), size=2))
    a, made, steps = {}, {}, []

    def fresh(key, *shape, mean=0.0):
        a[key] = (mean + 0.05 * rng.standard_normal(shape)).astype(source_type)
        return a[key].astype(np.float32)

    for module in range(int(rng.integers(1, 4))):
        rows, inputs = int(rng.choice([32, hidden, 80])), "qkv"[: rng.choice([1, 1, 2, 3])]
        recipe, is_stacked = rng.integers(1 << 30), rng.integers(4) == 0
        by_layer = []
        for layer in range(layers):
            keys = [f"layers.{layer}.m{module}.{name}.weight" for name in inputs]
            results, how = converted(recipe, {key: fresh(key, rows, hidden) for key in keys})
            by_layer.append(results)
        steps.append([*how, "stack"] if is_stacked else how)
        for piece, results in enumerate(zip(*by_layer, strict=True)):
            if is_stacked:
                sources = frozenset().union(*(each.sources for each in results))
                made[f"blocks.w{module}{'ab'[piece]}"] = Made(np.stack([each.array for each in results]), sources)
            else:
                made |= {f"blocks.{layer}.w{module}{'ab'[piece]}": each for layer, each in enumerate(results)}
    offset = np.float32(rng.integers(2))
    for layer in range(layers):
        key = f"layers.{layer}.norm.weight"
        made[f"blocks.{layer}.gain"] = Made(fresh(key, hidden, mean=1 - offset) + offset, frozenset([key]))
    made["table"] = Made(fresh("embed.weight", 50, hidden), frozenset(["embed.weight"]))
    if rng.integers(2):
        made["head"] = made["table"]._replace(array=made["table"].array.T)
    if rng.integers(3) == 0:
        made = {"".join(rng.choice(list("abcdefgh"), 12)): each for each in made.values()}
    b = {key: np.ascontiguousarray(each.array).astype(target_type) for key, each in made.items()}
    return Pair(a, b, {key: each.sources for key, each in made.items()}, steps)
