"""A module's arguments: which is the main one, and what the module wrote into them."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from .models import forward_code


def in_order(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """By name, the main one first. A collator may put the labels first, and those do not tell samples apart."""
    declared = [name for name in _parameters(module) if name in kwargs]
    named = {f"argument {position + 1}": each for position, each in enumerate(args)}
    named |= {name: kwargs[name] for name in declared} | _largest_first(kwargs)
    return {name: _largest_first(each) if isinstance(each, MutableMapping) else each for name, each in named.items()}


def hand_back(given: Sequence[Any], passed: Sequence[Any], stand_ins: Iterable[torch.Tensor]) -> None:
    """Where a module got a copy of its caller's dict, put what it wrote there into the original."""
    ours = set(map(id, stand_ins))
    for original, copy in zip(given, passed, strict=True):
        if copy is not original and isinstance(original, MutableMapping):
            for key, value in copy.items():
                if id(value) not in ours:
                    original[key] = value


def _largest_first(named: Mapping[Any, Any]) -> dict[Any, Any]:
    return dict(sorted(named.items(), key=lambda item: -item[1].numel() if isinstance(item[1], torch.Tensor) else 0))


def _parameters(module: torch.nn.Module) -> tuple[str, ...]:
    code = forward_code(module)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
