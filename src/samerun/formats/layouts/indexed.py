"""Shards with a Hugging Face style index: transformers, diffusers, accelerate, ColossalAI. Also split GGUF files."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from samerun.core import words
from samerun.core.checkpoint import KeyPath, Tensor
from samerun.formats.base.files import File, Folder
from samerun.formats.base.part import Part, text_of
from samerun.formats.registry import (
    describe_part,
    describe_parts,
    is_part_name,
    is_placeholder,
    module_for,
    unrecognised,
)

_INDEX = r"(.+)\.(safetensors|bin|msgpack|pt)\.index(\.\w+)?\.json"
_SHARD = r"(.+?)-(\d{5,6})(?:-of-(\d{5,6}))?\.(safetensors|bin|msgpack|gguf)"
_WEIGHTS = r"(diffusion_pytorch_|pytorch_|flax_)?model\b.*\.(safetensors|bin|msgpack)"
_COLOSSAL_STEMS = ("model", "pytorch_model", "pytorch_optim")


def claim(folder: Folder) -> Iterator[Part]:
    indexed = set()
    weights = [match[0] for match in folder.matching(_WEIGHTS)]
    for match in folder.matching(_INDEX):
        name, stem = match[0], match[1] + (match[3] or "")
        if _is_left_over(match, folder.files[name], weights):
            folder.skip(name, f"none of its shards is here; the weights are in {words.some(weights, 1)}")
            continue
        part = Part("", (stem,), suffixed=f"{stem}.{match[2]}")
        with part.surviving():
            _add_index(part, folder, folder.take(name))
            indexed.add((stem, match[2]))
        yield part
    sets: dict[tuple[str, str], list[re.Match[str]]] = {}
    for match in folder.matching(_SHARD):
        readable = is_part_name(match[0]) or module_for(folder.files[match[0]].head())
        if readable and (match[3] or match[1] in _COLOSSAL_STEMS):
            sets.setdefault((match[1], match[4]), []).append(match)
    for (stem, suffix), matches in sets.items():
        if (stem, suffix) in indexed:
            for match in matches:
                folder.skip(match[0], "the index does not name it")
        else:
            yield _without_index(folder, stem, suffix, matches)
    pieces = folder.folders.get("sharded")
    if pieces and indexed and pieces.matching(r"shard-\d+-model-.*\.safetensors"):
        folder.skip("sharded", "the pieces that the indexed files were consolidated from")


def _is_left_over(index: re.Match[str], file: File, weights: list[str]) -> bool:
    """Whether the weights are in files that loaders take in place of this index, and none of its shards is here.

    `save_pretrained` removes an earlier save's shards and leaves its index. A download of `*.json` and `*.safetensors`
    from a model with both kinds brings the other kind's index along.
    """
    unsharded, kind = f"{index[1]}{index[3] or ''}.{index[2]}", f".{index[2]}"
    if not weights or not re.fullmatch(_WEIGHTS, unsharded):
        return False
    own_kind = [name for name in weights if name.endswith(kind)]
    return not own_kind or (own_kind == [unsharded] and f'"{unsharded}"'.encode() not in file.read())


def _add_index(part: Part, folder: Folder, file: File) -> None:
    if is_placeholder(file.head()):
        raise unrecognised(file, "an index")
    with file.parsing("the index"):
        index = file.json()
        expected: dict[str, list[str]] = {}
        for key, name in index["weight_map"].items():
            expected.setdefault(text_of(name), []).append(key)
        groups = (index.get("metadata") or {}).get("param_groups")
    found = _add_shards(part, folder, sorted(expected, key=words.natural), ("state",) if groups else ())
    for name, (shard, keys) in found.items():
        absent = [key for key in expected[name] if key not in keys]
        if absent:
            reason = f"it lacks {words.some(absent)}, which the index puts here"
            part.flaws.append(shard.damaged(reason, kind="missing"))
    if isinstance(groups, str):  # ColossalAI's optimizer, which is described as its state_dict() is.
        part.include(describe_part(folder.take(groups), groups), ("param_groups",))


def _without_index(folder: Folder, stem: str, suffix: str, matches: list[re.Match[str]]) -> Part:
    part = Part("", (stem,), suffixed=f"{stem}.{suffix}")
    names, first = [match[0] for match in matches], matches[0]
    if first[3] and int(first[3]) <= 10_000:
        lowest = min(int(first[2]), 1)
        numbers = range(lowest, lowest + int(first[3]))
        names += [f"{stem}-{number:0{len(first[2])}}-of-{first[3]}.{suffix}" for number in numbers]
    _add_shards(part, folder, list(dict.fromkeys(names)), ())
    if suffix != "gguf" and not part.flaws:
        part.flaws.append(folder.unfinished(f"{stem}.{suffix}.index.json, which is written last, is missing"))
    return part


def _add_shards(part: Part, folder: Folder, names: list[str], prefix: KeyPath) -> dict[str, tuple[File, set[str]]]:
    """For each shard that could be read, the keys that an index may name in it."""
    files: dict[str, File] = {}
    for name in names:
        with part.surviving():
            files[name] = folder.take(name)
    found = {}
    tensors: dict[KeyPath, Tensor] = {}
    for name, file, shard in describe_parts(part, files):
        part.format = shard.format
        leaves: list[Any] = [*shard.tensors, *shard.values]
        found[name] = file, set(chain.from_iterable(_index_keys(leaf.path) for leaf in leaves))
        with part.surviving():
            shard.tensors = [tensor for tensor in shard.tensors if _is_new(tensor, tensors, file)]
            part.include(shard, prefix)
    return found


def _index_keys(path: KeyPath) -> tuple[str, ...]:
    """The keys by which an index may name this path: PyTorch names its first step, and Flax all of it."""
    return (str(path[0]), "/".join(map(str, path))) if path else ()


def _is_new(tensor: Tensor, tensors: dict[KeyPath, Tensor], file: File) -> bool:
    """False if an earlier shard holds this tensor too. Its pieces are then added to that one's, as a replica."""
    first = tensors.setdefault(tensor.path, tensor)
    if first is not tensor:
        if (first.dtype, first.shape) != (tensor.dtype, tensor.shape):
            raise file.damaged(f"its {tensor.key} has another shape or dtype than the one in {first.pieces[0].file}")
        first.pieces = [*first.pieces, *tensor.pieces]
    return first is tensor
