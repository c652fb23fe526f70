"""Which boxes of a tensor this rank holds, worked out here: DCP's own arithmetic may be the code under test."""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from samerun.core.boxes import Box, Shape
from samerun.core.numbers import Array


class LocalPart(NamedTuple):
    """This rank's part of a tensor. The shards are views, so writing to them changes the tensor."""

    shape: Shape
    dtype: str
    shards: list[tuple[Box, torch.Tensor]]
    ways: int = 1
    """Into how many parts the tensor is cut."""
    first_copy: bool = True
    """Whether this rank comes first among those of its mesh that hold the same part."""
    mesh_ranks: Sequence[int] | None = None
    """The ranks that it is spread over. None for a plain tensor."""


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_tensor(thing: object) -> bool:
    if isinstance(thing, np.ndarray):
        return thing.dtype.kind in "biufc"
    return isinstance(thing, torch.Tensor)


def local_part(tensor: Any) -> LocalPart:
    """Takes a tensor, DTensor, ShardedTensor or NumPy array. For a DTensor with pending sums it is a collective."""
    if isinstance(tensor, np.ndarray):
        shared = tensor.flags.writeable and tensor.dtype.isnative and min(tensor.strides, default=0) >= 0
        tensor = torch.from_numpy(tensor if shared else np.array(tensor, tensor.dtype.newbyteorder("="), order="C"))
    if _is(tensor, "torch.distributed.tensor", "DTensor"):
        return _of_dtensor(tensor)
    shape, dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
    if _is(tensor, "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
        shards = []
        for shard in tensor.local_shards():
            box = Box(tuple(shard.metadata.shard_offsets), tuple(shard.tensor.shape))
            if box.volume:
                shards.append((box, shard.tensor))
        ranks = [shard.placement.rank() for shard in tensor.metadata().shards_metadata]
        return LocalPart(shape, dtype, shards, len(set(ranks)), True, ranks)
    return LocalPart(shape, dtype, [(Box.whole(shape), _plain(tensor))] if math.prod(shape) else [])


def raw_bytes(shard: torch.Tensor) -> Array:
    """The C-order bytes, in main memory. No copy is made if they already lie there so."""
    flat = shard.resolve_conj().resolve_neg().cpu().contiguous().view(-1)
    # A single element counts as contiguous under any stride, which a view as bytes refuses.
    raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    # `numpy()` would mark the storage as never to be resized, which is how FSDP frees it.
    return np.from_dlpack(raw)


def _is(thing: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(thing, getattr(sys.modules[module], name))


def _plain(tensor: Any) -> torch.Tensor:
    if _is(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        tensor = tensor.wait()
    if tensor.is_meta:
        raise ValueError("a tensor on the meta device has no values")
    plain: torch.Tensor = tensor.detach()
    if plain.is_quantized:
        return plain.int_repr()
    return plain if plain.layout == torch.strided else plain.to_dense()


def _of_dtensor(tensor: Any) -> LocalPart:
    from torch.distributed.tensor import Replicate

    mesh, shape, dtype = tensor.device_mesh, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
    ranks, coordinate = mesh.mesh.flatten().tolist(), mesh.get_coordinate()
    cuts = zip(tensor.placements, mesh.shape, strict=True)
    ways = math.prod(size for placement, size in cuts if not (placement.is_replicate() or placement.is_partial()))
    if coordinate is None:
        return LocalPart(shape, dtype, [], ways, False, ranks)
    with torch.no_grad():
        if any(placement.is_partial() for placement in tensor.placements):
            tensor = tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])
        local = _plain(tensor.to_local())
    spans = [[range(size)] for size in shape]
    first_copy = True
    for placement, size, index in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if placement.is_replicate():
            first_copy &= index == 0
            continue
        # FSDP2 over tensor parallelism cuts each of the `split_factor` parts that the inner mesh will make.
        factor = int(getattr(placement, "split_factor", 1))
        kept = []
        for number in range(factor):
            part = _chunk(spans[placement.dim], factor, number)
            kept += _chunk(part, size, index)
        spans[placement.dim] = kept
    expected = tuple(_offsets(axis)[-1] for axis in spans)
    if expected != tuple(local.shape) and (all(expected) or local.numel()):
        raise ValueError(
            f"a DTensor of shape {list(shape)} placed as {tensor.placements} should have a shard of "
            f"shape {list(expected)} on this rank, and has one of shape {list(local.shape)}"
        )
    return LocalPart(shape, dtype, _boxes(local, spans), ways, first_copy, ranks)


def _boxes(local: torch.Tensor, spans: list[list[range]]) -> list[tuple[Box, torch.Tensor]]:
    """Cut a local shard into boxes of the whole tensor. `spans` has the indices that it holds along each axis."""
    spans_with_offsets = [zip(axis, _offsets(axis), strict=False) for axis in spans]
    shards = []
    for parts in itertools.product(*spans_with_offsets):
        box = Box(tuple(span.start for span, _ in parts), tuple(len(span) for span, _ in parts))
        if box.volume:
            slices = tuple(slice(offset, offset + len(span)) for span, offset in parts)
            shards.append((box, local[slices]))
    return shards


def _offsets(spans: list[range]) -> list[int]:
    return [0, *itertools.accumulate(map(len, spans))]


def _chunk(spans: list[range], count: int, index: int) -> list[range]:
    """What `torch.chunk` gives as its part `index`, if `spans` are laid end to end."""
    offsets = _offsets(spans)
    size = -(-offsets[-1] // count)
    low, high = index * size, (index + 1) * size
    parts = [span[max(low - offset, 0) : max(high - offset, 0)] for span, offset in zip(spans, offsets, strict=False)]
    return [part for part in parts if part]
