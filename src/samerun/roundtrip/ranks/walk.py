"""Finding every tensor and value of a live state, under names that no wrapper or layout changes.

Modules and optimizers are read directly. Their `state_dict()` and its hooks are part of the code under test, and
`get_optimizer_state_dict` takes a step.
"""

import random
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from samerun.core.checkpoint import KeyPath, join_key
from samerun.probe import walker
from samerun.probe.torch import random_state
from samerun.roundtrip.ranks import kinds
from samerun.roundtrip.ranks.shards import is_tensor
from samerun.roundtrip.snapshot import WRAPPED, Role

_WRAPPER_NAMES = re.compile(rf"^(?:(?:module|_orig_mod)\.)+|(?:{'|'.join(WRAPPED)})\.")
_MODULE_FIELDS = vars(nn.Module()).keys() - {"training"}
_DEEPEST = 40


class Found(NamedTuple):
    role: Role
    thing: Any
    """A tensor, an array or a built-in value."""
    owner: KeyPath = ()
    statistic: bool = False


class Walk:
    """Every tensor and value of a state, in `found`.

    `known` holds the names that parameters had in earlier walks, since a load can take them out of the model.
    """

    def __init__(self, state: Mapping[Any, Any], declared: set[Any], known: dict[int, tuple[KeyPath, Any]]) -> None:
        self.declared = declared
        self.found: dict[KeyPath, Found] = {}
        self.owners: set[KeyPath] = set()
        self.ties: dict[KeyPath, KeyPath] = {}
        self.opaque: list[KeyPath] = []
        self.names: dict[int, str] = {}
        """What the optimizers' parameters are called in their state."""
        self._known = known
        self._first_paths: dict[int, KeyPath] = {}
        """By the id of each tensor."""
        self._seen: dict[int, Any] = {}
        self._modules: set[KeyPath] = set()
        self._sharded: dict[int, Any] = {}
        self._later: list[Callable[[], None]] = []
        self._optimizers: list[tuple[Optimizer, KeyPath]] = []
        self._optimizer_paths: dict[int, KeyPath] = {}
        self._links: dict[KeyPath, Any] = {}
        """Further ways to an optimizer, such as its scheduler's."""
        self._seen[id(state)] = state
        for name, thing in _named(state).items():
            # What `step` adds at the top, such as its last loss, is not what `build` declared to be state.
            self._visit(thing, (name,), "other" if name in declared else "attribute")
        # Attributes and then optimizers come last, so that a shared thing goes by its plainest name.
        while self._later or self._optimizers:
            if self._later:
                self._later.pop(0)()
            else:
                self._optimizer(*self._optimizers.pop(0))
        for path, optimizer in self._links.items():
            if id(optimizer) in self._optimizer_paths:
                self.ties[path] = self._optimizer_paths[id(optimizer)]

    def _visit(self, thing: Any, path: KeyPath, role: Role, owner: KeyPath = ()) -> None:
        if kinds.is_value(thing):
            self._add(path, Found(role, kinds.as_value(thing), owner))
        elif is_tensor(thing):
            if role != "attribute" or id(thing) not in self._first_paths or path in self.found:
                self._tensor(path, Found(role, thing, owner))
        elif len(path) > _DEEPEST:
            self.opaque.append(path)
        elif id(thing) in self._optimizer_paths:
            self._links[path] = thing
        elif not kinds.is_stateless(thing) and id(thing) not in self._seen:
            self._seen[id(thing)] = thing
            items = None if kinds.is_stateful(thing) else kinds.items_of(thing)
            if items is None:
                self._object(thing, path, role, owner)
                return
            for name, item in _named(items).items():
                self._visit(item, (*path, name), role, owner)
            del self._seen[id(thing)]  # a container that is shared by chance is still listed under each name

    def _object(self, thing: Any, path: KeyPath, role: Role, owner: KeyPath) -> None:
        if isinstance(thing, nn.Module):
            # One that another module holds without registering it is not in that module's `state_dict()`.
            undeclared = any(path[:length] in self._modules for length in range(len(path)))
            self._module(thing, path, undeclared=undeclared, broadcast=False)
        elif isinstance(thing, Optimizer):
            self._optimizer_paths[id(thing)] = path
            self._optimizers.append((thing, path))
        elif random_state.is_generator(thing):
            state = random_state.read(thing)
            self._visit(np.array(state[1]) if isinstance(thing, random.Random) else state, path, role, owner)
        elif kinds.is_stateful(thing):
            self._stateful(thing, path, role, owner)
        elif kinds.is_record(thing):
            self._visit(walker.attributes(thing), path, role, owner)
        elif isinstance(thing, np.ndarray):
            self._visit(thing.tolist(), path, role, owner)
        elif not kinds.is_library(thing):
            self._attributes(walker.attributes(thing), path)
        elif type(thing).__module__.startswith("transformers") and role == "attribute":
            return  # every layer holds the configuration, which is slow to spell out
        else:
            text = kinds.spelled_out(thing)
            if text is not None:
                self._add(path, Found(role, text, owner))
            elif role != "attribute":
                self.opaque.append(path)

    def _stateful(self, thing: Any, path: KeyPath, role: Role, owner: KeyPath) -> None:
        """Visit an object's `state_dict()` and, unless its class is a library's, its attributes."""
        is_scheduler, is_library = isinstance(thing, LRScheduler), kinds.is_library(thing)
        if is_scheduler:
            self._links[(*path, "optimizer")] = getattr(thing, "optimizer", None)
        if is_scheduler or is_library or not _holds_optimizer(thing):
            with torch.random.fork_rng(devices=[]):  # StatefulDataLoader draws a seed when it is first asked
                declared = thing.state_dict()
            if is_scheduler and is_library:
                # It serves only torch's warnings, and starts again in a scheduler that is made with `last_epoch`.
                declared.pop("_step_count", None)
            self._visit(declared, path, "setting" if is_scheduler and role == "other" else role, owner)
        if not is_library:
            self._attributes(walker.attributes(thing), path)

    def _attributes(self, attributes: dict[str, Any], path: KeyPath) -> None:
        self._later.append(lambda: self._visit(attributes, path, "attribute"))

    def _module(self, module: Any, path: KeyPath, *, undeclared: bool, broadcast: bool) -> None:
        self._seen[id(module)] = module
        self._modules.add(path)
        parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        if parallel:
            broadcast |= getattr(module, "broadcast_buffers", True)
        else:  # `replicate` gives the module a class of its own
            broadcast |= type(module).__name__.startswith("DDP")
        wrapped = [key for key in module._modules if key in WRAPPED or (parallel and key == "module")]
        self._sharded |= kinds.sharded_originals(module)
        statistic = broadcast or isinstance(module, nn.modules.batchnorm._NormBase)
        for key, tensor in (module._parameters | module._buffers).items():
            role: Role = "parameter" if key in module._parameters else "buffer"
            role = "attribute" if undeclared or key in module._non_persistent_buffers_set else role
            if tensor is not None:
                tensor = self._sharded.get(id(tensor), tensor)
                self._tensor((*path, key), Found(role, tensor, (), statistic and key in module._buffers))
                if key in module._parameters:
                    self._add((*path, key, "requires_grad"), Found("attribute", tensor.requires_grad))
        if not wrapped:
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                self._visit(module.get_extra_state(), (*path, "_extra_state"), "other")
            own = {key: value for key, value in vars(module).items() if key not in _MODULE_FIELDS and key[:2] != "__"}
            self._attributes(own, path)
        for key, child in module._modules.items():
            if child is not None:
                child_path = path if key in wrapped else (*path, key)
                self._module(child, child_path, undeclared=undeclared, broadcast=broadcast)

    def _optimizer(self, optimizer: Any, path: KeyPath) -> None:
        self._name_parameters(optimizer, path)
        local = kinds.local_optimizer(optimizer)
        for parameter in kinds.parameters_of(local):
            if _has_data(parameter):
                self.owners.add((*path, "state", self.names[id(parameter)]))
        for key, slots in getattr(local, "state", {}).items():
            owner = (*path, "state", self.names.get(id(key), "?") if is_tensor(key) else str(key))
            self._visit(slots, owner, "optimizer", owner)
        for index, group in enumerate(getattr(optimizer, "param_groups", [])):
            settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            self._visit(settings, (*path, "param_groups", index), "setting")
        if not kinds.is_library(optimizer):
            own = walker.attributes(optimizer)
            self._attributes({key: own[key] for key in own if key not in ("state", "param_groups", "defaults")}, path)

    def _name_parameters(self, optimizer: Any, path: KeyPath) -> None:
        """With one model, names are as in that model. With more, they begin with the model's own key."""
        parameters = kinds.parameters_of(optimizer)
        known_paths = [self._known[id(each)][0] if id(each) in self._known else () for each in parameters]
        models = {self._outermost_module(known_path) for known_path in known_paths if known_path}
        skip = len(models.pop()) if len(models) == 1 else 0
        for index, (parameter, known_path) in enumerate(zip(parameters, known_paths, strict=True)):
            name = self.names[id(parameter)] = join_key(known_path[skip:]) or str(index)
            if id(parameter) in self._first_paths:
                self.ties[(*path, "params", name)] = self._first_paths[id(parameter)]
            elif not known_path:
                self._tensor((*path, "params", name), Found("attribute", parameter), remember=False)

    def _outermost_module(self, path: KeyPath) -> KeyPath:
        prefixes = (path[:length] for length in range(len(path)))
        return next((prefix for prefix in prefixes if prefix in self._modules), ())

    def _tensor(self, path: KeyPath, found: Found, *, remember: bool = True) -> None:
        tensor = found.thing
        if hasattr(tensor, "__tensor_flatten__") and not type(tensor).__module__.startswith("torch.distributed"):
            for name in tensor.__tensor_flatten__()[0]:  # a quantised weight is its codes and its scales
                self._tensor((*path, name), found._replace(thing=getattr(tensor, name)))
        elif isinstance(tensor, torch.Tensor) and (nn.parameter.is_lazy(tensor) or tensor.is_meta):
            self._add(path, found._replace(thing="<a tensor with no values yet>"))
        else:
            self._add(path, found)
        first = self._first_paths.setdefault(id(tensor), path)
        if first != path and found.role in ("parameter", "optimizer"):
            self.ties[path] = first
        if remember and first == path and found.role != "optimizer":
            self._known[id(tensor)] = path, tensor

    def _add(self, path: KeyPath, found: Found) -> None:
        # An attribute that `state_dict()` also lists is declared state, and its live value is the one that counts.
        listed = self.found.get(path)
        if listed and found.role == "attribute":
            found = listed._replace(thing=found.thing)
        self.found[path] = found


