"""Factors that cancel. AWQ and SmoothQuant scale up a matrix's columns, and scale down what produces its input.

The factors are found from the data. A's tensors are then rescaled by them, and proved against B's as any others are.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samerun.checkpoints import names
from samerun.core.boxes import Box
from samerun.core.numbers import Array
from samerun.matching.weights import ComputedWeight, Weight, Weights

_LARGEST = 1 << 28
_SLAB_ITEMS = 1 << 22
_ALIKE = 0.8
_SHORTEST = 16
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
_FACTORS = (1e-4, 1e4)


@dataclass(eq=False, kw_only=True)
class Rescaled(ComputedWeight):
    """`(base + shift) * factors - shift`, with a vector of factors, or None, for each axis."""

    factors: tuple[Array | None, ...]
    shift: float = 0.0

    @property
    def slack(self) -> float:
        return self.shift * 1e-6

    def read(self, box: Box | None = None) -> Array:
        box = box or Box.whole(self.shape)
        values = self.base.numbers(box).astype("f8") + self.shift
        for axis, (factors, span) in enumerate(zip(self.factors, box.slices((0,) * len(self.shape)), strict=True)):
            if factors is not None:
                values *= factors[span].reshape(-1, *(1,) * (len(self.shape) - axis - 1))
        return np.asarray(values - self.shift, "f4").view("u4")


class _Pair(NamedTuple):
    a: Weight
    b: Weight


def rescaled_sources(sources: Weights, missed: list[Weight]) -> Weights:
    """Rescaled tensors of A, in place of the namesakes of those of B that have no link, where their factors cancel."""
    layers = defaultdict(list)
    for target in missed:
        source = sources.get(target.key)
        is_usable = target.size <= _LARGEST and min(target.shape, default=0) >= _SHORTEST
        if source and source.shape == target.shape and is_usable:
            layers[names.parse(target.key).indices[:1]].append(_Pair(source, target))
    found: Weights = {}
    with np.errstate(all="ignore"):
        for pairs in layers.values():
            if any(pair.b.scheme for pair in pairs):
                found |= _rescaled_layer(pairs, sources)
    return found


def _rescaled_layer(pairs: list[_Pair], sources: Weights) -> Weights:
    vectors = {pair.a.key: pair for pair in pairs if len(pair.a.shape) == 1}
    matrices = [pair for pair in pairs if len(pair.a.shape) == 2]
    found: Weights = {}
    columns: dict[_Pair, Array] = {}
    norms = [vector for key, vector in vectors.items() if not names.weight_of(key)]
    # Gemma's norms multiply by one more than their weight.
    choices = [(norm, shift, _ratio(norm, shift)) for norm, shift in itertools.product(norms, (0.0, 1.0))]
    for pair in matrices:
        rough_outputs = _fit(pair, 0, _fit(pair, 1, None))
        inputs = _fit(pair, 1, rough_outputs)
        best = max(choices, key=lambda choice: _cancellation(choice[2], inputs), default=None)
        if best and _cancellation(best[2], inputs) > _ALIKE:
            norm, shift, ratio = best
            ratio = np.where(np.isfinite(ratio), ratio, 1 / inputs)
            columns[pair] = 1 / ratio
            found |= _with_bias(norm.a, (ratio,), vectors, shift)
            for other in _same_input(pair.a, sources):
                found |= _with_bias(other, (None, 1 / ratio), vectors)
    outputs = {pair: _fit(pair, 0, columns[pair]) for pair in columns}
    rows: dict[_Pair, Array] = {}
    for pair in matrices:
        if pair in outputs:
            continue
        inputs = _fit(pair, 1, None)
        producer = max(outputs, key=lambda other: _cancellation(outputs[other], inputs), default=None)
        if producer and _cancellation(outputs[producer], inputs) > _ALIKE:
            rows[producer] = _exact_rows(producer, vectors, np.sqrt(outputs[producer] / inputs))
            columns[pair] = 1 / rows[producer]
    for pair, factors in columns.items():
        found |= _with_bias(pair.a, (rows.get(pair), factors), vectors)
    return {key: weight for key, weight in found.items() if isinstance(weight, Rescaled) and _is_sound(weight)}


def _same_input(weight: Weight, sources: Weights) -> list[Weight]:
    """The matrices that read the same input as this one, by their usual names. They need the same factors."""
    keys = []
    for group in _SAME_INPUT:
        for word in group:
            if f".{word}." in weight.key:
                keys += [weight.key.replace(f".{word}.", f".{other}.") for other in group]
    return [sources[key] for key in keys if key in sources and sources[key].shape[1:] == weight.shape[1:]]


def _with_bias(base: Weight, factors: tuple[Array | None, ...], vectors: dict[str, _Pair], shift: float = 0) -> Weights:
    """The weight rescaled, and its bias by the factors of the weight's first axis."""
    scaled = [(base, factors, shift)]
    biases = [vectors[key].a for key in names.bias_of(base.key) if key in vectors and factors[0] is not None]
    scaled += [(bias, factors[:1], 0) for bias in biases if bias.size == base.shape[0]]
    return {
        own.key: Rescaled(own.key, own.tensor, own.source, own.stored, base=own, factors=each, shift=by)
        for own, each, by in scaled
    }


def _exact_rows(pair: _Pair, vectors: dict[str, _Pair], fitted: Array) -> Array:
    """The factors of a matrix's rows: exactly from its bias, which is not quantized, or else the `fitted` ones."""
    for key in names.bias_of(pair.a.key):
        if key in vectors and vectors[key].a.size == len(fitted):
            ratio = _ratio(vectors[key], 0)
            return np.where(np.isfinite(ratio), ratio, fitted)
    return fitted


def _ratio(vector: _Pair, shift: float) -> Array:
    return np.asarray((vector.b.numbers().astype("f8") + shift) / (vector.a.numbers().astype("f8") + shift))


def _fit(pair: _Pair, axis: int, others: Array | None) -> Array:
    """The factors along one axis that leave the least error, given those along the other."""
    count, length = pair.a.shape
    products, norms = np.zeros(pair.a.shape[axis]), np.zeros(pair.a.shape[axis])
    step = max(_SLAB_ITEMS // length, 1)
    for first in range(0, count, step):
        box = Box((first, 0), (min(step, count - first), length))
        a, b, span = pair.a.numbers(box), pair.b.numbers(box), slice(first, first + step)
        if others is not None:
            a = a * (others if axis == 0 else others[span, None]).astype("f4")
        where = span if axis == 0 else slice(None)
        products[where] += (a * b).sum(axis=1 - axis)
        norms[where] += (a * a).sum(axis=1 - axis)
    return np.where((products > 0) & (norms > 0), products / norms, 1.0)


def _cancellation(first: Array, second: Array) -> float:
    """1 if the product of two sets of factors is constant, and about 0 if they are unrelated."""
    if first.shape != second.shape:
        return 0.0
    x, y = np.log(first), np.log(second)
    known = np.isfinite(x + y)
    if 2 * known.sum() < len(x):
        return 0.0
    return float(np.nan_to_num(1 - np.var((x + y)[known]) / (np.var(x[known]) + np.var(y[known]))))


def _is_sound(weight: Rescaled) -> bool:
    every = np.concatenate([factors for factors in weight.factors if factors is not None])
    return bool(((_FACTORS[0] < every) & (every < _FACTORS[1])).all())
