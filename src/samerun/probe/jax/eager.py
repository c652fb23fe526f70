"""Steps that are not jitted as a whole: `jax.grad` and Optax, called on real arrays."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import api

from ..patching import wrap
from . import trees
from .arguments import Arguments, parameters_of
from .recorder import JaxRecorder
from .roles import Role, Roles

Function = Callable[..., Any]


class Eager:
    def __init__(self, recorder: JaxRecorder, is_watching: Callable[[], bool]) -> None:
        self._recorder, self._is_watching = recorder, is_watching
        self._in_optax = self._watches_optax = False

    def connect(self) -> None:
        for owner in (api, jax):  # `jax.grad` calls the first
            wrap(owner, "value_and_grad", self._value_and_grad)

    def _value_and_grad(self, make: Function, fun: Function, argnums: Any = 0, *rest: Any, **options: Any) -> Any:
        differentiated = make(fun, argnums, *rest, **options)

        @functools.wraps(differentiated)
        def call(*args: Any, **kwargs: Any) -> Any:
            roles = None
            if self._is_watching():
                with self._recorder.journal.guard():
                    arguments = Arguments(args, kwargs)
                    roles = _gradient_roles(fun, arguments, args, argnums)
            if not roles:
                return differentiated(*args, **kwargs)
            self.watch_optax()
            return self._recorder.gradient_call(differentiated, getattr(fun, "__name__", "loss"), arguments, roles)

        return call

    def watch_optax(self) -> None:
        """For a job whose gradients are applied outside the call that took them.

        A transformation is a named tuple, so its `update` is watched as it is taken out.
        """
        if self._watches_optax or not (optax := sys.modules.get("optax")):
            return
        self._watches_optax = True

        @functools.lru_cache(maxsize=1024)
        def watched(update: Function) -> Function:
            return functools.wraps(update)(lambda *args, **kwargs: self._update(update, args, kwargs))

        with self._recorder.journal.guard():
            optax.GradientTransformation.update = property(lambda transformation: watched(transformation[1]))
            wrap(optax, "apply_updates", self._apply_updates)

    def _update(self, update: Function, args: Any, kwargs: Any) -> Any:
        if self._in_optax or len(args) < 2 or not self._recorder.awaits_update or not self._is_watching():
            return update(*args, **kwargs)
        arguments, first = Arguments(args, kwargs), len(jax.tree_util.tree_leaves(args[0]))
        names, roles = [""] * len(arguments.leaves), [Role.OTHER] * len(arguments.leaves)
        for place, path in enumerate(trees.flatten(args[1])[0], first):
            if _is_number(arguments.leaves[place]):
                names[place], roles[place] = ".".join(("opt_state", *path)), Role.STATE
        self._in_optax = True
        try:
            return self._recorder.applying_call(update, arguments, Roles(names, roles, {}, False, {}, [], []))
        finally:
            self._in_optax = False

    def _apply_updates(self, apply: Function, params: Any, updates: Any) -> Any:
        is_step = self._recorder.awaits_update and not self._in_optax and self._is_watching()
        weights = self._recorder.weights_among(jax.tree_util.tree_leaves(params)) if is_step else {}
        if not weights:
            return apply(params, updates)
        roles = Roles([], [], {place: place for place in weights}, True, {}, [], [])
        return self._recorder.applying_call(apply, Arguments((params, updates), {}), roles)


def _gradient_roles(function: Function, arguments: Arguments, args: Any, argnums: Any) -> Roles | None:
    """There is no jaxpr to read. A gradient with respect to one bare array is as likely to be an input's."""
    if not isinstance(argnums, int) or not 0 <= argnums < len(args) or hasattr(args[argnums], "dtype"):
        return None
    first, count = (len(jax.tree_util.tree_leaves(tree)) for tree in (args[:argnums], args[argnums]))
    weights = range(first, first + count)
    if not count or not all(hasattr(arguments.leaves[place], "shape") for place in weights):
        return None
    roles = []
    for place, leaf in enumerate(arguments.leaves):
        if place in weights:
            roles.append(Role.WEIGHT)
        elif not _is_number(leaf):
            roles.append(Role.NONE)
        elif not np.shape(leaf) and not (hasattr(leaf, "dtype") and trees.is_key(leaf)):
            roles.append(Role.OTHER)
        else:
            roles.append(Role.KEY if trees.is_key(leaf) else Role.INPUT)
    paths = arguments.paths(parameters_of(function))
    label = getattr(function, "__name__", "loss")
    names = [".".join((label, *path) if role is Role.KEY else path) for path, role in zip(paths, roles, strict=True)]
    # The loss is the first of the results, and the gradients are the last.
    gradients = {place: place - weights.stop for place in weights}
    return Roles(names, roles, gradients, updates=False, carried={}, losses=[0], outputs=[])


def _is_number(leaf: Any) -> bool:
    is_numpy = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufV"
    return is_numpy or isinstance(leaf, jax.Array | int | float)
