"""Keras 3 on torch. Its layers are modules, but its optimizers and seeds are its own, and all state is parameters."""

import sys
from typing import Any

import torch

from .. import keras


class Optimizer:
    """One of Keras's, in the shape of one of torch's."""

    def __init__(self, optimizer: Any, variables: Any) -> None:
        self.param_groups = [{"params": [variable.value for variable in variables]}]
        names = keras.optimizer_names(optimizer)
        self.tensors = {names[id(variable)]: variable.value for variable in optimizer.variables}

    def take(self) -> dict[str, torch.Tensor]:
        return {name: tensor.detach() for name, tensor in self.tensors.items()}

    def put(self, stored: dict[str, torch.Tensor]) -> None:
        for name in stored.keys() & self.tensors.keys():
            self.tensors[name].data.copy_(stored[name])


class _Seeds:
    """A `SeedGenerator`, with the methods of one of NumPy's generators."""

    def __init__(self, state: torch.Tensor) -> None:
        self._state = state

    def get_state(self, legacy: bool) -> list[int]:
        return self._state.tolist()

    def set_state(self, state: list[int]) -> None:
        self._state.data.copy_(torch.tensor(state))


def is_layer(thing: Any) -> bool:
    layers = sys.modules.get("keras.src.layers.layer")
    return issubclass(type(thing), getattr(layers, "Layer", ()))


def is_symbolic(args: Any) -> bool:
    """True for the placeholders on which layers are called as a model is put together."""
    if "keras" not in sys.modules or not args:
        return False
    first = args[0]
    given = first.values() if type(first) is dict else first if type(first) in (list, tuple) else [first]
    return any(type(each).__name__ == "KerasTensor" for each in given)


def running_model() -> Any:
    model = keras.running_model()
    return model if isinstance(model, torch.nn.Module) else None


def weights(model: Any) -> dict[str, torch.Tensor]:
    return _named(model, model.trainable_weights)


def buffers(model: Any) -> dict[str, torch.Tensor]:
    """By their paths within the model."""
    return {name.partition(".")[2]: tensor for name, tensor in _named(model, model.non_trainable_weights).items()}


def seed_generators() -> dict[str, Any]:
    """Those of the running model, by stream."""
    if not (model := running_model()):
        return {}
    states = [generator.state for layer in model._flatten_layers() for generator in layer._seed_generators]
    return {f"var {name}": _Seeds(state) for name, state in _named(model, states).items()}


def _named(model: Any, variables: Any) -> dict[str, torch.Tensor]:
    names = keras.variable_names(model)
    return {names[id(variable)]: variable.value for variable in variables}
