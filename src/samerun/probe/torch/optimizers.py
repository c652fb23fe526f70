"""What an optimizer holds as it is about to step."""

import math
from typing import Any

import torch

from .models import Models
from .tensor_summary import Summary, leaves, summaries_of, summarise

# The first two are not settings; a scheduler keeps the third for itself, and it shows in the learning rate.
_NOT_SETTINGS = ("params", "param_names", "initial_lr")
_PLATEAU_STATE = ("best", "num_bad_epochs", "cooldown_counter")


def held_weights(optimizer: torch.optim.Optimizer, models: Models) -> dict[str, torch.Tensor]:
    return {
        models.name(weight) or f"group{g}.param{p}": weight
        for g, group in enumerate(optimizer.param_groups)
        for p, weight in enumerate(group["params"])
    }


def label(optimizer: torch.optim.Optimizer, held: dict[str, torch.Tensor], models: Models) -> str:
    """Its class and first weight. Tensors outside any model have no names, so their shape tells them apart."""
    name, first = next(iter(held.items()), ("", None))
    shape = "" if first is None or models.name(first) else list(first.shape)
    return f"{type(optimizer).__name__}({name}{shape})"


def settings(optimizer: torch.optim.Optimizer, plateau: Any) -> dict[str, Any]:
    """`plateau` is a weak reference to its ReduceLROnPlateau, whose state may not show in the rate for a long time."""
    found = {
        f"group{g}.{name}": plain(value)
        for g, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if name not in _NOT_SETTINGS
    }
    if scheduler := plateau and plateau():
        found |= {f"plateau.{name}": plain(getattr(scheduler, name, None)) for name in _PLATEAU_STATE}
    return found


def state(optimizer: torch.optim.Optimizer, held: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, weight in held.items():
        # `state` is a defaultdict, which indexing would change.
        entry = optimizer.state.get(weight, {})
        for key, value in entry.items() if isinstance(entry, dict) else [("state", entry)]:
            if isinstance(value, int | float):
                value = torch.tensor(float(value), dtype=torch.float64, device="cpu")
            tensors.update(leaves(value, f"{name}.{key}"))
    return tensors


def loss_scale(scaler: Any) -> dict[str, Summary]:
    tensors = {"scale": scaler._scale, "growth_tracker": scaler._growth_tracker}
    return summaries_of({name: tensor for name, tensor in tensors.items() if tensor is not None})


def plain(value: Any) -> Any:
    """As strict JSON can hold it."""
    if isinstance(value, torch.Tensor):
        return plain(value.item()) if value.is_cpu and value.numel() == 1 else summarise(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    return plain(value.item()) if hasattr(value, "dtype") and getattr(value, "ndim", 1) == 0 else type(value).__name__
