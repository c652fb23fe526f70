"""OLMo's two ways to keep more than flat tensors in safetensors: OLMo-core 0.1's shards, and pickled names."""

import base64
import re
from itertools import chain
from typing import Any

from samerun.core.checkpoint import Tensor
from samerun.core.pieces import Piece, moved
from samerun.formats.base.files import File, Folder
from samerun.formats.base.flat import FlatBuffer
from samerun.formats.base.nodes import Array
from samerun.formats.base.part import Part, shape_of, tensor_shape
from samerun.formats.base.tree import describe_tree
from samerun.formats.pickles.machine import Machine
from samerun.formats.pytorch.tensors import BUILDERS
from samerun.formats.registry import describe_parts
from samerun.storage.memory import MemoryStore


def decode_names(stored: Part, file: File) -> Part:
    """Each name is the base64 of a pickle of the key path, and of whether the tensor's bytes are a pickle too."""
    part = Part("olmo safetensors", flaws=stored.flaws)
    for tensor in stored.tensors:
        with file.parsing("an OLMo key"):
            store = MemoryStore(file.store.describe(file.name), {"": base64.urlsafe_b64decode(tensor.key)})
            path, pickled = Machine(File.whole(store, ""), {}).load()
            if not {str, int}.issuperset(map(type, path)):
                raise file.unsupported("an OLMo key path that holds more than names and numbers")
        if pickled:
            with part.surviving():
                describe_tree(part, _unpickled(tensor, file), file.name, tuple(path))
        else:
            part.tensors.append(Tensor(tuple(path), tensor.dtype, tensor.shape, tensor.pieces))
    return part


def add_folder(part: Part, folder: Folder, name: str) -> None:
    """`metadata.json` has each tensor's shape, and which of its ranges each `rank_<r>.safetensors` holds."""
    files = {match[0]: folder.take(match[0]) for match in folder.matching(r"rank_\d+\.safetensors")}
    if "metadata.json" not in folder.files:
        part.flaws.append(folder.unfinished("metadata.json, which is written last, is missing"))
        return
    shards: dict[str, dict[str, Tensor]] = {}
    for rank, _, shard in describe_parts(part, files):
        part.flaws += shard.flaws
        shards[rank] = {tensor.key: tensor for tensor in shard.tensors}
    with part.surviving():
        entries = folder.take("metadata.json").json()["tensors"]
        named = dict.fromkeys(chain.from_iterable(entry["shard_spec_per_file"] for entry in entries.values()))
        part.flaws += [folder.missing(rank) for rank in named if not folder.find(rank) and rank not in files]
        for key, entry in entries.items():
            tensor = _joined(key, entry, shards)
            if tensor:
                _add(part, tensor, name, next(files[rank] for rank in entry["shard_spec_per_file"] if rank in shards))


def _joined(key: str, entry: Any, shards: dict[str, dict[str, Tensor]]) -> Tensor | None:
    shape = tensor_shape(entry["shape"])
    pieces: list[Piece] = []
    dtypes = set()
    for rank, spec in entry["shard_spec_per_file"].items():
        local = shards.get(rank, {}).get(key)
        if local is None:
            continue
        dtypes.add(local.dtype)
        buffer, position = FlatBuffer([Array(local.dtype, local.shape, list(local.pieces))]), 0
        if spec["flattened_offsets"] is None:
            start = shape_of(spec["global_offset"])
            for piece in buffer.pieces(0, buffer.size, tensor_shape(spec["local_shape"])):
                pieces.append(moved(piece, start, shape))
            continue
        for first, end in map(shape_of, spec["flattened_offsets"]):
            pieces += buffer.pieces(position, end - first, shape, first)
            position += end - first
    if len(dtypes) > 1:
        raise ValueError(f"the ranks disagree on the dtype of {key}")
    if not dtypes and entry["shard_spec_per_file"].keys() <= shards.keys():
        raise ValueError(f"no rank holds {key}")
    return Tensor((key,), dtypes.pop(), shape, pieces) if dtypes else None


def _add(part: Part, tensor: Tensor, name: str, file: File) -> None:
    key = tensor.key
    group_key = re.fullmatch(r"param_group(\d{1,9})", key)
    state_key = re.fullmatch(r"state\.(.*)\.__(\w+)", key)
    if name == "optim" and group_key:
        group = _unpickled(tensor, file)
        group["params"] = group.pop("_param_names")
        describe_tree(part, group, file.name, (name, "param_groups", int(group_key[1])))
    elif name == "optim" and state_key:
        tensor.path = (name, "state", state_key[1], state_key[2])
        part.tensors.append(tensor)
    elif name == "model" or key not in ("num_param_groups", "state_keys"):
        tensor.path = (name, key)
        part.tensors.append(tensor)


def _unpickled(tensor: Tensor, file: File) -> Any:
    piece = tensor.pieces[0]
    return Machine(file.slice(piece.offset - file.offset, piece.length), BUILDERS).load()
