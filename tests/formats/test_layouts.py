"""DeepSpeed, Megatron, OLMo and ColossalAI: their signs of an unfinished save, and what they refuse."""

import pytest
import torch

import samerun
from samerun import open_checkpoint
from tests.formats.support import copy_of, description, faults_of, only_fault, path_of, refusal, values_of


@pytest.mark.parametrize(
    ("case", "lost", "kind", "words"),
    [
        ("deepspeed_zero2", "*/*rank_1_*optim_states.pt", "missing", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("deepspeed_zero2", "*/*optim_states.pt", "incomplete", "no rank has written"),
        ("deepspeed_zero2", "*/*model_states.pt", "missing", "mp_rank_00_model_states.pt"),
        ("deepspeed_zero2", "*/*", "missing", "global_step3"),
        ("deepspeed_zero3", "*/*rank_0_*model_states.pt", "missing", "zero_pp_rank_0_mp_rank_00_model_states.pt"),
        ("deepspeed_zero1_model_parallel", "*/*mp_rank_01*", "incomplete", "only 1 of its 2 model-parallel ranks"),
        ("megatron_torch_dist", "metadata.json", "incomplete", "Megatron writes last"),
        ("megatron_torch_dist", "common.pt", "missing", "common.pt"),
        ("olmo_core", ".metadata.json", "incomplete", "written last"),
        ("olmo_core", "train/rank1.pt", "missing", "train/rank1.pt"),
        ("olmo_sharded_local", "config.yaml", "incomplete", "OLMo writes last"),
        ("olmo_sharded_local", "optim/rank1.pt", "missing", "optim/rank1.pt"),
        ("olmo_sharded_olmo_core", "model/metadata.json", "incomplete", "metadata.json"),
        ("olmo_sharded_olmo_core", "optim/rank_1.safetensors", "missing", "rank_1.safetensors"),
        ("olmo_sharded_torch_legacy", "rank1.pt", "missing", "rank1.pt"),
        ("olmo_sharded_torch_legacy", "config.yaml", "incomplete", "OLMo writes last"),
        ("colossalai_bin", "optimizer/*group.bin", "missing", "pytorch_optim_group.bin"),
        ("colossalai_bin", "model/*.json", "incomplete", "index.json"),
    ],
)
def test_a_lost_file_is_named(tmp_path, case, lost, kind, words):
    folder = copy_of(case, tmp_path)
    for file in folder.glob(lost):
        file.unlink()
    only_fault(folder, kind, words)


@pytest.mark.parametrize("lost", ["model.pt", "optim.pt", "train.pt", "config.yaml"])
def test_an_unsharded_olmo_step_needs_all_its_files_and_an_export_does_not(tmp_path, lost):
    (folder := tmp_path / "step3-unsharded").mkdir()
    (folder / "config.yaml").write_text("seed: 1")
    for name in ("model.pt", "optim.pt", "train.pt"):
        torch.save({"w": torch.ones(2)}, folder / name)
        assert name == "optim.pt" or not faults_of(folder)
    (folder / lost).unlink()
    only_fault(folder, "missing", lost)


@pytest.mark.parametrize("data", [b"", bytes(900)])
def test_colossalais_scheduler_has_no_suffix(tmp_path, data):
    folder = copy_of("colossalai_bin", tmp_path)
    (folder / "lr_scheduler").write_bytes(data)
    only_fault(folder, "corrupt" if data else "truncated", "lr_scheduler")


def test_latest_names_the_tag(tmp_path):
    folder = copy_of("deepspeed_zero2", tmp_path)
    copy_of(path_of("deepspeed_zero3") / "global_step3", tmp_path).rename(folder / "global_step9")
    assert description(folder) == description(folder / "global_step3")
    assert {name.split("/")[0] for name in open_checkpoint(folder).unread} == {"global_step9"}
    (folder / "latest").write_text("../elsewhere")
    refusal(folder, "outside the checkpoint")


@pytest.mark.parametrize(
    ("name", "words"),
    [("layer_01-model_00-model_states.pt", "pipeline"), ("expp_rank_0_mp_rank_00_optim_states.pt", "experts")],
)
def test_deepspeed_variants_are_refused_by_name(tmp_path, name, words):
    folder = copy_of("deepspeed_zero2", tmp_path)
    torch.save({}, folder / "global_step3" / name)
    refusal(folder, words)


def test_deepspeed_without_zero_needs_each_model_parallel_rank(tmp_path):
    model = {"module": {"w": torch.ones(2)}, "param_shapes": None, "mp_world_size": 2}
    torch.save(model, tmp_path / "mp_rank_00_model_states.pt")
    only_fault(tmp_path, "incomplete", "only 1 of its 2 model-parallel ranks")
    torch.save(model, tmp_path / "mp_rank_01_model_states.pt")
    assert not faults_of(tmp_path)


def test_a_universal_checkpoint_has_no_rank_files(tmp_path):
    copy_of(path_of("deepspeed_zero2") / "global_step3" / "mp_rank_00_model_states.pt", tmp_path)
    only_fault(tmp_path, "incomplete", "no rank has written")
    (tmp_path / "zero" / "w").mkdir(parents=True)
    torch.save({"param": torch.ones(2)}, tmp_path / "zero" / "w" / "fp32.pt")
    assert not faults_of(tmp_path)


def test_olmo_cores_marker_must_be_whole(tmp_path):
    folder = copy_of("olmo_core", tmp_path)
    (folder / ".metadata.json").write_bytes(b"")
    only_fault(folder, "corrupt", ".metadata.json")


def test_megatrons_zarr_backend_is_refused_by_name(tmp_path):
    (tmp_path / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    refusal(tmp_path, "zarr backend")


PARAMETERS = {
    "a": torch.arange(35.0).reshape(5, 7),
    "b": torch.tensor(99.0),
    "c": torch.arange(100.0, 106).reshape(2, 3),
}
BUFFER = torch.tensor([[0.5, 3], [7, 9]]).bfloat16().t()


def shares(tensor, world, multiple=1):
    flat = tensor.reshape(-1)
    return torch.nn.functional.pad(flat, (0, -len(flat) % (multiple * world))).chunk(world)


def save_zero(folder, stage, world, edit=lambda rank, model, optimizer: None):
    """The layout of the real files in tests/data, at another world size."""
    folder.mkdir()
    joined = torch.cat([value.reshape(-1) for value in PARAMETERS.values()])
    for rank in range(world):
        model = {
            "module": {"mean": BUFFER},
            "buffer_names": ["mean"],
            "shared_params": {"tied": "a"},
            "global_steps": 3,
        }
        model["param_shapes"] = [{name: value.shape for name, value in PARAMETERS.items()}]
        if stage == 3:
            flat = torch.cat([shares(value, world)[rank] for value in PARAMETERS.values()])
            optimizer = {"fp32_flat_groups": [flat], "partition_count": world}
        else:
            flat = shares(joined, world, 2)[rank]
            unpadded = flat[: max(len(joined) - rank * len(flat), 0)]
            optimizer = {"single_partition_of_fp32_groups": [unpadded], "partition_count": [world]}
        state = {
            "state": {0: {"step": torch.tensor(3.0), "exp_avg": -flat}},
            "param_groups": [{"lr": 0.1, "params": [0]}],
        }
        optimizer["optimizer_state_dict" if stage == 3 else "base_optimizer_state"] = state
        edit(rank, model, state)
        torch.save({"optimizer_state_dict": optimizer}, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        torch.save(model, folder / f"{f'zero_pp_rank_{rank}_' * (stage == 3)}mp_rank_00_model_states.pt")
    return folder


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("world", [1, 3, 12])
def test_zero_at_any_world_size(tmp_path, stage, world):
    state = {name: {"step": torch.tensor(3.0), "exp_avg": -value} for name, value in PARAMETERS.items()}
    expected = {**PARAMETERS, "tied": PARAMETERS["a"], "mean": BUFFER.float(), "global_steps": 3}
    expected["optimizer"] = {"state": state, "param_groups": [{"lr": 0.1}]}
    expected |= {"module": {"mean": BUFFER}} if stage == 2 else {}
    assert description(save_zero(tmp_path / "zero", stage, world)) == description(expected)


def test_what_only_one_zero_rank_holds_is_listed(tmp_path):
    def edit(rank, model, optimizer):
        if rank == 2:
            model["seen"], model["module"]["mean"], optimizer["param_groups"][0]["lr"] = 4, BUFFER + 1, 0.2

    folder = save_zero(tmp_path / "zero", 3, 3, edit)
    assert (
        values_of(folder).items()
        >= {"global_steps": 3, "rank2.seen": 4, "rank2.optimizer.param_groups.0.lr": 0.2}.items()
    )
    assert [tensor.key for tensor in open_checkpoint(folder).tensors if "mean" in tensor.key] == ["mean", "rank2.mean"]


def test_the_callers_state_and_each_ranks_extra_state_are_kept(tmp_path):
    def edit(rank, model, optimizer):
        model["optimizer"], model["module"]["_extra_state"] = {"mine": 1}, {"scale": rank}

    kept = {"optimizer.mine": 1, "module._extra_state.scale": 0, "rank1.module._extra_state.scale": 1}
    assert values_of(save_zero(tmp_path / "zero", 3, 2, edit)).items() >= kept.items()


def test_zero_ranks_from_different_steps(tmp_path):
    folder = save_zero(tmp_path / "zero", 2, 2, lambda rank, _, optimizer: optimizer["state"][0]["step"].add_(rank))
    assert not faults_of(folder)
    refusal(folder, "replicas disagree")


@pytest.mark.parametrize("counter", ["model", "state", "param_groups"])
def test_zero_ranks_whose_plain_counters_disagree(tmp_path, counter):
    def edit(rank, model, optimizer, ahead=1):
        holder, key = (model, "global_steps") if counter == "model" else (optimizer[counter][0], "step")
        holder[key] = 3 + rank * ahead

    assert not faults_of(save_zero(tmp_path / "sound", 3, 2, lambda *saved: edit(*saved, ahead=0)))
    only_fault(save_zero(tmp_path / "mixed", 3, 2, edit), "incomplete", "two saves: this one is at step 4")


def test_olmo_ranks_from_different_steps(tmp_path):
    folder = copy_of("olmo_core", tmp_path)
    torch.save({"global_step": 2}, folder / "train" / "rank1.pt")
    only_fault(folder, "incomplete", "two saves: this one is at step 2")


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("absmax", [torch.ones(1), {"nested": torch.ones(22)}])
def test_optimizer_state_that_is_not_split_as_the_weights_are_is_refused(tmp_path, stage, absmax):
    folder = save_zero(tmp_path / "zero", stage, 2, lambda _, __, saved: saved["state"][0].update(absmax=absmax))
    refusal(folder, "deepspeed layout cannot be read .the optimizer's absmax")


def test_megatron_with_its_common_state_in_dcp(tmp_path):
    """As megatron-core 0.21 writes it: the item is a list that holds the state."""
    import torch.distributed.checkpoint as dcp

    common = {"iteration": 10, "checkpoint_version": 3.0}
    old, new = tmp_path / "old", tmp_path / "new"
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save({"w": torch.ones(3), "common_state/shard_0_1": [common]}, checkpoint_id=new, planner=planner, no_dist=True)
    only_fault(new, "incomplete", "Megatron writes last")
    (new / "metadata.json").touch()
    assert samerun.verify(new).verdict == "fail"
    dcp.save({"w": torch.ones(3)}, checkpoint_id=old, no_dist=True)
    torch.save(common, old / "common.pt")
    for folder in (old, new):
        (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist", "sharded_backend_version": 1}')
    assert samerun.verify(new)
    assert samerun.diff(old, new)
