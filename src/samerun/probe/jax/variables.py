"""The state that a JAX job keeps outside its step's arguments: keys, averages, counters and other trees."""

import contextlib
import functools
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from ..sites import is_users, stack
from ..survey import MOST_ARRAYS, MOST_ITEMS, BaseSurvey, Shape, shaped_like_weights
from ..walker import Members, Place, items, user_variables
from . import trees

_CONTAINERS = (dict, list, tuple)
_KERAS_STATE = ("keras.src.models", "keras.src.layers", "keras.src.optimizers")
"""What these hold is among the step's arguments."""
_UNFLATTENABLE = (TypeError, ValueError, AttributeError, RecursionError)
"""As for keys that cannot be sorted, or a node that is half made."""
_MOST_DEPTH = 16
_LARGEST_BYTES = 64 << 20


class Leaf(NamedTuple):
    """An array or a number in the tree of the variable `root`. `box` is the `nnx.Variable` that holds it, if any."""

    value: Any
    root: str
    place: int
    box: Any = None

    @property
    def is_key(self) -> bool:
        is_count = type(self.box).__name__ == "RngCount"  # NNX folds it into the key beside it
        return is_count or (hasattr(self.value, "dtype") and trees.is_key(self.value))


class JaxSurvey(BaseSurvey):
    """Its `arrays` are whole trees, and `leaves` has what is in them. Optax's state is seen only where it is used."""

    def __init__(self) -> None:
        super().__init__([*user_variables(), *_hidden_keys()])
        self.leaves: dict[str, Leaf] = {}
        for root, place in self.arrays.items():
            with contextlib.suppress(*_UNFLATTENABLE):
                self._add_leaves(root, place.value)

    def _add_leaves(self, root: str, tree: Any) -> None:
        for number, (path, leaf) in enumerate(zip(*trees.flatten(tree, _is_closed), strict=True)):
            box = leaf if _is_box(leaf) else None
            value = leaf if box is None else box._raw_value
            if trees.is_jax_array(value) or _is_small(value):
                self.leaves[".".join((root, *path))] = Leaf(value, root, number, box)

    def is_array(self, thing: Any) -> bool:
        with contextlib.suppress(*_UNFLATTENABLE):
            return super().is_array(thing) or _is_tree(thing, _MOST_DEPTH)
        return False

    def members(self, thing: Any) -> Members:
        is_machinery = type(thing).__module__.startswith(("jax.", "orbax.", *_KERAS_STATE, __name__.partition(".")[0]))
        return [] if is_machinery else super().members(thing)

    def sorted_leaves(self, shapes: list[Shape], known: Collection[int]) -> tuple[dict[str, Any], ...]:
        """The keys, the copies of weights of these `shapes`, and the first few others. None has a `known` id."""
        leaves = {path: leaf for path, leaf in self.leaves.items() if id(leaf.value) not in known}
        floats = {path: np.shape(leaf.value) for path, leaf in leaves.items() if _is_float(leaf)}
        mirrors = shaped_like_weights(floats, [shapes])
        keys, copies = {}, {}
        others: dict[str, Any] = {}
        for path, leaf in leaves.items():
            if leaf.is_key:
                keys[path] = leaf.value
            elif path in mirrors:
                copies[path] = leaf.value
            elif len(others) < MOST_ARRAYS:
                others[path] = leaf.value
            else:
                self.left_out.append(self.arrays[leaf.root])
        return keys, copies, others

    def replace(self, path: str, value: Any) -> None:
        leaf = self.leaves[path]
        self.leaves[path] = leaf._replace(value=value)
        if leaf.box is not None:
            object.__setattr__(leaf.box, "_raw_value", value)
            return
        place: Place = self.arrays[leaf.root]
        leaves, structure = jax.tree_util.tree_flatten(place.value, _is_closed)
        leaves[leaf.place] = value
        tree = jax.tree_util.tree_unflatten(structure, leaves)
        place.assign(tree)
        self.arrays[leaf.root] = place._replace(value=tree)


def _hidden_keys() -> list[Place]:
    """Those of outer functions that an inner variable hides. Each level of a loop tends to have its own `key`."""
    found = []
    inner: set[str] = set()
    for frame in stack():
        if is_users(frame.f_code.co_filename):
            own = frame.f_locals
            for name in sorted(own.keys() & inner):
                if trees.is_jax_array(own[name]) and trees.is_key(own[name]):
                    found.append(Place(f"{frame.f_code.co_name}.{name}", own[name], frame, name))
            inner.update(own)
    return found


def _is_tree(thing: Any, depth: int) -> bool:
    """True for an array of JAX's, and for a tree that holds nothing else. A list of losses is just a collection."""
    kind: type = type(thing)
    if issubclass(kind, jax.Array):
        return True
    if kind not in _CONTAINERS:
        return _is_node(kind) and (_is_closed(thing) or any(map(_is_array, jax.tree_util.tree_leaves(thing))))
    parts = [part for _, part in items(thing, MOST_ITEMS)]
    if not parts or not depth or (kind is list and _is_array(parts[0]) and not parts[0].shape):
        return False
    return all(_is_tree(part, depth - 1) for part in parts)


@functools.lru_cache(maxsize=1024)
def _is_node(kind: type) -> bool:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    is_keras = kind.__module__.startswith("keras.")
    return kind is not type(None) and not is_keras and (is_named_tuple or jax.tree_util.is_tree_node(kind))


def _is_closed(thing: Any) -> bool:
    return _is_box(thing) or type(thing).__module__.startswith("optax.")


def _is_box(thing: Any) -> bool:
    variables = sys.modules.get("flax.nnx.variablelib")
    return variables is not None and issubclass(type(thing), variables.Variable)


def _is_array(thing: Any) -> bool:
    return issubclass(type(thing), jax.Array)


def _is_small(thing: Any) -> bool:
    """True for a number that fits a word, and for an array of NumPy's that holds such and is no whole dataset."""
    if type(thing) in (int, float):
        return type(thing) is float or bool(thing.bit_length() < 64)
    return type(thing) is np.ndarray and thing.dtype.kind in "biuf" and thing.nbytes < _LARGEST_BYTES


def _is_float(leaf: Leaf) -> bool:
    return "float" in str(getattr(leaf.value, "dtype", ""))
