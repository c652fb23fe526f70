"""Telling apart the things that a state can hold."""

import collections
import dataclasses
import enum
import functools
import inspect
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

_LIBRARIES = {"torch", "torchdata", "transformers", "accelerate", "numpy", *sys.stdlib_module_names}
_STATELESS = (type, types.ModuleType, functools.partial, DeviceMesh, dist.ProcessGroup)
_BUILT_IN: tuple[type[Any], ...] = (bool, int, float, complex, str, bytes)
CASE_MODULE_MARK = "__samerun_case__"


def is_value(thing: object) -> bool:
    return thing is None or isinstance(thing, (*_BUILT_IN, np.generic, enum.Enum))


def as_value(thing: Any) -> Any:
    """A value of a built-in type, which the caller can unpickle without the user's code."""
    if isinstance(thing, enum.Enum):
        return repr(thing)
    thing = thing.item() if isinstance(thing, np.generic) else thing
    if thing is None:
        return None
    kind = next((kind for kind in _BUILT_IN if isinstance(thing, kind)), repr)
    return kind(thing)


def spelled_out(thing: object) -> str | None:
    """Text that stands for a set, a path, a date, a dtype and the like."""
    if isinstance(thing, set | frozenset):
        return "{" + ", ".join(sorted(map(repr, thing))) + "}"
    text = repr(thing)
    return None if " at 0x" in text or text.startswith("<") else text


def is_stateless(thing: object) -> bool:
    return isinstance(thing, _STATELESS) or inspect.isroutine(thing)


def is_stateful(thing: object) -> bool:
    return callable(getattr(type(thing), "state_dict", None))


def is_library(thing: object) -> bool:
    """True if its class is a known library's: its `state_dict()` is trusted, and its attributes are not read."""
    name = type(thing).__module__
    return name.partition(".")[0] in _LIBRARIES and not hasattr(sys.modules.get(name), CASE_MODULE_MARK)


def is_record(thing: object) -> bool:
    """Whether it is only a bundle of fields, as a dict is."""
    return dataclasses.is_dataclass(thing) or type(thing).__name__ in ("SimpleNamespace", "Namespace")


def items_of(thing: object) -> dict[Any, Any] | None:
    if isinstance(thing, Mapping):
        return dict(thing)
    return dict(enumerate(thing)) if isinstance(thing, list | tuple | collections.deque) else None


def local_optimizer(optimizer: Any) -> Any:
    """The optimizer that holds this rank's state: itself, or the one inside a ZeroRedundancyOptimizer."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, torch.optim.Optimizer) else optimizer


def parameters_of(optimizer: Any) -> list[Any]:
    """In the order in which `state_dict()` numbers them."""
    parameters = []
    for group in getattr(optimizer, "param_groups", []):
        parameters += group["params"]
    return parameters


def sharded_originals(module: Any) -> dict[int, Any]:
    """FSDP2's real parameters, by the id of the gathered stand-in that a module may show after a forward pass."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return {}
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    originals = {}
    for group in groups:
        for parameter in getattr(group, "fsdp_params", ()):
            for name in ("_unsharded_param", "_sharded_post_forward_param"):
                stand_in = getattr(parameter, name, None)
                if stand_in is not None:
                    originals[id(stand_in)] = parameter.sharded_param
    return originals
