"""The leaves of JAX's trees: their paths, and their contents on the host."""

import array as c_array
import base64
import ctypes
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import array_digest, digest, generators

Path = tuple[str, ...]
_PACKED = ("int1", "int2", "int4", "float4", "float6")


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Path], list[Any]]:
    pairs, _ = jax.tree_util.tree_flatten_with_path(tree, is_leaf)
    return [_path(keys) for keys, _ in pairs], [leaf for _, leaf in pairs]


def _path(keys: Any) -> Path:
    """Flax keeps each array in a box, as its `value`, and that is left out."""
    parts = tuple(map(_part, keys))
    is_boxed = len(keys) > 1 and parts[-1] == "value" and isinstance(keys[-1], jax.tree_util.GetAttrKey)
    return parts[:-1] if is_boxed else parts


@functools.lru_cache(maxsize=4096)
def _part(key: Any) -> str:
    return str(jax.tree_util.keystr((key,), simple=True))


def is_jax_array(thing: Any) -> bool:
    """False for one that was donated. None of the object's own code runs."""
    return issubclass(type(thing), jax.Array) and not isinstance(thing, jax.core.Tracer) and not thing.is_deleted()


def is_key(array: Any) -> bool:
    """True for a typed key, and for what `jax.random.PRNGKey` makes."""
    return _is_typed_key(array) or (array.dtype == np.uint32 and array.shape[-1:] == (2,) and len(array.shape) < 3)


def _is_typed_key(array: Any) -> bool:
    return _kind(getattr(array, "dtype", None)).is_key


class _DtypeFacts(NamedTuple):
    name: str
    is_key: bool
    is_packed: bool
    """True if several elements share a byte."""


@functools.cache
def _kind(dtype: Any) -> _DtypeFacts:
    """Asking a dtype costs more than summarising a small array."""
    is_key = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    return _DtypeFacts(str(dtype), is_key, str(dtype).lstrip("u").partition("_")[0] in _PACKED)


@functools.lru_cache(maxsize=1024)
def _platforms(sharding: Any) -> list[str]:
    """One for each device."""
    return [device.platform for device in sharding.device_set]


def on_host(leaf: Any) -> Any:
    """As a NumPy array of the type that a jitted function would see. It may be a view, so do not keep it.

    Of an array that is spread over several processes, it is this one's shards, stacked.
    """
    if _is_typed_key(leaf):
        leaf = leaf._base_array  # `key_data` would be one more function to compile
    if not isinstance(leaf, jax.Array):
        array = np.asarray(leaf)
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if len(_platforms(leaf.sharding)) == 1:
        return _view(leaf)
    shards = leaf.addressable_shards
    if leaf.is_fully_replicated:
        return _view(shards[0].data)
    if not leaf.is_fully_addressable:
        return np.stack([_view(shard.data) for shard in shards])
    whole = np.empty(leaf.shape, leaf.dtype)
    for shard in shards:
        whole[shard.index] = _view(shard.data)
    return whole


def _view(array: Any) -> Any:
    """`np.asarray` may leave a view with the array, which on a CPU silently stops its donation."""
    dtype, shape = array.dtype, array.shape
    if 0 in shape or _kind(dtype).is_packed or _platforms(array.sharding) != ["cpu"]:
        return np.array(array)
    array.block_until_ready()
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(array.unsafe_buffer_pointer())
    return np.ndarray(shape, dtype, memory)


def portable(leaf: Any) -> Any:
    """A copy that can be pickled."""
    return leaf if isinstance(leaf, int | float) else np.array(on_host(leaf))


def like(live: Any, stored: Any) -> Any:
    """What `portable` gave in another process, on the devices of the `live` leaf that it replaces."""
    if _is_typed_key(live):
        return jax.random.wrap_key_data(like(live._base_array, stored), impl=jax.random.key_impl(live))
    if not isinstance(live, jax.Array):
        return stored
    if live.is_fully_addressable or live.is_fully_replicated:
        stored = np.asarray(stored)
        if not live.committed:
            return jax.numpy.array(stored)
        return jax.make_array_from_callback(stored.shape, live.sharding, lambda index: stored[index].copy())
    shards = [jax.device_put(part, shard.device) for part, shard in zip(stored, live.addressable_shards, strict=True)]
    return jax.make_array_from_single_device_arrays(live.shape, live.sharding, shards)


def key_digest(leaf: Any) -> str:
    return generators.digest(on_host(leaf).tobytes())


def summary(leaf: Any, *, whole: bool = True, norm: bool = False, samples: int = 8) -> str:
    """`digest:dtype:sketch`, as docs/traces.md describes it. Without `whole`, no digest is taken."""
    if type(leaf) is np.ndarray and leaf.dtype.kind != "c" and not (whole or norm):
        leaf = leaf.flat[digest.sampled(leaf.size, samples)]  # a large one is not converted for a few samples
    flat = on_host(leaf).reshape(-1)
    if flat.dtype.kind == "c":
        flat = np.ascontiguousarray(flat).view(flat.real.dtype)
    value = array_digest.of_array(flat) if whole and flat.size else 0
    name, size = _kind(flat.dtype).name, 0.0
    if norm and "float" in name:
        with np.errstate(all="ignore"):
            size = float(np.linalg.norm(flat.astype(np.float32, copy=False)))
    sketch = c_array.array("f", [size, *flat[digest.sampled(flat.size, samples)].astype(float).tolist()])
    return f"{value:016x}:{name}:{base64.b64encode(sketch).decode()}"


class SummaryCache:
    """Remembers the summaries of JAX's arrays, which never change: one step's results are the next one's weights."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, Any], tuple[Any, str]] = {}

    def of(self, leaves: dict[str, Any], **options: Any) -> dict[str, str]:
        return {name: self._one(leaf, options) for name, leaf in leaves.items()}

    def _one(self, leaf: Any, options: dict[str, Any]) -> str:
        if not isinstance(leaf, jax.Array) or _is_typed_key(leaf):
            return summary(leaf, **options)
        key, known = (id(leaf), tuple(options.items())), self._known
        if key not in known:
            known[key] = weakref.ref(leaf, lambda _: known.pop(key, None)), summary(leaf, **options)
        return known[key][1]
