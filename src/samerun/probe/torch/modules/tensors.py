"""Between torch's tensors and the host's arrays, and finding the tensors in a module's arguments and results."""

import copy
import dataclasses
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from ...modules.interface import MOST_TENSORS, LiveShard
from ...modules.values import DTYPES, Array, HostTensor

_DTYPES = {getattr(torch, name): name for name in DTYPES}
_DEEPEST = 3


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def is_readable(tensor: Any) -> bool:
    """True for a dense tensor with elements. One whose ranks each hold a term of a sum has no value of its own."""
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor) or tensor.dtype not in _DTYPES:
        return False
    if is_dtensor(tensor):
        return not any(placement.is_partial() for placement in tensor.placements)  # type: ignore[attr-defined]
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta and tensor.numel() > 0


def local(tensor: Any) -> torch.Tensor:
    """This rank's part, outside autograd, and sharing the tensor's memory."""
    part = tensor._local_tensor if is_dtensor(tensor) else tensor
    if hasattr(part, "trigger_wait"):  # the result of a collective that may still be running
        part = part.trigger_wait()
    return part.detach()  # type: ignore[no-any-return]


def value_of(tensor: torch.Tensor) -> HostTensor:
    part = local(tensor).cpu()
    array = (part.float() if part.dtype == torch.bfloat16 else part).numpy(force=True)
    return HostTensor(array, _DTYPES[tensor.dtype], tensor.requires_grad)


def write(tensor: torch.Tensor, array: Array) -> None:
    """In place. Autograd does not notice, so a graph that holds the tensor stays usable."""
    part = local(tensor)
    if part.is_cpu and part.dtype == torch.float32 and part.is_contiguous():
        np.copyto(part.numpy(), array)  # torch would want a writable copy of the recording first
        return
    with torch.inference_mode(tensor.is_inference()):
        part.data.copy_(torch.from_numpy(np.require(array, requirements="W")))


def copy_with(tensor: torch.Tensor, array: Array | None) -> torch.Tensor:
    result = tensor.clone()
    if array is not None:
        write(result, array)
    return result


def shard_of(tensor: Any) -> LiveShard:
    start = (0,) * tensor.dim()
    if is_dtensor(tensor):
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

        _, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
        start = tuple(offset) if local(tensor).numel() else start
    return LiveShard(start, tuple(tensor.shape), lambda: value_of(tensor), lambda array: write(tensor, array))


def tensors_in(named: Mapping[str, Any], main: str, *, containers: bool) -> dict[str, torch.Tensor]:
    """By role, each once. The first has the role `main`, since one program may name it and the other not.

    Without `containers` only tuples are entered: a module may append to a list that it is given.
    """
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, thing in named.items():
        for role, tensor in _walk(thing, name, containers, _DEEPEST):
            if len(found) < MOST_TENSORS:
                found.setdefault(id(tensor), (role, tensor))
    ordered = sorted(found.values(), key=lambda each: each[1].dim() == 0)
    return {role if position else main: tensor for position, (role, tensor) in enumerate(ordered)}


def replaced(thing: Any, new: Mapping[int, torch.Tensor], *, containers: bool, depth: int = _DEEPEST) -> Any:
    """With the tensors of these ids replaced. Containers that hold none of them stay the same objects."""
    if isinstance(thing, torch.Tensor):
        return new.get(id(thing), thing)
    members = _members(thing, containers) if depth else {}
    changed = {key: replaced(member, new, containers=containers, depth=depth - 1) for key, member in members.items()}
    if all(changed[key] is member for key, member in members.items()):
        return thing
    if isinstance(thing, tuple):
        return type(thing)(*changed.values()) if hasattr(thing, "_fields") else type(thing)(tuple(changed.values()))
    result = copy.copy(thing)
    for key, member in changed.items():
        if isinstance(thing, list | MutableMapping):
            result[key] = member
        else:
            object.__setattr__(result, key, member)
    return result


def _walk(thing: Any, role: str, containers: bool, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    if is_readable(thing):
        if not isinstance(thing, torch.nn.Parameter):
            yield role, thing
    elif depth:
        for key, member in _members(thing, containers).items():
            yield from _walk(member, f"{role}[{key}]", containers, depth - 1)


def _members(thing: Any, containers: bool) -> dict[Any, Any]:
    if isinstance(thing, tuple) or (containers and isinstance(thing, list) and len(thing) <= MOST_TENSORS):
        return dict(enumerate(thing))
    if containers and isinstance(thing, MutableMapping):
        return dict(thing.items())
    if containers and dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        return {field.name: getattr(thing, field.name, None) for field in dataclasses.fields(thing)}
    return {}
