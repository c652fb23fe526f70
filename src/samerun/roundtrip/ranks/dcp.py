"""The save and load of a case that has none: `torch.distributed.checkpoint`, under the keys of `get_state_dict`."""

import copy
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.tensor import DTensor, Replicate, empty
from torch.optim import Optimizer

from samerun.core.checkpoint import KeyPath, join_key
from samerun.probe import walker
from samerun.probe.torch import random_state
from samerun.roundtrip.ranks import kinds
from samerun.roundtrip.ranks.shards import is_tensor
from samerun.roundtrip.ranks.walk import Walk

_KEYS = "__keys__"
_ON_DEVICE = "__on_device__"
_ABSENT = object()


@dataclass
class _Whole:
    """Keeps DCP from flattening a container, which would turn its keys into strings, or drop it if it is empty."""

    thing: Any


def save(state: Any, path: Path, walk: Walk, constants: Mapping[KeyPath, Any], place: str, device: str) -> None:
    """`constants` are the plain values that training has not changed, such as the rank and its device.

    Only the rank in the same `place` of the same layout gets them back. `device` is the ranks' device type.
    """
    tree = _Tree(walk, constants)
    # A fresh state has nothing to load an object into if `step` made it, as it may an iterator.
    state = {name: thing for name, thing in state.items() if name in walk.declared or _is_data(thing)}
    packed = _packed({**tree.extract(state, ()), place: _Whole(tree.left_out)})
    on_device = [join_key(where) for where, leaf in _leaves(packed, ()) if _lies_on(leaf, device)]
    packed[_ON_DEVICE] = {place: _Whole(on_device)}
    # Where copies differ, rank 0's is the one that DDP goes on with.
    state_dict_saver.save(packed, checkpoint_id=path, planner=DefaultSavePlanner(dedup_save_to_lowest_rank=True))


def load(state: Any, path: Path, walk: Walk, place: str, device: str) -> None:
    """Load every key of the checkpoint into `state`. A fresh optimizer has no state, so it cannot name the keys."""
    tree = _Tree(walk, {})
    current = {join_key(where): leaf for where, leaf in _leaves(tree.extract(state, ()), ())}
    metadata = FileSystemReader(path).read_metadata()
    flat: dict[str, Any] = dict.fromkeys(metadata.state_dict_metadata)
    for key, stored in metadata.state_dict_metadata.items():
        if isinstance(stored, TensorStorageMetadata):
            related = [tree.parameters.get(step) for step in metadata.planner_data[key][-2:]]
            flat[key] = _empty_for(stored, [current.get(key), *related])
    state_dict_loader.load(flat, checkpoint_id=path)
    on_device = set()
    for key in list(flat):
        if metadata.planner_data[key][0] == _ON_DEVICE:
            on_device.update(flat.pop(key).thing)
    nested: dict[Any, Any] = {}
    for key, leaf in flat.items():
        # A tensor that only `step` makes had none in the fresh state to take its device from.
        if key in on_device and not _lies_on(leaf, device):
            leaf = leaf.to(device)
        *parents, last = metadata.planner_data[key]
        node = nested
        for step in parents:
            node = node.setdefault(step, {})
        node[last] = leaf
    _Tree(walk, _unpacked(nested.pop(place, {}))).restore(state, _unpacked(nested), ())


class _Tree:
    """Turns live things into nested dicts, and back."""

    def __init__(self, walk: Walk, constants: Mapping[KeyPath, Any]) -> None:
        self.left_out: dict[KeyPath, Any] = {}
        self.parameters: dict[str, Any] = {}
        self._names, self._constants = walk.names, constants
        self._seen: set[int] = set()

    def extract(self, thing: Any, path: KeyPath) -> Any:
        if path in self._constants and not is_tensor(thing) and not kinds.is_stateful(thing):
            self.left_out[path] = thing
            return _ABSENT
        if kinds.is_value(thing) or is_tensor(thing):
            return thing
        if not self._is_new(thing):
            return _ABSENT
        if isinstance(thing, nn.Module):
            return get_model_state_dict(thing) if thing.state_dict() else _ABSENT
        if isinstance(thing, Optimizer) and hasattr(thing, "param_groups"):
            return self._by_name(thing)
        if kinds.is_stateful(thing):
            return thing.state_dict()
        if random_state.is_generator(thing):
            return random_state.read(thing)
        members = _members(thing)
        if members is None:
            return thing if kinds.items_of(thing) is not None or kinds.spelled_out(thing) else _ABSENT
        parts = {name: self.extract(member, (*path, name)) for name, member in members.items()}
        return {name: part for name, part in parts.items() if part is not _ABSENT}

    def restore(self, thing: Any, saved: Any, path: KeyPath) -> Any:
        """Load into `thing`, or return what is to take its place."""
        if saved is _ABSENT:
            return self._constants.get(path, thing)
        if kinds.is_value(thing) or thing is _ABSENT:
            return saved
        if not (is_tensor(thing) or self._is_new(thing)):
            return thing
        if is_tensor(thing):
            if not is_tensor(saved) or thing.shape != saved.shape:
                return saved
            _copy_into(thing, saved)
        elif isinstance(thing, nn.Module):
            set_model_state_dict(thing, saved)
        elif isinstance(thing, Optimizer) and hasattr(thing, "param_groups"):
            self._load_by_name(thing, saved)
        elif kinds.is_stateful(thing):
            thing.load_state_dict(saved)
        elif random_state.is_generator(thing):
            random_state.write(thing, saved)
        else:
            members = _members(thing)
            if members is None:
                return saved
            self._restore_members(thing, members, kinds.items_of(saved) or {}, path)
        return thing

    def _restore_members(self, thing: Any, members: dict[Any, Any], saved: dict[Any, Any], path: KeyPath) -> None:
        for name in members | saved:
            member = members.get(name, _ABSENT)
            restored = self.restore(member, saved.get(name, _ABSENT), (*path, name))
            if restored is not member:
                _put(thing, name, restored)

    def _is_new(self, thing: Any) -> bool:
        new = not kinds.is_stateless(thing) and id(thing) not in self._seen
        if _members(thing) is not None or kinds.is_stateful(thing):
            self._seen.add(id(thing))
        return new

    def _by_name(self, optimizer: Any) -> dict[str, Any]:
        """Its `state_dict()`, with the parameters' names in place of their numbers."""
        local = kinds.local_optimizer(optimizer)
        names = {}
        for index, parameter in enumerate(kinds.parameters_of(local)):
            names[index] = self._names[id(parameter)]
            self.parameters[names[index]] = parameter
        groups = []
        for group in optimizer.param_groups:
            groups.append({**group, "params": [self._names[id(parameter)] for parameter in group["params"]]})
        own: dict[str, Any] = local.state_dict()
        state = {names.get(index, index): slots for index, slots in own["state"].items()}
        return {**own, "state": state, "param_groups": groups}

    def _load_by_name(self, optimizer: Any, saved: dict[str, Any]) -> None:
        local = kinds.local_optimizer(optimizer)
        names = [self._names[id(parameter)] for parameter in kinds.parameters_of(local)]
        state = {index: saved["state"][name] for index, name in enumerate(names) if name in saved.get("state", ())}
        groups = zip(saved["param_groups"], local.state_dict()["param_groups"], strict=True)
        settings = [{**group, "params": own["params"]} for group, own in groups]
        local.load_state_dict({**saved, "state": state, "param_groups": settings})
        for group, own in zip(optimizer.param_groups, local.param_groups, strict=True):
            group.update({key: value for key, value in own.items() if key != "params"})


