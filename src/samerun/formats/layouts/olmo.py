"""OLMo's four sharded layouts, all as `model.`, `optim.` and `train.rank<r>.`; and OLMo-core's step folder."""

import math
import re
from collections.abc import Iterator
from typing import Any

from samerun.core.checkpoint import Tensor
from samerun.core.dtypes import dtype_named
from samerun.core.pieces import moved
from samerun.formats import text
from samerun.formats.base.files import Folder
from samerun.formats.base.flat import FlatBuffer
from samerun.formats.base.nodes import Array, Object, attributes_of
from samerun.formats.base.part import Part, natural_number, shape_of, tensor_shape
from samerun.formats.base.tree import describe_tree
from samerun.formats.layouts.ranks import Replicated, load_ranks, require_ranks, take_ranks

_RANK = r"rank(\d{1,9})\.pt"
_WRAPPERS = re.compile(r"_(fsdp|checkpoint)_wrapped_module(\.|$)")


def claim(folder: Folder) -> Iterator[Part]:
    """Their trainers write `config.yaml` or `.metadata.json` last."""
    part = Part("olmo")
    model, shared = folder.folders.get("model"), folder.folders.get("model_and_optim")
    current = ".metadata.json" in folder.files
    if current and (shared or "train" in folder.folders):
        with part.surviving():
            folder.take(".metadata.json").json()
        if not shared:
            part.flaws.append(folder.missing("model_and_optim"))
    elif shared and "config.yaml" in folder.files:
        from samerun.formats.dcp.folder import describe_dcp

        part.include(describe_dcp(shared))
    elif shared and "train" in folder.folders:
        part.flaws.append(folder.unfinished(".metadata.json or config.yaml, which is written last, is missing"))
    elif model and model.matching(r"rank_\d+\.safetensors"):
        from samerun.formats.layouts.olmo_core import add_folder

        add_folder(part, model, "model")
        if "optim" in folder.folders:
            add_folder(part, folder.folders["optim"], "optim")
    elif model and _mentions(model, b"flat_param._fqns"):
        _add_local(part, folder, model)
    elif _mentions(folder, b"ShardedTensor") and (_mentions(folder, b"optim") or "config.yaml" in folder.files):
        _add_legacy(part, folder)
    else:
        return
    trained = "train" in folder.folders or any(value.path[-1] == "global_train_tokens_seen" for value in part.values)
    if not shared and not current and "config.yaml" not in folder.files and trained:
        part.flaws.append(folder.unfinished("config.yaml, which OLMo writes last, is missing"))
    train = Part("olmo", ("train",))
    if "train" in folder.folders:
        _add_train(train, folder.folders["train"])
    if part.tensors:
        part.include(train, train.name)
    else:
        yield train
    yield part


def _mentions(folder: Folder, word: bytes) -> bool:
    """Whether the pickle of one of the first ranks' files starts with this word in it."""
    files = [folder.files[match[0]] for match in folder.matching(_RANK)[:2]]
    return any(word in file.read(0, min(file.size, 32 << 10)) for file in files)


def _add_train(part: Part, folder: Folder) -> None:
    files, world = take_ranks(folder, _RANK), 0
    for rank, file, state in load_ranks(part, files):
        world = world or natural_number(state.get("world_size", 0) if isinstance(state, dict) else 0)
        found = Part("")
        describe_tree(found, state, file.name, (f"rank{rank}",))
        part.include(found)
    if world:
        require_ranks(part, folder, files, world, "rank{}.pt")


def _add_legacy(part: Part, folder: Folder) -> None:
    """Each rank saves the whole state, with ShardedTensors that hold its own shards."""
    files, world, replicated = take_ranks(folder, _RANK), 0, Replicated(part)
    for rank, file, state in load_ranks(part, files):
        world = world or natural_number(state.get("world_size", 0))
        for name in ("model", "optim"):
            if name in state:
                replicated.add(rank, file, _with_shards(state.pop(name), 0), (name,))
        found = Part("")
        describe_tree(found, state, file.name, ("train", f"rank{rank}"))
        part.include(found)
    require_ranks(part, folder, files, world or max(files) + 1, "rank{}.pt")


