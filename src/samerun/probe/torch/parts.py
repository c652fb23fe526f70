"""Taking each kind of torch's live state for an experiment, and putting it back in another process."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .. import values
from ..snapshots import Part
from ..walker import Place
from . import optimizers, random_state
from .models import Models, buffers_of
from .variables import TorchSurvey, batch_places, size_of


def state_parts(
    models: Models, survey: TorchSurvey, copies: Iterable[str], renamed: Mapping[str, str]
) -> dict[str, Part]:
    """`renamed` gives a model's name in this process by its name in the other, where the two differ."""

    def here(name: str) -> str:
        model, dot, path = name.partition(".")
        return renamed.get(model, model) + dot + path

    def part(live: Mapping[str, Any], take: Callable[[Any], Any], put: Callable[[Any, Any], None]) -> Part:
        def put_all(stored: dict[str, Any]) -> None:
            for name, value in stored.items():
                if here(name) in live:
                    put(live[here(name)], value)

        return Part(lambda: {name: take(thing) for name, thing in live.items()}, put_all)

    def put_state(optimizer: Any, stored: list[list[tuple[str, Any]]]) -> None:
        held = optimizers.held_weights(optimizer, models) | models.weights
        optimizer.state.clear()
        for group, entries in zip(optimizer.param_groups, stored, strict=True):
            group["params"] = [held[here(name)] for name, _ in entries]
            for weight, (_, state) in zip(group["params"], entries, strict=True):
                optimizer.state[weight] = tree_map_only(torch.Tensor, functools.partial(_like, weight), state)

    def take_state(optimizer: Any) -> list[list[tuple[str, Any]]]:
        names = {id(weight): name for name, weight in optimizers.held_weights(optimizer, models).items()}
        return [
            [(names[id(weight)], _portable(optimizer.state.get(weight, {}))) for weight in group["params"]]
            for group in optimizer.param_groups
        ]

    def tie(stored: dict[str, str]) -> None:
        for name, first in stored.items():
            owner, _, attribute = here(name).rpartition(".")
            setattr(models.modules[owner], attribute, models.weights[here(first)])

    live = optimizers.newest_first(optimizers.OPTIMIZERS)
    weights = dict(models.weights)
    for place, optimizer in live.items():
        bare = optimizers.held_weights(optimizer, models).items()
        weights |= {f"{place} {name}": weight for name, weight in bare if name not in models.weights}
    buffers = models.named_buffers(dict(entry for root in models.roots for entry in buffers_of(root)))
    places = survey.values | survey.arrays
    small = {path: place for path, place in places.items() if path in copies or values.is_data(place.value, size_of)}
    scalers = optimizers.newest_first(optimizers.SCALERS)
    return {
        "ties": Part(lambda: models.ties, tie),
        "weights": part(weights, _portable, _overwrite),
        "buffers": part(buffers, _portable, _overwrite),
        "optimizer": part(live, take_state, put_state),
        "settings": part(live, optimizers.settings, optimizers.put_settings),
        "scaler": part(
            scalers, lambda scaler: scaler.state_dict(), lambda scaler, state: scaler.load_state_dict(state)
        ),
        "modes": part(
            models.modules, lambda module: module.training, lambda module, on: vars(module).update(training=on)
        ),
        "gradients": part(weights, lambda weight: (weight.requires_grad, _portable(weight.grad)), _put_gradient),
        "streams": streams_part(survey.generators),
        "variables": Part(lambda: _take_values(small), lambda stored: _put_values(places, stored)),
    }


def streams_part(private: Mapping[str, Any]) -> Part:
    generators = random_state.global_generators() | dict(private)

    def put(stored: dict[str, Any]) -> None:
        for stream in stored.keys() & generators.keys():
            random_state.write(generators[stream], stored[stream])

    return Part(lambda: {stream: random_state.read(generator) for stream, generator in generators.items()}, put)


class BatchFinder:
    """A call's batch is its own inputs, and whatever arrays have been made since the call before."""

    def __init__(self) -> None:
        self._earlier: dict[int, Any] = {}

    def look(self, inputs: Iterable[torch.Tensor]) -> Part:
        places, given = batch_places(), set(map(id, inputs))
        new = {
            path: place
            for path, place in places.items()
            if (id(place.value) in given or id(place.value) not in self._earlier)
            and values.is_data(place.value, size_of)
        }
        self._earlier = {id(place.value): place.value for place in places.values()}
        return Part(lambda: _take_values(new), lambda stored: _put_values(places, stored))


def _take_values(places: Mapping[str, Place]) -> dict[str, Any]:
    portable: dict[int, Any] = {}  # pickle then stores a tensor once, however many names it has
    for place in places.values():
        if id(place.value) not in portable:
            portable[id(place.value)] = _portable(place.value)
    return {path: portable[id(place.value)] for path, place in places.items()}


def _put_values(places: Mapping[str, Place], stored: dict[str, Any]) -> None:
    for path, value in stored.items():
        if path not in places:
            continue
        live = places[path].value
        if isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor) and live.dtype == value.dtype:
            # Every variable that is bound to it sees this. Unlike `copy_`, it spares a dataset that it is a view of.
            _local(live).data = value.to(live.device)
        else:
            values.put(places[path], value)


def _local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def _portable(thing: Any) -> Any:
    """Its tensors as plain ones. A view is copied, as pickle would store all that it is a view of."""

    def plain(tensor: torch.Tensor) -> Any:
        if torch.nn.parameter.is_lazy(tensor):
            return None
        local = _local(tensor).detach()
        is_view = local.layout == torch.strided and local.untyped_storage().nbytes() > local.nbytes
        return local.clone() if is_view else local

    return tree_map_only(torch.Tensor, plain, thing)


def _overwrite(live: Any, stored: Any) -> None:
    if stored is not None and _local(live).shape == stored.shape:
        _local(live).data.copy_(stored)


def _like(weight: Any, stored: torch.Tensor) -> Any:
    """Sharded as the weight is, if it has the shape of the weight's shard."""
    if _local(weight) is weight or stored.shape != _local(weight).shape:
        return stored
    dtensor = sys.modules["torch.distributed.tensor"].DTensor
    return dtensor(stored, weight._spec, requires_grad=False)


def _put_gradient(weight: Any, stored: tuple[bool, Any]) -> None:
    weight.requires_grad, gradient = stored
    weight.grad = None if gradient is None else _like(weight, gradient)
