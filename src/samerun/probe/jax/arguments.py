"""One call's arguments as a flat list, and a name for each: its path in the tree that the job itself passed."""

import inspect
from collections import deque
from collections.abc import Collection, Sequence
from types import FrameType
from typing import Any

import jax
import numpy as np

from .. import keras
from ..sites import is_users, stack
from . import trees
from .trees import Path


class Arguments:
    """An experiment replaces some of the `leaves`. `static` are the places and names that JAX does not flatten."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], static: Collection[int | str] = ()) -> None:
        self._args, self._kwargs = args, kwargs
        self._static = {key % len(args) if isinstance(key, int) and key < 0 and args else key for key in static}
        positional = tuple(None if place in self._static else value for place, value in enumerate(args))
        self._tree = positional, {name: value for name, value in kwargs.items() if name not in self._static}
        self.leaves, self._structure = jax.tree_util.tree_flatten(self._tree)
        self._replaced = False

    def signature(self) -> Any:
        """Calls with equal signatures run the same jaxpr."""
        given = dict(enumerate(self._args)) | self._kwargs
        static = tuple((key, value) for key, value in given.items() if key in self._static)
        kinds = tuple((getattr(leaf, "shape", None), getattr(leaf, "dtype", type(leaf))) for leaf in self.leaves)
        return self._structure, static, kinds

    def replace(self, place: int, leaf: Any) -> None:
        self.leaves[place], self._replaced = leaf, True

    def pass_to(self, function: Any) -> Any:
        if not self._replaced:
            return function(*self._args, **self._kwargs)
        positional, keywords = jax.tree_util.tree_unflatten(self._structure, self.leaves)
        args = [self._args[place] if place in self._static else value for place, value in enumerate(positional)]
        return function(*args, **self._kwargs | keywords)

    def paths(self, parameters: list[str]) -> list[Path]:
        """Each starts with the name of one of the function's `parameters`, and no two are the same."""
        paths = _paths(parameters, *self._tree)[0]
        if model := keras.running_model():
            paths = _keras_paths(model, paths)
        elif wrapper := _wrapper():
            outer = wrapper.f_locals
            called = parameters_of(outer.get("self", outer.get("fun"))) or parameters
            paths = _translated(paths, self.leaves, *_paths(called, outer["args"], outer.get("kwargs", {})))
        if len(set(paths)) < len(paths):
            return [(*path, str(place)) for place, path in enumerate(paths)]
        return paths


def parameters_of(function: Any) -> list[str]:
    """The names of those that take an argument by its place."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]


def _paths(parameters: list[str], args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Path], list[Any]]:
    names = [parameters[place] if place < len(parameters) else f"arg{place}" for place in range(len(args))]
    paths, leaves = [], []
    for name, value in [*zip(names, args, strict=True), *sorted(kwargs.items())]:
        own_paths, own_leaves = trees.flatten(value)
        paths += [(name, *path) for path in own_paths]
        leaves += own_leaves
    return paths, leaves


def _wrapper() -> FrameType | None:
    """The library's function that the job called, if any. `nnx.jit` and `pmap` pass on flat lists, without names."""
    found = None
    for frame in stack():
        if is_users(frame.f_code.co_filename):
            break
        is_ours = frame.f_globals.get("__name__", "").startswith(__name__.partition(".")[0])
        if not is_ours and frame.f_code.co_flags & inspect.CO_VARARGS and "args" in frame.f_locals:
            found = frame
    return found


def _translated(paths: list[Path], leaves: list[Any], outer_paths: list[Path], outer_leaves: list[Any]) -> list[Path]:
    """The path of each leaf among the wrapper's arguments, where it is one of them."""
    waiting: dict[int, deque[Path]] = {}
    for path, leaf in zip(outer_paths, outer_leaves, strict=True):
        if isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            waiting.setdefault(id(leaf), deque()).append(path)
    pairs = zip(paths, leaves, strict=True)
    return [waiting[id(leaf)].popleft() if waiting.get(id(leaf)) else path for path, leaf in pairs]


def _keras_paths(model: Any, paths: list[Path]) -> list[Path]:
    """Keras passes four lists of variables as the first argument."""
    names = keras.variable_names(model)
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    known: dict[Path, Path] = {}
    for number, group in enumerate(groups):
        for place, variable in enumerate(group):
            known["state", str(number), str(place)] = tuple(names[id(variable)].split("."))
    return [known.get(path, path) for path in paths]
