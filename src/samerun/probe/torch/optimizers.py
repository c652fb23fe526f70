"""What an optimizer holds as it is about to step."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..patching import wrap
from . import keras
from .models import Models
from .tensor_summary import TensorSummary, leaves, summaries_of, summarise

# The first two are not settings; a scheduler keeps the third for itself, and it shows in the learning rate.
_NOT_SETTINGS = ("params", "param_names", "initial_lr")
_PLATEAU_STATE = ("best", "num_bad_epochs", "cooldown_counter")

Living = weakref.WeakValueDictionary[int, Any]
OPTIMIZERS, SCALERS, _PLATEAUS = Living(), Living(), Living()


class ByHand:
    """Stands for the optimizer of a job that has none, and changes its weights itself."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        self.param_groups = [{"params": weights}]
        self.state: dict[Any, Any] = {}


def track_optimizers() -> None:
    def track(kind: type, method: str, living: Living) -> None:
        def made(original: Callable[..., None], thing: Any, *args: Any, **kwargs: Any) -> None:
            original(thing, *args, **kwargs)
            living[id(thing)] = thing

        wrap(kind, method, made)

    track(torch.optim.Optimizer, "__init__", OPTIMIZERS)
    track(torch.optim.Optimizer, "__setstate__", OPTIMIZERS)
    track(torch.amp.GradScaler, "__init__", SCALERS)
    track(torch.optim.lr_scheduler.ReduceLROnPlateau, "__init__", _PLATEAUS)


def newest_first(living: Living) -> dict[str, Any]:
    """Under names that two processes agree on, although one may still hold an older one that it no longer uses."""
    return {str(place): thing for place, thing in enumerate(reversed(list(living.values())))}


def held_weights(optimizer: Any, models: Models) -> dict[str, torch.Tensor]:
    """In their models' order. The optimizer's own may be a set's, and so differ between two processes."""
    held = {}
    for g, group in enumerate(optimizer.param_groups):
        for p, weight in enumerate(group["params"]):
            held[models.name(weight) or f"group{g}.param{p}"] = weight
    return {name: held[name] for name in models.weights if name in held} | held


def label(optimizer: Any, held: dict[str, torch.Tensor], models: Models) -> str:
    """Its class and first weight. Tensors outside any model have no names, so their shape tells them apart."""
    name, first = next(iter(held.items()), ("", None))
    shape = "" if first is None or models.name(first) else list(first.shape)
    return f"{type(optimizer).__name__}({name}{shape})"


def settings(optimizer: Any) -> dict[str, Any]:
    """With the state of its ReduceLROnPlateau, which may not show in the rate for a long time."""
    found = {
        f"group{g}.{name}": plain(value)
        for g, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if name not in _NOT_SETTINGS
    }
    if scheduler := _plateau(optimizer):
        found |= {f"plateau.{name}": plain(getattr(scheduler, name, None)) for name in _PLATEAU_STATE}
    return found


def put_settings(optimizer: Any, stored: dict[str, Any]) -> None:
    """Those that differ from `stored`, which `settings` gave."""
    for name, now in settings(optimizer).items():
        owner, _, key = name.partition(".")
        if (value := stored.get(name, now)) == now:
            continue
        holder = vars(_plateau(optimizer)) if owner == "plateau" else optimizer.param_groups[int(owner[5:])]
        if isinstance(holder[key], torch.Tensor):
            holder[key].fill_(value)
        else:
            holder[key] = float(value) if value in ("inf", "-inf") else value


def _plateau(optimizer: Any) -> Any:
    return next((scheduler for scheduler in _PLATEAUS.values() if scheduler.optimizer is optimizer), None)


def state(optimizer: Any, held: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if isinstance(optimizer, keras.Optimizer):
        return optimizer.tensors
    tensors = {}
    for name, weight in held.items():
        # `state` is a defaultdict, which indexing would change.
        entry = optimizer.state.get(weight, {})
        for key, value in entry.items() if isinstance(entry, dict) else [("state", entry)]:
            if isinstance(value, int | float):
                value = torch.tensor(float(value), dtype=torch.float64, device="cpu")
            tensors.update(leaves(value, f"{name}.{key}"))
    return tensors


def loss_scale(scaler: Any) -> dict[str, TensorSummary]:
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
