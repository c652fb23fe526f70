"""The trees of modules in a program, and the path of each module and weight."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from types import CodeType
from typing import Any

import torch

from ...modules.interface import LiveShard
from ...patching import wrap_until
from .tensors import is_readable, local, shard_of

# Under these names DDP, torch.compile, activation checkpointing, FSDP and Fabric hold the module that they wrap.
_WRAPPED = frozenset(
    ["module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module", "_original_module"]
)
_PLAIN = (bool, int, float, str, type(None))
_SAMPLED_WEIGHTS = 8


class TorchModel:
    """A `WatchedModel`."""

    def __init__(self, root: torch.nn.Module, prefix: str) -> None:
        self._root = root
        self._prefix = prefix
        self.paths: dict[int, str] = {}
        """By the id of each module that is no wrapper."""
        self.modules: dict[str, dict[str, Any]] = {}
        self.buffers: set[str] = set()
        self.tied: dict[str, str] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        for path, module in _walk(root, prefix, set()):
            self.paths.setdefault(id(module), path)
            self.modules[path] = {
                "class": type(module).__name__,
                "attributes": _attributes(module),
                "site": _site(module),
            }
        self.weights()

    def weights(self) -> dict[str, LiveShard]:
        """By key. They are looked up anew, since a cast or an update by hand replaces the tensors."""
        self.tensors = {}
        first_names: dict[int, str] = {}
        for path, module in _walk(self._root, self._prefix, set()):
            unsaved = getattr(module, "_non_persistent_buffers_set", ())
            kept = {name: each for name, each in module._buffers.items() if name not in unsaved}
            for name, tensor in (*module._parameters.items(), *kept.items()):
                if tensor is None or not is_readable(tensor):
                    continue
                key = f"{path}.{name}".lstrip(".")
                self.tensors[key] = tensor
                if name in kept:
                    self.buffers.add(key)
                if first_names.setdefault(id(tensor), key) != key:
                    self.tied[key] = first_names[id(tensor)]
        return {key: shard_of(tensor) for key, tensor in self.tensors.items()}

    def sample(self) -> object:
        trained = [tensor for tensor in self.tensors.values() if tensor.requires_grad][-_SAMPLED_WEIGHTS:]
        return [repr(local(tensor).reshape(-1)[:256].tolist()) for tensor in trained]


class KnownModels:
    def __init__(self, given: torch.nn.Module | None = None) -> None:
        self._given = given
        self.trees: list[TorchModel] = []
        self._living: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._known: dict[int, torch.nn.Module] = {}
        self.has_optimizer = False
        self.updated: set[str] = set()
        """The weights for which an optimizer has had a gradient."""

    def track(self, undo: ExitStack) -> None:
        """Note each module that is made from now on, so that the first one called leads to its whole model."""

        def made(original: Callable[..., None], module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            self._living[id(module)] = module

        def made_optimizer(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            self.has_optimizer = True

        wrap_until(undo, torch.optim.Optimizer, "__init__", made_optimizer)
        wrap_until(undo, torch.nn.Module, "__init__", made)
        wrap_until(undo, torch.nn.Module, "__setstate__", made)

    def path(self, module: torch.nn.Module) -> str | None:
        """None for a wrapper, and for a module in no known model."""
        return next((tree.paths[id(module)] for tree in self.trees if id(module) in tree.paths), None)

    def is_frozen(self, module: torch.nn.Module) -> bool:
        """True for a part of a model if an optimizer has updated weights, and none of that part's."""
        path = self.path(module)
        return bool(path and self.updated) and not any(name.startswith(f"{path}.") for name in self.updated)

    def tree_of(self, module: torch.nn.Module) -> TorchModel | None:
        while _is_wrapper(module):
            module = _children(module)[0]
        return next((tree for tree in self.trees if id(module) in tree.paths), None)

    def root_of(self, module: torch.nn.Module) -> torch.nn.Module | None:
        """The top of its tree. None if that has no weights, as a loss or a transform of the data has not."""
        parents = _parents(self._living.values())
        visited = set()
        while id(module) in parents and id(module) not in visited and id(parents[id(module)]) not in self._known:
            visited.add(id(module))
            module = parents[id(module)]
        has_weights = next(module.parameters(), None) is not None
        return module if has_weights or module is self._given else None

    def never_called(self) -> list[str]:
        """The classes of the models that exist but are not known, as an average of the weights may be."""
        others = [module for module in list(self._living.values()) if id(module) not in self._known]
        parents = _parents(others)
        roots = [module for module in others if id(module) not in parents]
        weights = {id(tensor) for _, tensor in self.tensors()}
        return [type(root).__name__ for root in roots if not weights.issuperset(map(id, root.parameters()))]

    def add(self, root: torch.nn.Module, index: int) -> TorchModel:
        self._known |= {id(module): module for module in root.modules()}
        self.trees.append(TorchModel(root, f"model{index + 1}" if index else ""))
        return self.trees[-1]

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return itertools.chain.from_iterable(tree.tensors.items() for tree in self.trees)


def forward_code(module: torch.nn.Module) -> CodeType | None:
    """None if it is not written in Python."""
    return getattr(inspect.unwrap(inspect.getattr_static(type(module), "forward")), "__code__", None)


def _children(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [child for child in vars(module).get("_modules", {}).values() if child is not None]


def _parents(modules: Iterable[torch.nn.Module]) -> dict[int, torch.nn.Module]:
    """By the id of each child of these modules."""
    parents = {}
    for parent in list(modules):
        parents.update({id(child): parent for child in _children(parent)})
    return parents


def _is_wrapper(module: torch.nn.Module) -> bool:
    children = list(module._modules.keys())  # TorchScript's is no dict
    return bool(children) and _WRAPPED.issuperset(children) and not module._parameters


def _walk(module: torch.nn.Module, path: str, above: set[int]) -> Iterator[tuple[str, torch.nn.Module]]:
    if id(module) in above:
        return
    above = above | {id(module)}
    if _is_wrapper(module):
        yield from _walk(_children(module)[0], path, above)
        return
    yield path, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{path}.{name}".lstrip("."), above)


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    found = {}
    for name, value in vars(module).items():
        items = value if type(value) is tuple else (value,)
        if not name.startswith("_") and all(type(item) in _PLAIN for item in items):
            found[name] = value
    return found


def _site(module: torch.nn.Module) -> str:
    code = forward_code(module)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
