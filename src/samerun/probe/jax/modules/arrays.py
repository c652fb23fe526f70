"""Between JAX's arrays and the host's."""

from typing import Any

import jax
import numpy as np

from ...modules.values import DTYPES, Array, HostTensor


def concrete(thing: Any) -> Any:
    """The array itself, or its value under `grad`. None for anything else, and under `vmap`, `remat` or `scan`."""
    if isinstance(thing, jax.core.Tracer):
        thing = thing.to_concrete_value()
    is_array = isinstance(thing, jax.Array | np.ndarray)
    return thing if is_array and str(thing.dtype) in DTYPES and thing.size else None


def is_abstract(tree: Any) -> bool:
    tracers = [leaf for leaf in jax.tree_util.tree_leaves(tree) if isinstance(leaf, jax.core.Tracer)]
    return any(tracer.to_concrete_value() is None for tracer in tracers)


def value_of(thing: Any) -> HostTensor:
    array = np.array(concrete(thing))
    array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    return HostTensor(array.astype("f4") if array.dtype.name == "bfloat16" else array, array.dtype.name)


def like(live: Any, array: Array) -> Any:
    """The array as JAX's, in the type of `live`. No gradient flows through it."""
    return jax.numpy.asarray(array, jax.dtypes.canonicalize_dtype(live.dtype))
