"""Stands around each call of a Flax module: shows its arrays to the watcher, and goes on with what that gives back."""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ...environment import common_environment
from ...modules.interface import MOST_TENSORS, BoundarySlot, LiveShard
from ...modules.paths import owner
from ...modules.session import Session
from ...modules.values import Array, epsilon_of
from ...sites import user_site
from . import arrays

_PLAIN = (bool, int, float, str, type(None))


@dataclasses.dataclass(eq=False)
class FlaxModel:
    """A `WatchedModel`. Flax makes new modules for each call, so a model is known by its shapes."""

    modules: dict[str, dict[str, Any]]
    given: dict[str, Any]
    """The weights with which it was first called."""
    buffers: set[str]
    prefix: str
    tied: dict[str, str] = dataclasses.field(default_factory=dict)
    written: dict[str, Any] = dataclasses.field(default_factory=dict)
    """A's values, for those of the weights that differ."""

    def path(self, own: str) -> str:
        return f"{self.prefix}.{own}".strip(".")

    def weights(self) -> dict[str, LiveShard]:
        return {self.path(name): self._shard(name) for name in self.given}

    def sample(self) -> object:
        return None

    def _shard(self, name: str) -> LiveShard:
        live = self.given[name]

        def write(array: Array) -> None:
            self.written[name] = arrays.like(live, array)

        return LiveShard((0,) * live.ndim, live.shape, lambda: arrays.value_of(self.written.get(name, live)), write)


class Calls:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._models: dict[Any, FlaxModel] = {}
        self._model: FlaxModel | None = None

    @property
    def may_begin(self) -> bool:
        """True outside any model that is being watched."""
        return self._model is None and self._session.is_on and threading.current_thread() is threading.main_thread()

    def outermost(
        self,
        root: Any,
        weights: dict[str, Any],
        buffers: set[str],
        find_modules: Callable[[], Mapping[str, Any]],
        run: Callable[[dict[str, Any]], Any],
    ) -> Any:
        """Watch one call of a model. `run` makes it, and is given the weights to take in the place of its own."""
        session, key = self._session, (type(root), tuple((name, each.shape) for name, each in weights.items()))
        if not self._models:
            session.use(_describe_process, lambda: np.zeros(1, "u1"), lambda state: None)
            session.at_exit(dict)
        key = next((known for known in self._models if known == key), key)  # the watcher goes by identity
        modules = None if key in self._models else find_modules()
        with session.guard():
            session.watcher.begin(key, self._models.get(key), trains=False)
            if modules is not None and not session.watcher.has_ended:
                self._models[key] = self._new_model(modules, weights, buffers)
                session.watcher.add_model(self._models[key])
        if not session.is_on:
            return run({})
        self._model = model = self._models[key]
        try:
            return run({name: new for name, new in model.written.items() if weights[name] is model.given[name]})
        finally:
            self._model = None
            if any(isinstance(weight, jax.core.Tracer) for weight in weights.values()):
                with session.guard():
                    session.watcher.end("done")

    def call(self, path: str, module: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        session, model = self._session, self._model
        if not (model and session.is_on and session.watcher.stack):
            return function(*args, **kwargs)
        if arrays.is_abstract((args, kwargs)):
            session.note_unwatched("traced")
            return function(*args, **kwargs)
        watcher, slots = session.watcher, {}
        named = {f"argument {place + 1}": each for place, each in enumerate(args)} | kwargs
        inputs = _arrays_in(named, "input")
        with session.guard():
            values = {role: arrays.value_of(array) for role, array in inputs.items()}
            slots = watcher.enter(model.path(path), user_site() or "", _epsilon(model, path, module), values)
        args, kwargs = self._fed((args, kwargs), inputs, slots)
        outputs, slots = {}, {}
        try:
            result = function(*args, **kwargs)
            outputs = _arrays_in({"output": result}, "output")
        finally:
            if session.is_on:
                with session.guard():
                    slots = watcher.leave({role: arrays.value_of(array) for role, array in outputs.items()})
        return self._fed(result, outputs, slots)

    def _fed(self, tree: Any, found: Mapping[str, Any], slots: Mapping[str, BoundarySlot]) -> Any:
        new = {}
        with self._session.guard():
            for role in slots.keys() & found.keys():
                theirs = slots[role].replacement(functools.partial(_on_host, found[role]))
                if theirs is not None:
                    new[id(found[role])] = arrays.like(found[role], theirs)
        return jax.tree_util.tree_map(lambda leaf: new.get(id(leaf), leaf), tree, is_leaf=_is_module) if new else tree

    def _new_model(self, modules: Mapping[str, Any], weights: dict[str, Any], buffers: set[str]) -> FlaxModel:
        model = FlaxModel({}, weights, set(), f"model{len(self._models) + 1}" if self._models else "")
        model.buffers.update(map(model.path, buffers))
        for path in sorted(modules, key=bool):  # the root comes first
            model.modules[model.path(path)] = _describe(modules[path])
        return model


def _on_host(array: Any) -> Array:
    return arrays.value_of(array).array


def _is_module(thing: Any) -> bool:
    """NNX's modules and generators are trees too, but they must stay the same objects."""
    return any(base.__module__.startswith("flax.nnx") for base in type(thing).__mro__)


def _arrays_in(named: Mapping[str, Any], main: str) -> dict[str, Any]:
    """By role, each once. The first has the role `main`, since one program may name it and the other not."""
    found: dict[int, tuple[str, Any]] = {}
    for name, thing in named.items():
        for keys, leaf in jax.tree_util.tree_flatten_with_path(thing, _is_module)[0]:
            if len(found) < MOST_TENSORS and arrays.concrete(leaf) is not None:
                path = "".join(f"[{jax.tree_util.keystr((key,), simple=True)}]" for key in keys)
                found.setdefault(id(leaf), (name + path, leaf))
    ordered = sorted(found.values(), key=lambda each: each[1].ndim == 0)
    return {role if place else main: array for place, (role, array) in enumerate(ordered)}


def _epsilon(model: FlaxModel, path: str, module: Any) -> float:
    dtypes = [weight.dtype for name, weight in model.given.items() if owner(name) == path]
    dtype = getattr(module, "dtype", None)
    if isinstance(dtype, type | np.dtype):
        dtypes.append(dtype)
    if jax.default_backend() != "cpu":
        dtypes.append(jax.numpy.bfloat16 if jax.default_backend() == "tpu" else "float16")  # as matrix products round
    return max((epsilon_of(np.dtype(dtype).name) for dtype in dtypes), default=0.0)


def _describe(module: Any) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(module).items() if type(value) in _PLAIN}
    code = getattr(inspect.unwrap(type(module).__call__), "__code__", None)
    return {
        "class": type(module).__name__,
        "attributes": {name: value for name, value in attributes.items() if name[0] != "_" and name != "name"},
        "site": f"{code.co_filename}:{code.co_firstlineno}" if code else "",
    }


def _describe_process() -> dict[str, Any]:
    environment = common_environment(("jax", "flax", "numpy"))
    return {"rank": jax.process_index(), "world": jax.process_count(), "environment": environment, "forward_only": True}
