"""A live tree of JAX's as plain values, under the keys that Orbax would save it with. JAX is never imported here."""

import sys
from typing import Any

import numpy as np

from samerun.core.errors import UsageError

_FIELDS = {"DictKey": "key", "GetAttrKey": "name", "SequenceKey": "idx", "FlattenedIndexKey": "key"}


def from_jax(jax: Any, value: Any) -> Any:
    """An array as NumPy's, and a node of a tree as a dict of its children. Anything else is returned as it is."""
    if isinstance(value, jax.Array):
        return _on_host(jax, value)
    kind = type(value)
    # Other named tuples keep their numbered keys, whether or not JAX has been imported.
    is_optax_state = isinstance(value, tuple) and kind.__module__.startswith("optax.")
    is_node = not isinstance(value, dict | tuple) and jax.tree_util.is_tree_node(kind)
    if not (is_optax_state or is_node):
        return value
    if _is_box(value):
        return jax.tree_util.tree_leaves(value, lambda node: node is not value)[0]
    children, _ = jax.tree_util.tree_flatten_with_path(value, lambda node: node is not value)
    if is_optax_state and not children:
        return None
    return {getattr(key, _FIELDS.get(type(key).__name__, ""), str(key)): child for (key,), child in children}


def _is_box(value: Any) -> bool:
    """Linen wraps an array in order to say how it is sharded."""
    meta = sys.modules.get("flax.core.meta")
    return meta is not None and isinstance(value, meta.AxisMetadata)


def _on_host(jax: Any, array: Any) -> Any:
    if isinstance(array, jax.core.Tracer):
        raise UsageError("the state holds a tracer: compare it outside jit, grad and vmap")
    if array.is_deleted():
        raise UsageError("the state holds an array that was deleted, as by donation to a jitted function")
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise UsageError("the state holds an array that is spread over several processes: gather it, or save it")
    # A view that is left with the array would stop its donation.
    return np.asarray(jax.numpy.copy(array))
