"""Changing a module once the user's code has imported it, without importing it any sooner."""

import functools
import gc
import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from typing import Any


class _Finder:
    """It stays installed after a hit, because libraries call `find_spec("torch")` without importing."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], None]]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, execute: Callable[[Any], None], module: Any) -> None:
        # A framework's import makes a great many objects, and hardly any garbage.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            execute(module)
            for callback in self.waiting.pop(module.__name__, ()):
                callback(module)
        finally:
            if was_collecting:
                gc.enable()


_finder = _Finder()


def after_import(name: str, callback: Callable[[Any], None]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _finder.waiting.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace `owner.name` with a function that calls `wrapper(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def wrap_until(undo: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrap`, until `undo` is closed."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    wrap(owner, name, wrapper)
