"""`topk` and its kin. A near tie, as between two experts, may fall either way by rounding, so B takes A's choice."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...modules.values import Array
from .tensors import copy_with, is_dtensor

Choose = Callable[[torch.Tensor], tuple[Array | None, float]]
"""Given the indices that were chosen, it gives A's if they differ, and how near two scores must be to count as tied."""

# Where each takes its axis, after the tensor, and the default.
_AXES = {"topk": (1, -1), "argmax": (0, None), "argmin": (0, None), "max": (0, None), "min": (0, None)}


@contextlib.contextmanager
def watching_choices(choose: Choose) -> Iterator[None]:
    """Only while a model runs: TorchScript cannot compile code that names a replaced function."""
    originals = {name: getattr(torch, name) for name in _AXES}
    for name, original in originals.items():
        setattr(torch, name, _watched(original, name, choose))
        setattr(torch.Tensor, name, _watched(getattr(torch.Tensor, name), name, choose))
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(torch, name, original)
            delattr(torch.Tensor, name)


def _watched(original: Callable[..., Any], name: str, choose: Choose) -> Callable[..., Any]:
    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        position, default = _AXES[name]
        axis = args[position + 1] if len(args) > position + 1 else kwargs.get("dim", default)
        scores = args[0] if args else None
        if type(axis) is not int or not isinstance(scores, torch.Tensor) or is_dtensor(scores) or "out" in kwargs:
            return result
        indices = result[1] if isinstance(result, tuple) else result
        if not scores.is_floating_point() or not indices.numel() or not scores.dim():
            return result
        theirs, tie = choose(indices)
        if theirs is None or not 0 <= theirs.min() <= theirs.max() < scores.shape[axis]:
            return result
        other = copy_with(indices, theirs)
        values = _picked(scores, axis, other)
        if ((values - _picked(scores, axis, indices)).abs() > tie * values.abs().max()).any():
            return result
        return type(result)((values, other)) if isinstance(result, tuple) else other

    return watched


def _picked(scores: torch.Tensor, axis: int, indices: torch.Tensor) -> torch.Tensor:
    if indices.dim() == scores.dim():
        return scores.gather(axis, indices)
    return scores.gather(axis, indices.unsqueeze(axis)).squeeze(axis)
