"""Finding the process's models, whether or not an optimizer holds them, and naming their tensors."""

import functools
import gc
import inspect
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as hooks

from ..patching import wrap
from . import keras

# Wrappers and compilers' graphs hold the user's modules, but a name must not depend on them.
_MACHINERY = ("torch.nn.parallel", "torch._dynamo", "torch._functorch", "torch._inductor", "torch.fx")

_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def track_modules() -> None:
    def track(module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            _modules[id(module)] = module

    def restore(original: Callable[..., None], module: nn.Module, state: Any) -> None:
        original(module, state)
        track(module)

    hooks.register_module_module_registration_hook(track)
    hooks.register_module_parameter_registration_hook(track)
    hooks.register_module_buffer_registration_hook(track)
    wrap(nn.Module, "__setstate__", restore)  # copies and unpickled modules register nothing


def buffers_of(module: nn.Module) -> Iterator[tuple[tuple[int, str], torch.Tensor]]:
    """Each buffer by its owner's id and its own name."""
    if keras.is_layer(module) and module is keras.running_model():
        yield from (((id(module), name), buffer) for name, buffer in keras.buffers(module).items())
    for owner in module.modules():
        for name, buffer in owner._buffers.items():
            if buffer is not None:
                # A cache that grows on demand may rightly have another size after a restart.
                cache = name in owner._non_persistent_buffers_set and buffer.dim() > 0
                yield (id(owner), f"{name}{list(buffer.shape)}" if cache else name), buffer


def minds_mode(module: nn.Module) -> bool:
    """Whether its code may act on `training`. Dropout at a rate of 0 does not."""
    own = vars(module)
    is_off = type(module).__module__.startswith("torch.nn") and 0 in (own.get("p"), own.get("dropout"))
    kind: type = type(module)
    return not is_off and _mentions_mode(kind)


@functools.cache
def _mentions_mode(kind: type) -> bool:
    methods = [method for base in kind.__mro__ if base is not nn.Module for method in vars(base).values()]
    functions = [inspect.unwrap(method) for method in methods if isinstance(method, types.FunctionType)]
    return any("training" in getattr(getattr(f, "__code__", None), "co_names", ()) for f in functions)


class Models:
    """A view of this moment. A name is `Class.path`, with `Class#2` for the second model of a class."""

    def __init__(self, rank: int, previous: "list[int]") -> None:
        model = keras.running_model()
        roots = _roots(model)
        if [id(root) for root in roots] != previous and len({type(root) for root in roots}) < len(roots):
            del roots
            gc.collect()  # a dead model that waits for the collector would take a live one's number
            roots = _roots(model)
        self.roots = roots
        self.weights: dict[str, torch.Tensor] = {}
        self.modules: dict[str, nn.Module] = {}
        self.ties: dict[str, str] = {}
        self.evaluating: list[str] = []
        self._names: dict[int, str] = {}
        seen: Counter[str] = Counter()
        for root in roots:
            if root is model:
                self.weights |= keras.weights(model)
                self._names |= {id(model): "model"} | {id(weight): name for name, weight in self.weights.items()}
                continue
            kind = type(root).__name__
            seen[kind] += 1
            self._add(root, kind if seen[kind] == 1 else f"{kind}#{seen[kind]}")
        self._overwritten = _broadcast_to(rank)

    def name(self, thing: Any) -> str | None:
        return self._names.get(id(thing))

    def label(self, module: nn.Module) -> str:
        while _is_machinery(module) and (inner := next(module.children(), None)) is not None:
            module = inner
        return self.name(module) or type(module).__name__

    def named_buffers(self, buffers: dict[tuple[int, str], Any]) -> dict[str, Any]:
        return {
            f"{self._names[owner]}.{name}": buffer
            for (owner, name), buffer in buffers.items()
            if owner in self._names and owner not in self._overwritten
        }

    def _add(self, root: nn.Module, prefix: str) -> None:
        for path, module in root.named_modules(prefix=prefix):
            path = path.replace("._orig_mod", "")
            self._names.setdefault(id(module), path)
            self.modules[path] = module
            if not module.training:
                self.evaluating.append(path)
            for attribute, weight in module._parameters.items():
                if weight is not None:
                    name = f"{path}.{attribute}"
                    if (first := self._names.setdefault(id(weight), name)) == name:
                        self.weights[name] = weight
                    elif first.startswith(f"{prefix}."):
                        self.ties[name] = first


def _is_machinery(module: nn.Module) -> bool:
    return type(module).__module__.startswith(_MACHINERY)


def _roots(keras_model: Any) -> list[nn.Module]:
    """Each layer of a Keras model would be a root, so the model that is being fitted stands for all."""
    modules = [module for module in _modules.values() if not _is_machinery(module)]
    children = set()
    for module in modules:
        for child in module._modules.values():
            children.add(id(child))
            if child is not None and _is_machinery(child):
                children.update(map(id, child.modules()))
    roots = [module for module in modules if id(module) not in children]
    roots = [root for root in roots if any(part._parameters or part._buffers for part in root.modules())]
    return roots if keras_model is None else [keras_model, *(root for root in roots if not keras.is_layer(root))]


def replicated() -> set[int]:
    """The ids of the weights of which DDP keeps the same copy on every rank."""
    found: set[int] = set()
    for wrapper in _wrappers():
        if wrapper.process_group.size() == torch.distributed.get_world_size():
            found.update(map(id, wrapper._module_parameters))
    return found


def _wrappers() -> list[Any]:
    return [module for module in _modules.values() if isinstance(module, nn.parallel.DistributedDataParallel)]


def _broadcast_to(rank: int) -> set[int]:
    """The modules whose buffers DDP overwrites with rank 0's before they are used."""
    syncing = [wrapper for wrapper in _wrappers() if rank and getattr(wrapper, "broadcast_buffers", False)]
    return {id(module) for wrapper in syncing for module in wrapper.modules()}
