"""DeepSpeed ZeRO, stages 1 to 3, as the consolidated model: fp32 weights and moments under their parameter names."""

import re
from collections.abc import Container, Iterator
from typing import Any

from samerun.core.checkpoint import Tensor
from samerun.core.errors import DamageError
from samerun.core.reader import Reader
from samerun.formats.base.files import File, Folder
from samerun.formats.base.flat import FlatBuffer
from samerun.formats.base.nodes import Array
from samerun.formats.base.part import Part, natural_number, tensor_shape
from samerun.formats.base.tree import describe_tree
from samerun.formats.base.widened import as_float32
from samerun.formats.layouts import zero
from samerun.formats.layouts.ranks import Loaded, Replicated, SameStep, load_ranks, require_ranks, take_ranks

_STATES = r".*_(optim|model)_states\.pt"
_OPTIM = r"(?:bf16_|fp16_)?zero_pp_rank_(\d{{1,9}})_mp_rank_{}_optim_states\.pt"
# What says how the state is cut, rather than what it is.
_MODEL_LAYOUT = (
    *("module", "buffer_names", "param_shapes", "shared_params"),
    *("frozen_param_shapes", "frozen_param_fragments"),
)
_OPTIM_LAYOUT = (
    *("base_optimizer_state", "optimizer_state_dict", "single_partition_of_fp32_groups", "fp32_flat_groups"),
    *("group_paddings", "param_alignment_paddings", "partition_count", "param_slice_mappings", "zero_stage"),
    *("ds_version", "universal_checkpoint_info"),
)
_LARGEST_RANK_LOCAL = 1 << 20
_PARTITIONED = (0,)
"""The shape of a parameter in `module` in stage 3."""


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


def _tag(folder: Folder) -> Iterator[Part]:
    slices = sorted({match[1] for match in folder.matching(r".*mp_rank_(\d+)_(optim|model)_states\.pt")})
    if not folder.matching(r".*zero_pp_rank_.*"):
        yield Part("", flaws=list(_signs_without_zero(folder, len(slices))))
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


def _signs_without_zero(folder: Folder, slices: int) -> Iterator[DamageError]:
    """Stage 0 and the universal layout, which has a folder `zero`, are ordinary files, and are read one by one."""
    first = [folder.files[match[0]] for match in folder.matching(r"mp_rank_\d+_model_states\.pt")[:1]]
    for _, _, model in load_ranks(Part(""), dict(enumerate(first))):
        if isinstance(model, dict):
            if model.get("param_shapes") and model.get("optimizer") is None and "zero" not in folder.folders:
                yield folder.unfinished("no rank has written its ZeRO optimizer file")
            yield from _lost_slices(folder, model, slices)


def _lost_slices(folder: Folder, model: dict[str, Any], slices: int) -> Iterator[DamageError]:
    expected = natural_number(model.get("mp_world_size", 1))
    if expected > slices:
        yield folder.unfinished(f"only {slices} of its {expected} model-parallel ranks wrote files")


def _add_slice(part: Part, folder: Folder, number: str, slices: int) -> None:
    optim_names = [match[0] for match in folder.matching(_OPTIM.format(number))]
    precision = optim_names[0].partition("zero_pp")[0] if optim_names else ""
    optim_files = take_ranks(folder, _OPTIM.format(number))
    model_files = take_ranks(folder, rf"zero_pp_rank_(\d{{1,9}})_mp_rank_{number}_model_states\.pt")
    sharded = bool(model_files)  # Stage 3.
    if not sharded:
        model_files = {0: folder.take(f"mp_rank_{number}_model_states.pt")}
    models, optims = list(load_ranks(part, model_files)), list(load_ranks(part, optim_files))
    if optims:
        _, _, first_optim = optims[0]
        count = first_optim["optimizer_state_dict"]["partition_count"]
    else:
        count = max(model_files) + 1
    counts = {natural_number(each) for each in (count if isinstance(count, list) else [count])}
    if len(counts) != 1:
        raise ValueError("its groups are split over different numbers of ranks")
    world = counts.pop()
    if sharded and len(optim_files) > world and len(optim_files) % world == 0:
        raise ValueError("it has several replicas of each shard")
    require_ranks(part, folder, optim_files, world, f"{precision}zero_pp_rank_{{}}_mp_rank_{number}_optim_states.pt")
    if sharded:
        require_ranks(part, folder, model_files, world, f"zero_pp_rank_{{}}_mp_rank_{number}_model_states.pt")
    has_all_optimizers = len(optims) == world == max(optim_files) + 1
    has_all_models = [rank for rank, _, _ in models] == list(range(world if sharded else 1))
    if not (has_all_optimizers and has_all_models):
        return
    if any("ds_zero_partition_groups" in optim["optimizer_state_dict"] for _, _, optim in optims):
        raise folder.unsupported("a DeepSpeed AutoEP checkpoint, whose experts cannot be put together")
    _, file, model = models[0]
    part.flaws += _lost_slices(folder, model, slices)
    parameters = _parameters(model, optims, sharded)
    weights = _weights(models, parameters)
    describe_tree(part, weights, file.name)
    _add_optimizer(part, optims, parameters, sharded)
    _add_rest(part, models, weights, sharded)


