"""DeepSpeed ZeRO, stages 1 to 3, as the consolidated model: fp32 weights and moments under their parameter names."""

import re
from collections.abc import Iterator
from typing import Any

from samerun.core.checkpoint import Tensor
from samerun.core.reader import Reader
from samerun.formats.base.files import File, Folder
from samerun.formats.base.flat import Run
from samerun.formats.base.nodes import Array
from samerun.formats.base.part import Part, natural_number, tensor_shape
from samerun.formats.base.tree import describe_tree
from samerun.formats.base.widened import as_float32
from samerun.formats.layouts import zero
from samerun.formats.layouts.ranks import Replicated, load_ranks, require_ranks, take_ranks

_STATES = r".*_(optim|model)_states\.pt"
_OPTIM = r"(?:bf16_|fp16_)?zero_pp_rank_(\d{{1,9}})_mp_rank_{}_optim_states\.pt"
# What says how the state is cut, rather than what it is.
_MODEL_LAYOUT = ("module", "buffer_names", "param_shapes", "frozen_param_shapes", "frozen_param_fragments")
_OPTIM_LAYOUT = (
    *("base_optimizer_state", "optimizer_state_dict", "single_partition_of_fp32_groups", "fp32_flat_groups"),
    *("group_paddings", "param_alignment_paddings", "partition_count", "param_slice_mappings", "zero_stage"),
    *("ds_version", "universal_checkpoint_info"),
)
_LARGEST_RANK_LOCAL = 1 << 20


def claim(folder: Folder) -> Iterator[Part]:
    if folder.matching(_STATES):
        yield from _tag(folder)
        return
    tags = [name for name, inner in folder.folders.items() if inner.matching(_STATES)]
    latest = folder.files["latest"].head().decode(errors="replace").strip()
    if not tags and not re.fullmatch(r"global_step\d+", latest):
        return
    folder.take("latest")
    folder.find(latest or ".")  # Refuses a path that leads outside.
    for name in tags:
        if name != latest:
            folder.skip(name, f"'latest' names {latest or 'nothing'}")
    if latest not in tags:
        raise folder.missing(latest or "latest")
    yield from _tag(folder.folders[latest])
    for match in folder.matching(r"zero_to_fp32\.py"):
        folder.skip(match[0], "DeepSpeed's converter")


def _tag(folder: Folder) -> Iterator[Part]:
    slices = sorted({match[1] for match in folder.matching(r".*mp_rank_(\d+)_(optim|model)_states\.pt")})
    if not folder.matching(r".*zero_pp_rank_.*"):
        if (file := folder.files.get("mp_rank_00_model_states.pt")) and _needs_optimizer_files(file):
            yield Part("", flaws=[folder.unfinished("no rank has written its ZeRO optimizer file")])
        return
    for kind, pattern in (("pipeline", r"layer_\d+-model_.*"), ("mixture-of-experts", r".*expert_.*|expp_rank_.*")):
        if folder.matching(pattern):
            raise folder.unsupported(f"a DeepSpeed {kind} checkpoint, whose ZeRO shards cannot be put together")
    for number in slices:
        part = Part("deepspeed zero", ("deepspeed",))
        _add_slice(part, folder, number, len(slices))
        if len(slices) > 1:  # Each holds its own slices of the layers, and no file says along which axis.
            part.name = (f"mp_rank_{number}",)
        yield part


def _needs_optimizer_files(file: File) -> bool:
    return any(
        isinstance(state, dict) and state.get("param_shapes") and state.get("optimizer") is None
        for _, _, state in load_ranks(Part(""), {0: file})
    )


def _add_slice(part: Part, folder: Folder, number: str, slices: int) -> None:
    lead = next((match[0].partition("zero_pp")[0] for match in folder.matching(_OPTIM.format(number))), "")
    optim_files = take_ranks(folder, _OPTIM.format(number))
    model_files = take_ranks(folder, rf"zero_pp_rank_(\d{{1,9}})_mp_rank_{number}_model_states\.pt")
    sharded = bool(model_files)
    if not sharded:
        model_files = {0: folder.take(f"mp_rank_{number}_model_states.pt")}
    models, optims = list(load_ranks(part, model_files)), list(load_ranks(part, optim_files))
    count = optims[0][2]["optimizer_state_dict"]["partition_count"] if optims else max(model_files) + 1
    counts = {natural_number(each) for each in (count if isinstance(count, list) else [count])}
    if len(counts) != 1:
        raise ValueError("its groups are split over different numbers of ranks")
    world = counts.pop()
    if sharded and len(optim_files) > world and len(optim_files) % world == 0:
        raise ValueError("it has several replicas of each shard")
    require_ranks(part, folder, optim_files, world, f"{lead}zero_pp_rank_{{}}_mp_rank_{number}_optim_states.pt")
    if sharded:
        require_ranks(part, folder, model_files, world, f"zero_pp_rank_{{}}_mp_rank_{number}_model_states.pt")
    if len(optims) == world == max(optim_files) + 1 and [m[0] for m in models] == list(range(world if sharded else 1)):
        if any("ds_zero_partition_groups" in optim["optimizer_state_dict"] for _, _, optim in optims):
            raise folder.unsupported("a DeepSpeed AutoEP checkpoint, whose experts cannot be put together")
        if natural_number(models[0][2].get("mp_world_size", 1)) > slices:
            part.flaws.append(folder.unfinished(f"only {slices} of its model-parallel ranks have files"))
        _add_weights(part, models, optims, sharded)
        _add_rest(part, models, sharded)