def _members(thing: Any) -> dict[Any, Any] | None:
    """The parts of a dict or object, or of a list of live things. A list of data is stored whole."""
    items = kinds.items_of(thing)
    if items is None:
        return walker.attributes(thing) if kinds.is_record(thing) or not kinds.is_library(thing) else None
    return items if isinstance(thing, MutableMapping) or not _is_data(thing) else None


def _lies_on(thing: Any, device: str) -> bool:
    return isinstance(thing, torch.Tensor) and thing.device.type == device


def _is_data(thing: Any) -> bool:
    return all(kinds.is_value(leaf) or is_tensor(leaf) for _, leaf in _leaves(thing, ()))


def _copy_into(target: Any, saved: Any) -> None:
    if isinstance(target, torch.Tensor):
        with torch.no_grad():
            target.copy_(saved)
    else:
        target[...] = saved


def _put(thing: Any, name: Any, part: Any) -> None:
    if isinstance(thing, list) and name == len(thing):
        thing.append(part)
    elif isinstance(thing, MutableMapping | list):
        thing[name] = part
    elif not isinstance(thing, tuple):
        object.__setattr__(thing, name, part)


def _leaves(thing: Any, path: KeyPath) -> list[tuple[KeyPath, Any]]:
    items = kinds.items_of(thing)
    if items is None:
        return [(path, thing)]
    leaves = []
    for name, item in items.items():
        leaves += _leaves(item, (*path, name))
    return leaves


def _packed(thing: Any) -> Any:
    """The same data, in containers that DCP gives back unchanged. `_unpacked` undoes it."""
    items = kinds.items_of(thing)
    if items is None:
        return thing
    has_text_keys = all(isinstance(key, str) for key in items)
    survives_flattening = bool(items) and (type(thing) is list or (type(thing) is dict and has_text_keys))
    has_tensors = any(isinstance(leaf, torch.Tensor) for _, leaf in _leaves(thing, ()))
    if not survives_flattening and not has_tensors:
        return thing if isinstance(thing, tuple) else _Whole(copy.copy(thing))
    if not isinstance(thing, Mapping):
        return [_packed(item) for item in thing]
    packed = {str(key): _packed(item) for key, item in items.items()}
    return packed if has_text_keys else {**packed, _KEYS: _Whole(list(items))}


def _unpacked(node: Any) -> Any:
    if isinstance(node, _Whole):
        return node.thing
    if isinstance(node, list):
        return [_unpacked(item) for item in node]
    if not isinstance(node, dict):
        return node
    if node and all(isinstance(step, int) for step in node):
        return [_unpacked(node[index]) for index in sorted(node)]
    keys = node[_KEYS].thing if _KEYS in node else node
    return {key: _unpacked(node[str(key)]) for key in keys}


def _empty_for(stored: Any, related: list[Any]) -> torch.Tensor:
    """An empty tensor to load into, with the device and sharding of the first `related` tensor that fits."""
    size, dtype = stored.size, stored.properties.dtype
    for like in related:
        if nn.parameter.is_lazy(like):
            continue
        if isinstance(like, torch.Tensor) and like.shape == size:
            return torch.empty_like(like.detach(), dtype=dtype)
        if isinstance(like, DTensor) and like.ndim == len(size):  # Adafactor's row and column sums
            cut = [p if p.is_replicate() or size[p.dim] > 1 else Replicate() for p in like.placements]  # type: ignore[attr-defined]
            return empty(size, dtype=dtype, device_mesh=like.device_mesh, placements=cut)
    return torch.empty(size, dtype=dtype)