def _with_shards(node: Any, depth: int) -> Any:
    """The state with an Array for each ShardedTensor. None lies deeper than `optim["state"][name]["exp_avg"]`."""
    if isinstance(node, dict) and depth < 3:
        return {key: _with_shards(value, depth + 1) for key, value in node.items()}
    if type(node) is not Object or not node.name.endswith(".ShardedTensor"):
        return node
    state = attributes_of(node.state)
    array = Array(dtype_named(state["dtype"].name.removeprefix("torch.")), tensor_shape(state["shape"]), [])
    for shard in state["__state__"][0]:
        fields = attributes_of(shard.state)
        local, start = fields["tensor"], shape_of(attributes_of(fields["metadata"].state)["shard_offsets"])
        if local.dtype != array.dtype:
            raise ValueError("a shard's dtype is not its tensor's")
        array.pieces += [moved(piece, start, array.shape) for piece in local.pieces if all(piece.shape)]
    return array


def _add_local(part: Part, folder: Folder, model: Folder) -> None:
    """Each rank saves its slices of FSDP's flat parameters, and the optimizer's state for just those."""
    files, replicated = take_ranks(model, _RANK), Replicated(part)
    world = max(files) + 1
    with part.surviving():
        file = folder.take("metadata.yaml")
        with file.parsing("the YAML"):
            world = natural_number(text.load_yaml(file.text())["world_size"])
    require_ranks(part, model, files, world, "rank{}.pt")
    slices: dict[int, dict[str, tuple[tuple[int, ...], int, int]]] = {}
    for rank, _, state in load_ranks(part, files):
        slices[rank] = {}
        for name, shape, buffer, position, first, count in _flat_slices(state):
            slices[rank][name] = shape, first, count
            pieces = list(buffer.pieces(position, count, shape, first))
            replicated.add_tensor(Tensor(("model", name), buffer.dtype, shape, pieces))
    optim = folder.folders.get("optim")
    if optim:
        files = take_ranks(optim, _RANK)
        require_ranks(part, optim, files, world, "rank{}.pt")
        for rank, file, state in load_ranks(part, files):
            if rank in slices:
                replicated.add(rank, file, _named_optimizer(state, slices[rank]), ("optim",))


def _flat_slices(state: Any) -> Iterator[tuple[str, tuple[int, ...], FlatBuffer, int, int, int]]:
    """For each parameter: where the rank's slice starts in the flat parameter and in the parameter, and its size."""
    for module in state["modules"]:
        for handle in module["handles"]:
            buffer = FlatBuffer([handle["flat_param.data"]])
            names, shapes = handle["flat_param._fqns"], handle["flat_param._shapes"]
            places = [(0, 0, 0)] * len(names)
            if "flat_param._shard_indices" in handle:  # PyTorch 2.0, which has no padding between parameters.
                position = 0
                for index, (first, last) in enumerate(handle["flat_param._shard_param_offsets"]):
                    places[handle["flat_param._shard_indices"][0] + index] = position, first, last - first + 1
                    position += last - first + 1
            else:
                places = []
                for info in handle["flat_param._shard_param_infos"]:
                    in_shard, position, count, first = info.args[:4]
                    places.append((position, first, count) if in_shard else (0, 0, 0))
            for name, shape, place in zip(names, shapes, places, strict=True):
                position, first, count = shape_of(place)
                yield _clean(f"{module['name']}.{name}"), tensor_shape(shape), buffer, position, first, count


def _named_optimizer(optimizer: Any, slices: dict[str, tuple[tuple[int, ...], int, int]]) -> Any:
    names: dict[int, str] = {}
    for group in optimizer["param_groups"]:
        names |= dict(zip(group["params"], map(_clean, group["param_names"]), strict=True))
    groups = []
    for group in optimizer["param_groups"]:
        groups.append(group | {"params": [names[number] for number in group["params"]]})
    states: dict[str, dict[str, Any]] = {}
    for number, state in optimizer["state"].items():
        shape, first, count = slices[names[number]]
        for key, value in state.items():
            if isinstance(value, Array) and value.shape:
                if math.prod(value.shape) != count:
                    raise ValueError(f"the optimizer's {key} is not split as {names[number]} is")
                value = Array(value.dtype, shape, list(FlatBuffer([value]).pieces(0, count, shape, first)))
            # A rank that holds none of a parameter does not step it, and its counters say nothing.
            if count:
                states.setdefault(names[number], {})[key] = value
    return {"param_groups": groups} | ({"state": states} if states else {})


def _clean(name: str) -> str:
    return _WRAPPERS.sub("", name).replace("..", ".").strip(".")