def _add_weights(part: Part, models: list[Any], optims: list[Any], sharded: bool) -> None:
    _, file, model = models[0]
    saved = [optim["optimizer_state_dict"] for _, _, optim in optims]
    bases = [each.get("optimizer_state_dict" if sharded else "base_optimizer_state", {"state": {}}) for each in saved]
    bases = [{"state": dict(enumerate(base))} if isinstance(base, list) else base for base in bases]
    states, groups = [base["state"] for base in bases], model["param_shapes"]
    if sharded:
        parameters = list(zero.stage3(groups, [each["fp32_flat_groups"] for each in saved], states))
    else:
        masters = [each["single_partition_of_fp32_groups"] for each in saved]
        parameters = list(zero.stage2(groups, masters, states, saved[0].get("param_alignment_paddings")))
    buffers = set(model["buffer_names"])
    weights = {name: as_float32(value) for name, value in model["module"].items() if name in buffers}
    for name, size in (model.get("frozen_param_shapes") or {}).items():
        fragments = [Run([each["frozen_param_fragments"][name]]) for _, _, each in models]
        weights[name] = zero.gathered(fragments, 0, tensor_shape(size))
    weights |= {name: array for name, array, _, _ in parameters}
    weights |= {alias: weights[name] for alias, name in (model.get("shared_params") or {}).items() if name in weights}
    describe_tree(part, weights, file.name)
    if not sharded:
        describe_tree(part, model["module"], file.name, ("module",))
    elif extra := {name: value for name, value in model["module"].items() if name not in weights}:
        describe_tree(
            part, {k: v for k, v in extra.items() if getattr(v, "shape", None) != (0,)}, file.name, ("module",)
        )
    for name, _, _, moments in parameters:
        if moments:
            describe_tree(part, moments, file.name, ("optimizer", "state", name))
    replicated = Replicated(part)
    for (rank, file, _), each, base in zip(optims, saved, bases, strict=True):
        scalars = {
            index: {key: value for key, value in state.items() if key not in zero.flat_state(state)}
            for index, state in base["state"].items()
        }
        rest = {key: value for key, value in each.items() if key not in _OPTIM_LAYOUT}
        rest["state"] = {name: scalars[index] for name, _, index, _ in parameters if scalars.get(index)}
        rest["param_groups"] = [{k: v for k, v in g.items() if k != "params"} for g in base.get("param_groups", ())]
        replicated.add(rank, file, {key: value for key, value in rest.items() if value != {}}, ("optimizer",))


def _add_rest(part: Part, models: list[Any], sharded: bool) -> None:
    """Counters, the scheduler and the caller's own state. In stage 3 every rank saves them, and its own buffers."""
    replicated = Replicated(part)
    first: dict[Any, Tensor] = {}
    for rank, file, model in models:
        rest = {key: value for key, value in model.items() if key not in (*_MODEL_LAYOUT, "shared_params", "optimizer")}
        found = Part("")
        describe_tree(found, rest, file.name)
        replicated.add_values(rank, found.values, ())
        part.tensors += found.tensors if rank == 0 else []
        for name in model["buffer_names"] if sharded else ():
            if isinstance(buffer := as_float32(model["module"].get(name)), Array):
                found.tensors.append(Tensor((name,), buffer.dtype, buffer.shape, buffer.pieces))
        for tensor in found.tensors:
            if rank == 0:
                first[tensor.path] = tensor
            elif not _same(first.get(tensor.path), tensor, file):
                tensor.path = (f"rank{rank}", *tensor.path)
                part.tensors.append(tensor)


def _same(first: Tensor | None, other: Tensor, file: File) -> bool:
    """Ranks may differ here by design, so a copy cannot be a replica. Listing each would tie keys to the world size."""
    if first is None or (first.dtype, first.shape) != (other.dtype, other.shape) or other.nbytes > _LARGEST_RANK_LOCAL:
        return False
    reader = Reader(file.store)
    return reader.read(first.window()).tobytes() == reader.read(other.window()).tobytes()