def _has_data(parameter: torch.Tensor) -> bool:
    """False for the empty parameter, with no state, that FSDP1 leaves on a rank that holds no part of it."""
    return nn.parameter.is_lazy(parameter) or bool(parameter.numel())


def _named(items: Mapping[Any, Any]) -> dict[Any, Any]:
    """The items under plain keys, without the prefixes that wrappers give parameter names in some layouts."""
    named = {_plain_key(key, index): item for index, (key, item) in enumerate(items.items())}
    plain = {_WRAPPER_NAMES.sub("", key) if isinstance(key, str) else key: item for key, item in named.items()}
    return plain if len(plain) == len(named) else named


def _plain_key(key: Any, index: int) -> Any:
    if kinds.is_value(key):
        return kinds.as_value(key)
    text = None if is_tensor(key) else kinds.spelled_out(key)
    return text or f"#{index}"


def _holds_optimizer(thing: Any, depth: int = 3) -> bool:
    """True if an optimizer is within reach. Its holder's `state_dict()` may then take a step, so is not called."""
    if isinstance(thing, Optimizer):
        return True
    if not depth or kinds.is_value(thing) or is_tensor(thing) or kinds.is_stateless(thing):
        return False
    members = kinds.items_of(thing) or ({} if kinds.is_library(thing) else walker.attributes(thing))
    return any(_holds_optimizer(member, depth - 1) for member in members.values())
