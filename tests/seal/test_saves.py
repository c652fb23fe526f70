"""`latest` on the folders that real trainers leave, whole and after a kill in mid-save."""

import io
import os

import pytest
import torch

import samerun
from tests.support import causes, cli


def checkpoint(width=4, optimizer=False, **values):
    state = {"model": {"w": torch.ones(width, width)}, **values}
    if optimizer:
        state["optimizer"] = {"state": {0: {"step": 99_999, "exp_avg": torch.ones(width, width)}}}
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


WHOLE = checkpoint()
CUT = WHOLE[: len(WHOLE) // 2]


def write(folder, files):
    """Files are written a second apart, in order. A str is a list of names, and a dict gives contents."""
    second = 1_000_000
    for group in files:
        for name, data in (dict.fromkeys(group.split()) if isinstance(group, str) else group).items():
            if data is None:
                data = "{}" if name.endswith(".json") else WHOLE
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data.encode() if isinstance(data, str) else data)
            second += 1
            os.utime(path, (second, second))


def at(step, **options):
    return checkpoint(global_step=step, **options)


MEGATRON = "iter_01/mp_rank_00/model_optim_rng.pt iter_01/mp_rank_01/model_optim_rng.pt"
MEGATRON_NEXT = "iter_02/mp_rank_00/model_optim_rng.pt"
TRACKER = "latest_checkpointed_iteration.txt"

