"""Megatron-core's `torch_dist`: a DCP folder, and `metadata.json`, which is written last.

What is not sharded lies in `common.pt`, or in later releases in the DCP item `common_state`.
"""

import math
from collections.abc import Iterator
from typing import Any

from samerun.core.checkpoint import KeyPath, Tensor
from samerun.core.pieces import moved
from samerun.formats.base.files import Folder
from samerun.formats.base.flat import cut
from samerun.formats.base.part import Part, tensor_shape
from samerun.formats.dcp.folder import describe_dcp
from samerun.formats.registry import describe_part

_COMMON_STATE = "common_state/shard_0_1"
_NO_MARKER = "metadata.json, which Megatron writes last, is missing"


def claim(folder: Folder) -> Iterator[Part]:
    marker = folder.files.get("metadata.json")
    if not ((marker and b'"sharded_backend"' in marker.head()) or _is_begun(folder)):
        return
    part = Part("megatron torch_dist")
    with part.surviving():
        if marker is None:
            raise folder.unfinished(_NO_MARKER)
        backend = folder.take("metadata.json").json()["sharded_backend"]
        if backend != "torch_dist":
            raise folder.unsupported(f"a Megatron checkpoint with the {backend} backend; only torch_dist is read")
    extras: dict[str, Any] = {}
    part.include(describe_dcp(folder, extras))
    for tensor in part.tensors:
        shape = extras.get(tensor.key, {}).get("nd_reformulated_orig_global_shape")
        if shape:
            _unflatten(tensor, tensor_shape(shape))
    if "common.pt" in folder.files or not (part.flaws or _has_common_state(part)):
        with part.surviving():
            part.include(describe_part(folder.take("common.pt"), "common.pt"))
    else:
        _lift_common_state(part)
    yield part


def recognise_unfinished(part: Part, folder: Folder) -> None:
    """Adds a flaw to a plain DCP checkpoint that is Megatron's: only its `common_state` item shows that."""
    if _has_common_state(part):
        part.format = "megatron torch_dist"
        part.flaws.append(folder.unfinished(_NO_MARKER))
        _lift_common_state(part)


def _has_common_state(part: Part) -> bool:
    return any(guard.key == (_COMMON_STATE,) for guard in part.guards)


def _lift_common_state(part: Part) -> None:
    """Gives the item's contents the keys that they have in `common.pt`, so that the two forms compare."""
    for tensor in part.tensors:
        tensor.path = _lifted(tensor.path)
    empty = (_COMMON_STATE, 0)
    part.values = [value._replace(path=_lifted(value.path)) for value in part.values if value.path != empty]


def _lifted(path: KeyPath) -> KeyPath:
    """The item is a list whose one element is the state."""
    return path[2:] if path[:2] == (_COMMON_STATE, 0) else path


def _is_begun(folder: Folder) -> bool:
    """True if the folder has Megatron's common.pt, and not just a file of that name."""
    common = folder.files.get("common.pt")
    if common is None:
        return False
    return folder.name.startswith("iter_") or b"checkpoint_version" in common.read(0, min(common.size, 256 << 10))


def _unflatten(tensor: Tensor, shape: tuple[int, ...]) -> None:
    """Up to 0.12, the distributed optimizer stored a tensor as a grid of its shards, each flattened on a last axis."""
    *grid, length = tensor.shape
    local = tuple(size // count for size, count in zip(shape, grid, strict=True))
    if math.prod(local) != length or any(size % count for size, count in zip(shape, grid, strict=True)):
        raise ValueError(f"the flattened shards of {tensor.key} do not fit its shape")
    pieces = []
    for chunk in tensor.pieces:
        if math.prod(chunk.shape[:-1]) != 1:
            raise ValueError(f"a chunk of {tensor.key} spans several shards")
        for piece in cut(chunk, tensor.dtype, 0, chunk.shape[-1], local, chunk.start[-1]):
            start = tuple(at + cell * size for at, cell, size in zip(piece.start, chunk.start, local, strict=False))
            pieces.append(moved(piece, start, shape))
    tensor.shape, tensor.pieces = shape, pieces
