"""What the probes of both back ends need to know of Keras 3. Keras is never imported here."""

import sys
from collections import Counter
from typing import Any

from .sites import stack


def running_model() -> Any:
    """The model whose `fit` or `train_on_batch` is running, or None."""
    if "keras" not in sys.modules:
        return None
    for frame in stack():
        is_keras = frame.f_globals.get("__name__", "").startswith("keras.")
        if is_keras and frame.f_code.co_name in ("fit", "train_on_batch"):
            return frame.f_locals["self"]
    return None


def variable_names(model: Any) -> dict[int, str]:
    """By id. A layer's own name counts all that the process has made, so a loaded model's may be another."""
    names: dict[int, str] = {}
    _add_layer(names, model, "model")
    if optimizer := getattr(model, "optimizer", None):
        names |= optimizer_names(optimizer)
    for place, variable in enumerate(model.metrics_variables):
        names[id(variable)] = f"metrics.{place}.{variable.name}"
    for place, variable in enumerate(model.variables):
        names.setdefault(id(variable), f"model.{place}.{variable.name}")
    return names


def optimizer_names(optimizer: Any) -> dict[int, str]:
    names = {}
    for place, variable in enumerate(optimizer.variables):
        # The name of a weight's momentum begins with the name of the weight's layer.
        short = f"{place}.{variable.name.rpartition('_')[2]}" if place > 1 else variable.name
        names[id(variable)] = f"optimizer.{short}"
    return names


def _add_layer(names: dict[int, str], layer: Any, path: str) -> None:
    for variable in (*layer._trainable_variables, *layer._non_trainable_variables):
        names.setdefault(id(variable), f"{path}.{variable.name}")
    for place, generator in enumerate(layer._seed_generators):
        names.setdefault(id(generator.state), f"{path}.seed_generator{place or ''}")
    seen: Counter[str] = Counter()
    for inner in layer._layers:
        kind = type(inner).__name__
        _add_layer(names, inner, f"{path}.{kind}_{seen[kind]}")
        seen[kind] += 1