def _base_optimizer(saved: dict[str, Any], sharded: bool) -> dict[str, Any]:
    """The wrapped optimizer's state dict. An elastic checkpoint has only its states, as a list."""
    base = saved.get("optimizer_state_dict" if sharded else "base_optimizer_state", [])
    return {"state": dict(enumerate(base))} if isinstance(base, list) else base


def _parameters(model: dict[str, Any], optims: list[Loaded], sharded: bool) -> list[zero.Parameter]:
    saved = [optim["optimizer_state_dict"] for _, _, optim in optims]
    groups = model["param_shapes"]
    states = [_base_optimizer(each, sharded)["state"] for each in saved]
    if sharded:
        return list(zero.stage3(groups, [each["fp32_flat_groups"] for each in saved], states))
    masters = [each["single_partition_of_fp32_groups"] for each in saved]
    return list(zero.stage2(groups, masters, states, saved[0].get("param_alignment_paddings")))


def _weights(models: list[Loaded], parameters: list[zero.Parameter]) -> dict[str, Any]:
    """What DeepSpeed's zero_to_fp32.py exports."""
    _, _, model = models[0]
    buffers = set(model["buffer_names"])
    weights = {name: as_float32(value) for name, value in model["module"].items() if name in buffers}
    for name, size in (model.get("frozen_param_shapes") or {}).items():
        fragments = [FlatBuffer([each["frozen_param_fragments"][name]]) for _, _, each in models]
        weights[name] = zero.gathered(fragments, 0, tensor_shape(size))
    weights |= {parameter.name: parameter.weights for parameter in parameters}
    aliases = model.get("shared_params") or {}
    return weights | {alias: weights[name] for alias, name in aliases.items() if name in weights}


def _add_optimizer(part: Part, optims: list[Loaded], parameters: list[zero.Parameter], sharded: bool) -> None:
    for parameter in parameters:
        if parameter.moments:
            describe_tree(part, parameter.moments, optims[0][1].name, ("optimizer", "state", parameter.name))
    replicated, steps = Replicated(part), SameStep(part)
    for rank, file, optim in optims:
        saved = optim["optimizer_state_dict"]
        base = _base_optimizer(saved, sharded)
        scalars = {index: _without(state, zero.flat_state(state)) for index, state in base["state"].items()}
        # FusedAdam and CPUAdam count in each state, and Apex in each group.
        counters = [*scalars.values(), *base.get("param_groups", ())]
        steps.add(file, {position: each.get("step") for position, each in enumerate(counters)})
        rest = _without(saved, _OPTIM_LAYOUT)
        rest["state"] = {each.name: scalars[each.group] for each in parameters if scalars.get(each.group)}
        if "param_groups" in base:
            rest["param_groups"] = [_without(group, ["params"]) for group in base["param_groups"]]
        replicated.add(rank, file, {key: value for key, value in rest.items() if value != {}}, ("optimizer",))


def _without(state: dict[Any, Any], keys: Container[Any]) -> dict[Any, Any]:
    return {key: value for key, value in state.items() if key not in keys}


def _add_rest(part: Part, models: list[Loaded], weights: dict[str, Any], sharded: bool) -> None:
    """Counters, the scheduler and the caller's own state. In stage 3 every rank saves them, and its own buffers."""
    replicated = Replicated(part)
    first: dict[Any, Tensor] = {}
    for rank, file, model in models:
        rest = _without(model, _MODEL_LAYOUT)
        if rest.get("optimizer") is None:  # DeepSpeed's placeholder, unless the caller's state has this key.
            rest.pop("optimizer", None)
        module = {}
        for name, value in model["module"].items():
            if not sharded or (name not in weights and getattr(value, "shape", None) != _PARTITIONED):
                module[name] = value
        if module:
            rest = {"module": module} | rest
        found = Part("")
        describe_tree(found, rest, file.name)
        replicated.add_values(rank, found.values, ())
        if rank == 0:
            part.tensors += found.tensors
        for name in model["buffer_names"] if sharded else ():
            buffer = as_float32(model["module"].get(name))
            if isinstance(buffer, Array):
                found.tensors.append(Tensor((name,), buffer.dtype, buffer.shape, buffer.pieces))
        for tensor in found.tensors:
            if rank == 0:
                first[tensor.path] = tensor
            elif not _same(first.get(tensor.path), tensor, file):
                tensor.path = (f"rank{rank}", *tensor.path)
                part.tensors.append(tensor)


def _same(first: Tensor | None, other: Tensor, file: File) -> bool:
    """True if both are small and hold the same bytes. Ranks may differ here by design, so these are no replicas."""
    if first is None or (first.dtype, first.shape) != (other.dtype, other.shape) or other.nbytes > _LARGEST_RANK_LOCAL:
        return False
    reader = Reader(file.store)
    return reader.read(first.window()).tobytes() == reader.read(other.window()).tobytes()