# The name to pick, then the files. None is exit 2.
LAYOUTS = {
    "gan": ["G_2.pth", "G_1.pth D_1.pth G_2.pth D_2.pth"],
    "gan, one cut": ["G_1.pth", "G_1.pth D_1.pth G_2.pth", {"D_2.pth": CUT}],
    "gan, one absent": ["G_1.pth", "G_1.pth D_1.pth G_2.pth"],
    "gan, only the discriminator": ["G_1.pth", "G_1.pth D_1.pth D_2.pth"],
    "pix2pix": ["10_net_G.pth", "5_net_G.pth 5_net_D.pth latest_net_G.pth 10_net_G.pth 10_net_D.pth 15_net_G.pth"],
    "dcgan": ["netG_epoch_1.pth", "netG_epoch_0.pth netD_epoch_0.pth netG_epoch_1.pth netD_epoch_1.pth"],
    "any two parts": ["actor_100.pt", "actor_100.pt value_100.pt actor_200.pt"],
    "nanochat": ["model_01.pt", "model_01.pt meta_01.json optim_01_rank0.pt model_02.pt optim_02_rank0.pt"],
    "bare ranks": ["ckpt_200_0.pt", "ckpt_100_0.pt ckpt_100_1.pt ckpt_200_0.pt ckpt_200_1.pt ckpt_300_0.pt"],
    "batches within epochs": ["ckpt_e2_b100.pt", "ckpt_e1_b100.pt ckpt_e1_b900.pt ckpt_e2_b100.pt"],
    "the last batch of an epoch": ["net_e2_i900.pt", "net_e1_i900.pt net_e2_i100.pt net_e2_i900.pt"],
    "numbered parts": ["net_10_part1.pt", "net_10_part1.pt net_10_part2.pt net_20_part1.pt"],
    "an epoch's end": ["checkpoint2.pt", "checkpoint1.pt checkpoint_1_50.pt checkpoint_2_150.pt checkpoint2.pt"],
    "paddle": ["2.pdparams", "1.pdparams 1.pdopt 2.pdparams 2.pdopt"],
    "old optimizers pruned": ["model_3.pt", "model_1.pt model_2.pt model_3.pt optim_3.pt"],
    "an optimizer first": ["model_2.pt", "model_1.pt model_2.pt optim_3.pt"],
    "an export of one step": ["model_2.pt", "model_1.pt model_1.onnx model_2.pt"],
    "a milestone's extra file": ["s3", "s1/model.pt s2/model.pt s2/half.pt s3/model.pt"],
    "a second write": ["model_2.pt", "model_1.pt model_2.pt", {"model_2.pt.tmp": CUT}],
    "a part never renamed": ["model_1.pt", "model_1.pt model_2.pt optim_2.pt.tmp"],
    "one level down": ["step_1", "step_1/a/model.pt step_1/a/optim.pt step_2/a/model.pt"],
    "steps within": ["step_1", "step_1/model_1.pt step_1/optim_1.pt step_2/model_2.pt"],
    "an empty part": ["step_1", "step_1/model.pt step_1/loader.pkl step_2/model.pt", {"step_2/loader.pkl": ""}],
    "results added": ["step_2", "step_1/model.pt step_1/eval_results.json step_1/README.md step_2/model.pt"],
    "another format": ["step_2", "step_1/weights.pt step_2/state.pt"],
    "half-saved between": ["s1", "s1/model.pt s1/optim.pt s1/rng.pt s2/model.pt s3/model.pt s3/optim.pt"],
    "two lack the same": [None, "s1/model.pt s1/optim.pt s2/model.pt s3/model.pt"],
    "three lack the same": ["s4", "s1/model.pt s1/optim.pt s2/model.pt s3/model.pt s4/model.pt"],
    "megatron": ["iter_01", MEGATRON, {TRACKER: "1"}, MEGATRON_NEXT],
    "megatron, resized": ["iter_02", MEGATRON, MEGATRON_NEXT, {TRACKER: "2\n"}],
    "megatron, release": ["iter_01", MEGATRON, {TRACKER: "release"}],
    "megatron, pruned": ["iter_01", MEGATRON, {TRACKER: "2"}, "iter_03/mp_rank_00/a.pt iter_03/mp_rank_01/a.pt"],
    "a number of something else": ["step_20.pt", "step_10.pt step_20.pt", {"last_epoch.txt": "3"}],
    "a second write, by suffix": ["model_2.pt", "model_1.pt model_2.pt", {"model_2.tmp": CUT}],
    "deepspeed": ["global_step1", "global_step1/model.pt", {"latest": "global_step1"}, "global_step2/model.pt"],
    "mmengine": [
        "epoch_2.pth",
        "epoch_2.pth best_acc_epoch_1.pth",
        {"last_checkpoint": "/w/epoch_2.pth"},
        "epoch_3.pth",
    ],
    "detectron2": ["model_final.pth", "model_0004999.pth model_final.pth", {"last_checkpoint": "model_final.pth"}],
    "nemo": ["a--step=1.ckpt", "a--step=1.ckpt a--step=2.ckpt", {"a--step=2-unfinished": ""}],
    "nemo, last": ["a--step=2-last", "a--step=1/model.pt a--step=2-last/model.pt"],
    "a marker within": ["step_1", "step_1/model.pt step_2/model.pt", {"step_2/.incomplete": ""}],
    "no done marker": ["step_1", "step_1/model.pt", {"step_1/_SUCCESS": ""}, "step_2/model.pt"],
    "no done marker beside": ["step_1", "step_1/model.pt", {"step_1.done": ""}, "step_2/model.pt"],
    "in progress": ["step_1", "step_1/model.pt step_2_inprogress/model.pt"],
    "a run called partial": ["partial_ft_2.pt", "partial_ft_1.pt partial_ft_2.pt"],
    "lightning": ["last.ckpt", {"epoch=2-step=30.ckpt": at(30), "last.ckpt": at(50)}],
    "lightning, old last": ["epoch=2-step=30.ckpt", {"last.ckpt": at(20), "epoch=2-step=30.ckpt": at(30)}],
    "lightning, cut last": ["epoch=2-step=30.ckpt", {"epoch=2-step=30.ckpt": at(30), "last.ckpt": CUT}],
    "lightning, versions": ["last-v1.ckpt", {"last.ckpt": at(50), "step=60.ckpt": at(60), "last-v1.ckpt": at(70)}],
    "lightning, only last": ["last.ckpt", {"last.ckpt": at(50), "best.ckpt": at(40)}],
    "nanogpt": ["ckpt.pt", {"ckpt.pt": checkpoint(iter_num=7)}],
    "timm": ["last.pth.tar", {"checkpoint-3.pth.tar": checkpoint(epoch=3), "last.pth.tar": checkpoint(epoch=5)}],
    "timm, recovery": ["last.pth.tar", dict.fromkeys(["recovery-3-50.pth.tar", "last.pth.tar"], checkpoint(epoch=3))],
    "ignite, killed": ["checkpoint_6.pt", "checkpoint_4.pt checkpoint_6.pt", {"tmp6sgi2ktu": CUT}],
    "fairseq": [
        "checkpoint_3_250.pt",
        {f"checkpoint{epoch}.pt": checkpoint(history=[{"num_updates": epoch * 100}]) for epoch in (1, 2)},
        {"checkpoint_3_250.pt": checkpoint(history=[{"num_updates": 250}])},
    ],
    "epochs after steps": ["epoch_5.pt", {"step_100.pt": at(100), "epoch_5.pt": at(150)}],
    "an interrupt": ["interrupted.pt", {"step_100.pt": at(100), "interrupted.pt": at(130)}],
    "a setting is no step": ["step_1.pt", "step_1.pt", {"last.pt": checkpoint(args={"steps": 900})}],
    "the start of a fine-tuning": ["step_1.pt", {"base.ckpt": at(9000), "step_1.pt": at(1)}],
    "another model": ["step_1.pt", {"step_1.pt": at(1), "teacher.ckpt": at(9000, width=8)}],
    "final weights alone": ["step_1.pt", {"step_1.pt": at(1, optimizer=True), "final.pt": at(2)}],
    "a series of weights": ["ckpt_2.pt", {"ckpt_1.pt": WHOLE, "ckpt_2.pt": at(2, optimizer=True)}, "w_3.pt w_4.pt"],
    "a newer stray with a step": ["epoch_9.pt", {"epoch_9.pt": checkpoint(epoch=9), "vit.pt": checkpoint(epoch=300)}],
    "a stray beside last": ["last.ckpt", {"last.ckpt": at(50), "vit_224.pth": WHOLE}],
    "two plain names": [None, {"base.pt": at(9000), "ckpt.pt": at(10)}],
    "slots by letter": ["slot_a.pt", {"slot_b.pt": at(20), "slot_a.pt": at(30)}],
    "slots by number": ["ckpt_0.pt", {"ckpt_1.pt": at(20), "ckpt_0.pt": at(30)}],
    "last, of two saves": ["G_1.pt", {"G_1.pt": at(1), "last_D.pt": at(2), "last_G.pt": at(3)}],
    "last, half-saved": ["s1", {"s1/model.pt": at(1), "s1/optim.pt": WHOLE, "last/model.pt": at(2)}],
    "samples beside one file": ["ckpt.pt", {"ckpt.pt": at(5), "samples_9.pt": WHOLE}],
    "a score": ["model_10.pt", "model_9.pt model_10.pt best_model_95.pt"],
    "a model called opt": ["opt-125m-step2.pt", "opt-125m-step1.pt opt-125m-step2.pt vit_224.pt"],
    "a model in 3d": ["unet3d_2.pt", "unet3d_1.pt unet3d_2.pt vit_224.pt"],
    "a stray": ["epoch_2.pth", "epoch_2.pth vit_224.pth"],
    "side files": ["model_2.pt", "model_1.pt model_2.pt ema_3.pt samples_step4.pt eval_5/x.pt a_6.npy a_7.npy"],
    "ignite": ["checkpoint_20.pt", "checkpoint_10.pt checkpoint_20.pt best_model_95_accuracy=0.95.pt"],
    "two seeds": [None, "seed1_step1.pt seed2_step1.pt seed1_step2.pt"],
    "two models": [None, "a_step1.pt", {"b_step2.pt": checkpoint(width=8)}],
    "two stages": [None, "pretrain_step900.pt finetune_step10.pt"],
    "placeholders": ["s1.pt", {"s1.pt": checkpoint(b=torch.ones(1)), "s2.pt": checkpoint(0, b=torch.ones(1))}],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_newest_whole_save_is_picked(tmp_path, layout):
    expected, *files = LAYOUTS[layout]
    write(tmp_path, files)
    report = samerun.latest(tmp_path)
    assert (report.path, report.exit_code) == ((str(tmp_path / expected), 0) if expected else (None, 2))


def test_a_later_copy_of_an_old_save_does_not_make_that_the_newest(tmp_path):
    write(tmp_path, ["ckpt_10.pt ckpt_20.pt ckpt_10_backup.pt"])
    os.utime(tmp_path / "ckpt_10_backup.pt")
    report = samerun.latest(tmp_path)
    assert report.exit_code == 2 and "ckpt_20.pt may be unfinished" in str(report)


def test_a_first_save_that_lacks_a_rank_of_its_stated_world(tmp_path):
    write(tmp_path, ["global_step_1/actor/model_world_size_2_rank_0.pt"])
    assert samerun.latest(tmp_path).verdict == "fail"
    write(tmp_path, ["global_step_1/actor/model_world_size_2_rank_1.pt"])
    assert samerun.latest(tmp_path).step == 1


def test_a_stray_does_not_stand_in_for_a_damaged_run(tmp_path):
    write(tmp_path, [{"epoch_1.pth": CUT, "vit_224.pth": WHOLE}])
    assert samerun.latest(tmp_path).verdict == "fail"


def test_a_pattern_settles_two_readings(tmp_path):
    write(tmp_path, ["model_top95_90.pt model_top92_100.pt"])
    done = cli("latest", tmp_path)
    assert (done.returncode, done.stdout) == (2, "") and "--pattern" in done.stderr
    assert cli("latest", tmp_path, "--pattern", "model_*_{step}.pt").stdout == f"{tmp_path / 'model_top92_100.pt'}\n"
    assert samerun.latest(tmp_path, pattern="*top95*").path == str(tmp_path / "model_top95_90.pt")
    assert samerun.latest(tmp_path, pattern="other*").verdict == "inconclusive"


def test_a_file_added_to_a_sealed_save_is_a_warning_and_a_changed_one_is_damage(tmp_path):
    write(tmp_path, ["step_1/model.pt step_2/model.pt step_2/config.json"])
    assert samerun.seal(tmp_path / "step_2")
    write(tmp_path, ["step_2/scores.json"])
    for quick in (False, True):
        report = samerun.latest(tmp_path, quick=quick)
        assert (report.step, causes(report)) == (2, ["unexpected"])
    write(tmp_path, [{"step_2/config.json": "{} "}])
    assert samerun.latest(tmp_path).step == 1


def test_a_seal_settles_that_a_smaller_save_is_whole(tmp_path):
    write(tmp_path, ["s1/model.pt s1/optim.pt s2/model.pt"])
    assert samerun.latest(tmp_path).step == 1
    assert samerun.seal(tmp_path / "s2")
    report = samerun.latest(tmp_path)
    assert report.step == 2 and "optim.pt" in report.findings[0].message


def test_a_file_added_long_after_a_save_is_not_expected_of_the_next(tmp_path):
    write(tmp_path, ["s1/model.pt s1/mmlu.json s2/model.pt"])
    assert samerun.latest(tmp_path).step == 1
    os.utime(tmp_path / "s1/mmlu.json", (2_000_000, 2_000_000))
    assert samerun.latest(tmp_path).step == 2


@pytest.mark.parametrize(("ranks", "verdict"), [("012", "pass"), ("013", "fail"), ("123", "fail"), ("23", "pass")])
def test_a_gap_among_the_trainer_s_ranks(tmp_path, ranks, verdict):
    names = ["pytorch_model.bin", "optimizer.pt", "scheduler.pt", "training_args.bin", "trainer_state.json"]
    write(tmp_path, [*names, *(f"rng_state_{rank}.pth" for rank in ranks)])
    assert samerun.verify(tmp_path).verdict == verdict
