"""LoRA: a weight of A with its low-rank update merged in."""

import functools
import itertools
import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from samerun.core.boxes import Box
from samerun.core.dtypes import epsilon
from samerun.core.errors import UnsupportedError, UsageError
from samerun.core.numbers import Array
from samerun.matching.settings import Settings
from samerun.matching.weights import FLOAT32, ComputedWeight, Weight, Weights

_FACTOR = re.compile(r"(.*)\.lora_(embedding_)?(A|B|a|b|down|up)(?:\.(?!weight$)([^.]+))?(?:\.weight)?")
_WRAPPED = re.compile(r"\.(?:base_layer|modules_to_save\.[^.]+)(?=\.[^.]+$)")
_REPLACED = ".original_module."


@dataclass(eq=False, kw_only=True)
class Merged(ComputedWeight):
    """`base + scale * up @ down`, or with the product transposed."""

    down: Weight
    up: Weight
    is_transposed: bool
    scale: float
    is_scale_known: bool

    @functools.cached_property
    def slack(self) -> float:
        """The update may be rounded to the base's type before it is added, and no element of it is above this bound."""
        left, right = self._factors()
        bound = float(np.linalg.norm(left, axis=1).max() * np.linalg.norm(right, axis=0).max()) * abs(self.scale)
        types = [each.dtype for each in (self.base, self.down, self.up) if each.dtype.kind == "float"]
        return bound * max(4 * epsilon(FLOAT32), *map(epsilon, types))

    def read(self, box: Box | None = None) -> Array:
        box = box or Box.whole(self.shape)
        left, right = self._factors()
        first, *others = box.slices((0,) * len(self.shape))
        right = right.reshape(-1, *self.shape[1:])[(slice(None), *others)]
        update = (left[first] @ right.reshape(len(right), -1)).reshape(box.shape)
        return np.asarray(self.base.numbers(box) + np.float32(self.scale) * update, "f4").view("u4")

    def _factors(self) -> tuple[Array, Array]:
        up, down = (factor.numbers().reshape(factor.shape[0], -1) for factor in (self.up, self.down))
        return (down.T, up.T) if self.is_transposed else (up, down)


def has_adapter(weights: Weights) -> bool:
    return any(".lora_" in key and _FACTOR.fullmatch(key) for key in weights)


def merge_inner(weights: Weights, settings: Settings) -> Weights:
    """A PEFT model's state, as it is after `merge_and_unload`."""
    plain = {key: weight for key, weight in weights.items() if _REPLACED not in key}
    unwrapped = {_WRAPPED.sub("", key): weight for key, weight in plain.items()}
    merged = {key: replace(weight, key=key) for key, weight in unwrapped.items()}
    for module, factors in _pairs(weights).items():
        if base := merged.get(f"{module}.weight"):
            merged[base.key] = _merged(base, module, factors, settings)
            for factor in factors:
                del merged[factor.key]
    return merged


def merge_outer(weights: Weights, adapter: Weights, settings: Settings, location: str) -> Weights:
    """The weights with a saved adapter merged in. What else it holds replaces the tensor of that name."""
    pairs = _pairs(adapter)
    if not pairs:
        raise UsageError("holds no LoRA adapter: no keys such as lora_A.weight and lora_B.weight", file=location)
    merged = dict(weights)
    paired = {factor.key for factor in itertools.chain(*pairs.values())}
    for key, weight in adapter.items():
        if key not in paired:
            own = _key_in(weights, _WRAPPED.sub("", key), location)
            merged[own] = replace(weight, key=own)
    for module, factors in pairs.items():
        own = _key_in(weights, f"{module}.weight", location)
        merged[own] = _merged(merged[own], module, factors, settings)
    return merged


def _pairs(weights: Weights) -> dict[str, tuple[Weight, Weight]]:
    """The down and up factors of each module. Of several adapters, that named `default` is taken, or the first."""
    found: dict[tuple[str, str | None], dict[bool, Weight]] = defaultdict(dict)
    for key, weight in weights.items():
        if ".lora_magnitude_vector" in key:
            raise UnsupportedError(f"{key} belongs to a DoRA adapter, whose merge is not checked")
        if match := _FACTOR.fullmatch(key):
            found[match[1], match[4]][match[3] in ("B", "b", "up")] = weight
    pairs = {}
    for (module, name), factors in found.items():
        if len(factors) == 2 and (name == "default" or module not in pairs):
            pairs[module] = (factors[False], factors[True])
    return pairs


def _key_in(weights: Weights, key: str, location: str) -> str:
    """The key among `weights` that an adapter's key stands for: the same, without the wrapper's prefix."""
    parts = key.split(".")
    for start in range(len(parts) - 1):
        shorter = ".".join(parts[start:])
        if shorter in weights:
            return shorter
    raise UsageError(
        f"A has no tensor for the adapter's {key}", file=location, fix="Is A its base model? Try --a-root."
    )


def _merged(base: Weight, module: str, factors: tuple[Weight, Weight], settings: Settings) -> Merged:
    down, up = factors
    is_matrix = all(len(each.shape) >= 2 and each.size for each in (base, down, up))
    if not is_matrix or up.size != up.shape[0] * down.shape[0] or up.shape[0] * down.size != base.size * down.shape[0]:
        raise UnsupportedError(f"the LoRA factors of {module} do not fit its weight of shape {list(base.shape)}")
    is_square = base.shape[0] ** 2 == base.size
    has_inputs_first = ".lora_embedding_" in down.key or settings.get("fan_in_fan_out") is True
    scale = _scale(module, down.shape[0], settings)
    return Merged(
        base.key,
        base.tensor,
        base.source,
        (*base.stored, *down.stored, *up.stored),
        base=base,
        down=down,
        up=up,
        is_transposed=has_inputs_first if is_square else base.shape[0] != up.shape[0],
        scale=1.0 if scale is None else scale,
        is_scale_known=scale is not None,
    )


def _scale(module: str, rank: int, settings: Settings) -> float | None:
    own = [value for name, value in settings.under("alpha_pattern").items() if f".{module}".endswith(f".{name}")]
    alpha = own[0] if own else settings.get("lora_alpha")
    if not isinstance(alpha, int | float):
        return None
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") is True else rank)
