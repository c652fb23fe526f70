"""The modules of Flax NNX. They have no hooks, so each class's `__call__` is wrapped."""

import functools
import types
from collections.abc import Callable
from typing import Any

from ...patching import wrap
from . import arrays
from .calls import Calls

Function = Callable[..., Any]


def watch(nnx: Any, calls: Calls) -> None:
    calling = _Calling(nnx, calls)
    unvisited = [nnx.Module]
    for kind in unvisited:
        calling.watch_class(kind)
        unvisited += kind.__subclasses__()

    def made(initialise: Function, kind: type, /, *args: Any, **kwargs: Any) -> None:
        initialise(kind, *args, **kwargs)
        calling.watch_class(kind)

    wrap(type(nnx.Module), "__init__", made)


class _Calling:
    def __init__(self, nnx: Any, calls: Calls) -> None:
        self._nnx, self._calls = nnx, calls
        self._paths: dict[int, str] = {}
        self._running: list[Any] = []
        self._watched: set[type] = set()

    def watch_class(self, kind: type) -> None:
        if kind not in self._watched and isinstance(vars(kind).get("__call__"), types.FunctionType):
            self._watched.add(kind)
            wrap(kind, "__call__", self._call)

    def _call(self, method: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = functools.partial(method, module)
        if self._running and self._running[-1] is module:  # it calls its base class
            return bound(*args, **kwargs)
        self._running.append(module)
        try:
            if len(self._running) == 1 and self._calls.may_begin:
                return self._outermost(module, bound, args, kwargs)
            if id(module) in self._paths:
                return self._calls.call(self._paths[id(module)], module, bound, args, kwargs)
            return bound(*args, **kwargs)
        finally:
            self._running.pop()

    def _outermost(self, root: Any, bound: Function, args: Any, kwargs: Any) -> Any:
        nnx = self._nnx
        nodes = {".".join(map(str, path)): node for path, node in nnx.iter_graph(root)}
        modules = {path: node for path, node in nodes.items() if isinstance(node, nnx.Module)}
        variables = {path: node for path, node in nodes.items() if isinstance(node, nnx.Variable)}
        given = {path: variable.get_raw_value() for path, variable in variables.items()}
        weights = {path: array for path, array in given.items() if arrays.concrete(array) is not None}
        if not weights or arrays.is_abstract((given, args, kwargs)):
            return bound(*args, **kwargs)
        buffers = {path for path in weights if not isinstance(variables[path], nnx.Param)}

        def run(written: dict[str, Any]) -> Any:
            for path, array in written.items():
                variables[path].set_raw_value(array)
            self._paths = {id(module): path for path, module in modules.items()}
            try:
                return self._calls.call("", root, bound, args, kwargs)
            finally:
                self._paths = {}

        return self._calls.outermost(root, weights, buffers, lambda: modules, run)
