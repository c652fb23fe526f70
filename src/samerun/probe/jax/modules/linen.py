"""The modules of Flax Linen. A model is watched in `apply`, so `init` does not count."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from ...patching import wrap
from .. import trees
from . import arrays
from .calls import Calls

Function = Callable[..., Any]


def watch(linen: Any, calls: Calls) -> None:
    wrap(linen.Module, "apply", _Applying(linen, calls).apply)


class _Applying:
    def __init__(self, linen: Any, calls: Calls) -> None:
        self._linen, self._calls = linen, calls
        self._depth = 0
        self._running: list[str] = []

    def apply(self, apply: Function, root: Any, /, variables: Any, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            if self._depth > 1 or not self._calls.may_begin or arrays.is_abstract((variables, args, kwargs)):
                return apply(root, variables, *args, **kwargs)
            return self._watched(lambda variables: apply(root, variables, *args, **kwargs), root, variables)
        finally:
            self._depth -= 1

    def _watched(self, apply: Function, root: Any, variables: Any) -> Any:
        paths, leaves = trees.flatten(variables)
        names = [".".join(path[1:]) for path in paths]  # the first part is the collection
        weights = {name: leaf for name, leaf in zip(names, leaves, strict=True) if arrays.concrete(leaf) is not None}
        buffers = {name for name, path in zip(names, paths, strict=True) if path[0] != "params" and name in weights}
        if not weights:
            return apply(variables)

        def run(written: dict[str, Any]) -> Any:
            fed = [written.get(name, leaf) for name, leaf in zip(names, leaves, strict=True)]
            with self._linen.intercept_methods(self._intercept):
                return apply(jax.tree_util.tree_unflatten(jax.tree_util.tree_structure(variables), fed))

        find_modules = functools.partial(self._find_modules, apply, variables)
        return self._calls.outermost(root, weights, buffers, find_modules, run)

    def _find_modules(self, apply: Function, variables: Any) -> dict[str, Any]:
        """They come into being only as the model runs. It is a pure function, so a further call changes nothing."""
        modules: dict[str, Any] = {}

        def note(method: Function, args: Any, kwargs: Any, context: Any) -> Any:
            if (path := self._path(context)) is not None:
                modules.setdefault(path, context.module)
            return method(*args, **kwargs)

        with self._linen.intercept_methods(note):
            apply(variables)
        return modules

    def _intercept(self, method: Function, args: Any, kwargs: Any, context: Any) -> Any:
        path = self._path(context)
        if path is None or self._running[-1:] == [path]:  # one method of a module calls another
            return method(*args, **kwargs)
        self._running.append(path)
        try:
            return self._calls.call(path, context.module, method, args, kwargs)
        finally:
            self._running.pop()

    def _path(self, context: Any) -> str | None:
        """None for a call that is not to be watched, as of a second model that a module applies."""
        if self._depth > 1 or context.method_name == "setup" or context.module.scope is None:
            return None
        return ".".join(context.module.path)
