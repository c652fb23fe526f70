import itertools
import os
import shutil

import pytest
import torch

import samerun
from samerun.saves.names import is_temporary
from samerun.saves.steps import steps_of
from tests.faults import NO_PERMISSION, failing_io
from tests.seal import samples
from tests.seal.samples import MIB, find, flip, state
from tests.support import causes, cli, cli_json


def run_folder(folder, write=samples.dcp_one, steps=(9, 10, 100)):
    (run := folder / "run").mkdir()
    paths = {}
    for step in steps:
        saved = write(folder, state())
        paths[step] = saved.rename(run / f"step-{step}{saved.suffix}")
    return run, paths


@pytest.mark.parametrize(
    "names",
    [
        "checkpoint-1000 checkpoint-999 checkpoint-90",
        "10 9 0",
        "global_step10 global_step9",
        "iter_0001000 iter_0000900",
        "step100-unsharded step99",
        "epoch=2-step=30-v1.ckpt epoch=2-step=30.ckpt epoch=1-step=20.ckpt",
        "step=20-val_loss=0.11.ckpt step=10-val_loss=0.95.ckpt",
        "ckpt-epoch=10-val_loss=0.1.ckpt ckpt-epoch=09-val_loss=0.9.ckpt",
        "ep1-ba200-rank0.pt ep0-ba30-rank0.pt",
        "epoch2_batch5.pt epoch1_batch900.pt",
        "llama-7b-step20-seed999 llama-7b-step3-seed999",
        "model_200_fp16.pt model_30_fp16.pt",
        "gpt2_100.h5 gpt2_20.h5",
        "step10k step9500",
        "resnet50_30.pt resnet50_4.pt",
        "10_loss_3.pt 9_loss_4.pt",
        "model_100_seed1.pt model_90_seed1.pt",
        "model_100_20240101-0900.pt model_90_20240101-2300.pt",
        "model_20240102.pt model_20240101.pt",
        "checkpoint_2_1000.pt checkpoint_2_900.pt checkpoint_1_500.pt",
        "step_1_000_000 step_10_000 step_1_000 step_900",
        "step_1_234 step_999",
        "step1,500.pt step900.pt",
        "model_1_500.pt model_1_000.pt model_900.pt",
        "step_1000_256 step_900_256",
        "run_2_1000.pt run_2_500.pt run_2_000.pt",
        "gpt2_1000.pt gpt2_100.pt gpt2_000.pt",
        "epoch_2.pt epoch_1_500.pt epoch_1_000.pt",
        "step1.5M step1M step900k step1.5k step1400",
        "model_1M.pt model_10k.pt model_9500.pt",
        "ckpt_1M ckpt_900k",
        "tokens_10B tokens_2B tokens_900M",
        "step_1e+05 step_2e4 step_9000",
        "1000steps_gpu2.pt 900steps_gpu8.pt",
        "epoch_2.pt epoch_1.5.pt epoch_1.25.pt epoch_1.pt",
        "model_100_wer12.pt model_90_wer15.pt",
        "model_100_a3f0c2.pt model_90_839201.pt",
        "model_wer12_100.pt model_wer15_90.pt",
        "warmup_step500_step1000 warmup_step500_step900",
        "steps1000_checkpoint-50 steps1000_checkpoint-9",
        "2024-01-02_09-00-05 2024-01-01_23-30-59",
        "model_20240102_0900.pt model_20240101_2300.pt",
        "weights.10-0.21.hdf5 weights.09-0.95.hdf5",
        "epoch2_batch5.pt epoch1_batch900.pt step_3.pt",
        "epoch2_batch5.pt epoch1_batch900.pt",
        "epoch_3.pth epoch_2.pth",
    ],
)
def test_names_are_ordered_by_step(tmp_path, names):
    clutter = [
        "last.ckpt",
        "resnet50_best.pt",
        "resnet50.pth",
        "eval_7777",
        "seed99999",
        "slurm-99999.out",
        "events.out.tfevents.1700000000.n1.7",
        "model-09999-of-09999.safetensors",
    ]
    oldest_first = names.split()[::-1]
    saved_in_order(tmp_path, " ".join([*clutter, *oldest_first]))
    assert samerun.latest(tmp_path).path == str(tmp_path / oldest_first[-1])
    for newer, older in itertools.pairwise(names.split()):
        os.truncate(tmp_path / newer, 100)
        assert samerun.latest(tmp_path).path == str(tmp_path / older)


@pytest.mark.parametrize("write", samples.WRITERS)
def test_damaged_ones_are_passed_over(tmp_path, write):
    run, paths = run_folder(tmp_path, write)
    for path in paths.values():
        samerun.seal(path)
    report = samerun.latest(run)
    assert (report.verdict, report.path, report.step, report.findings) == ("pass", str(paths[100]), 100, [])
    flip(*find(paths[100], state()["model.a"][0]))
    report = samerun.latest(run)
    assert (report.verdict, report.path, report.passed_over) == (
        "pass",
        str(paths[10]),
        [{"path": str(paths[100]), "step": 100}],
    )
    assert "model.a" in report.findings[0].message
    assert samerun.latest(run, quick=True).step == 100
    for step in (9, 10):
        os.truncate(*find(paths[step], state()["model.a"][0]))
    report = samerun.latest(run)
    assert (report.verdict, report.path) == ("fail", None)


@pytest.mark.parametrize(
    ("name", "step"),
    [("step_1_000", 1000), ("ckpt-2.5k.pt", 2500), ("gpt2_100_gpu8.pt", 100), ("ckpt_7b_30", 30), ("9_steps.zip", 9)],
)
def test_the_step_of_a_name_alone(name, step):
    assert steps_of([name])[name].number == step


def saved_in_order(folder, names):
    for second, name in enumerate(names.split(), 1):
        torch.save(state(), folder / name)
        os.utime(folder / name, (second, second))


@pytest.mark.parametrize(
    ("names", "newest", "warnings"),
    [
        ("epoch_5.pt step_100.pt", "step_100.pt", []),
        ("step_100.pt epoch_5.pt", None, ["unchecked"]),
        ("model_12-31-2023.pt model_01-01-2024.pt", None, ["unchecked"]),
        ("model_900.pt model_1_500.pt", None, ["unchecked"]),
        ("best_epoch_3.pt model_1000.pt", "model_1000.pt", []),
        ("stage1_step5000.pt stage2_step100.pt", None, ["unchecked"]),
        ("step_100.pt step_90.pt", "step_100.pt", []),
        ("G_100.pt G_50.pt D_100.pt D_50.pt", "G_100.pt", []),
        ("vit_patch16_224.pt model_9.pt model_10.pt", "model_10.pt", []),
        ("llama-7b.pt llama-100.pt llama-500.pt", "llama-500.pt", []),
        ("model_top95_90.pt model_top92_100.pt", None, ["unchecked"]),
        ("step_500.pt step_1000.pt best_epoch_3.pt", "step_1000.pt", ["unexpected"]),
        ("model_100.pt gpt2_export.pt", "model_100.pt", []),
    ],
)
def test_numbers_of_two_series_must_agree_with_the_files_times(tmp_path, names, newest, warnings):
    saved_in_order(tmp_path, names)
    (tmp_path / "version_1").mkdir()
    report = samerun.latest(tmp_path)
    assert (report.path, causes(report)) == (newest and str(tmp_path / newest), warnings)


@pytest.mark.parametrize(
    "names",
    [
        "model_100_wer12.pt model_90_wer15.pt",
        "weights.10-0.21.pt weights.09-0.95.pt",
        "2024-01-02_09-00-05.pt 2024-01-01_23-30-59.pt",
        "model_100_20240102-0900.pt model_90_20240101-2300.pt",
        "model_1000.pt best_model_900.pt",
        "G_100.pt G_50.pt D_90.pt",
        "model_2_500.pt model_1_250.pt",
    ],
)
def test_a_copy_s_times_do_not_stop_a_job(tmp_path, names):
    saved_in_order(tmp_path, names)
    assert samerun.latest(tmp_path).path == str(tmp_path / names.split()[0])


@pytest.mark.parametrize(
    ("model", "beside"),
    [
        ("model_{}.pt", "optim_{}.pt"),
        ("ckpt_{}.pt", "optimizer_{}.pt"),
        ("checkpoint_{}.pt", "checkpoint_{}_ema.pt"),
        ("step={}.ckpt", "step={}-EMA.ckpt"),
        ("model0{}.pt", "opt0{}.pt"),
        ("model0{}.pt", "ema_0.9999_0{}.pt"),
    ],
)
def test_what_lies_beside_a_model_is_never_printed_in_its_place(tmp_path, model, beside):
    saved_in_order(tmp_path, " ".join(name.format(step) for step in (1, 2) for name in (model, beside)))
    newest = tmp_path / model.format(2)
    assert ((report := samerun.latest(tmp_path)).path, report.findings) == (str(newest), [])
    with samples.flipped(*find(tmp_path / beside.format(2), state()["model.a"])):
        assert samerun.latest(tmp_path).path == str(tmp_path / model.format(1))
    newest.unlink()
    assert samerun.latest(tmp_path).path == str(tmp_path / model.format(1))


def test_an_optimizer_does_not_stand_in_for_a_model_of_an_unknown_format(tmp_path):
    saved_in_order(tmp_path, "optimizer_1.pt")
    assert samerun.latest(tmp_path)
    (tmp_path / "model_1.h5").write_bytes(b"\x89HDF" + bytes(2 * MIB))
    assert samerun.latest(tmp_path).verdict == "inconclusive"


def test_a_model_and_its_optimizer_are_one_checkpoint(tmp_path):
    saved_in_order(tmp_path, "model_1.pt optim_1_rank0.pt model_2.pt optim_2_rank0.pt last.pt")
    for step in (1, 2):
        torch.save({"last_epoch": step}, tmp_path / f"scheduler_{step}.pt")
    (tmp_path / "model_2.onnx").write_bytes(b"an export of some kind")
    report = samerun.latest(tmp_path)
    assert report.path == str(tmp_path / "model_2.pt") and "last.pt" in report.not_covered[-1]
    for name in ("model_2.pt", "optim_2_rank0.pt"):
        with samples.flipped(*find(tmp_path / name, state()["model.a"])):
            assert samerun.latest(tmp_path).path == str(tmp_path / "model_1.pt")


@pytest.mark.parametrize("lost", ["model.pt", "rank0.pt"])
def test_one_that_lost_a_sealed_file_is_passed_over(tmp_path, lost):
    for step in (1, 2):
        (folder := tmp_path / f"step-{step}").mkdir()
        saved_in_order(folder, "model.pt rank0.pt rank1.pt")
        assert all(map(samerun.seal, samples.files_of(folder)))
    assert samerun.latest(tmp_path).step == 2
    (folder / lost).unlink()
    assert samerun.latest(tmp_path).step == 1


def test_no_checksums_is_a_warning_unless_a_seal_is_required(tmp_path):
    run, paths = run_folder(tmp_path, samples.safetensors)
    samerun.seal(paths[9])
    report = samerun.latest(run)
    assert report and (report.step, causes(report)) == (100, ["unsealed"])
    assert samerun.latest(run, require_seal=True).step == 9


def test_unfinished_saves_and_other_things_are_passed_over(tmp_path):
    run, paths = run_folder(tmp_path)
    shutil.copytree(paths[100], run / "step-200.tmp")
    (paths[100] / ".metadata").unlink()
    for name in ("step-300", "step-400", "eval-500", "step-600"):
        (run / name).mkdir()
    (run / "step-400" / "config.json").write_text("{}")
    (run / "eval-500" / "samples").write_bytes(b"?" * 2 * MIB)
    torch.save({"epoch": 3}, run / "step-600" / "scheduler.pt")
    (run / "step-700.pt").touch()
    report = samerun.latest(run)
    assert report.step == 10
    assert [one["step"] for one in report.passed_over] == [700, 600, 400, 300, 200, 100]


def test_temporary_names():
    names = [
        "tmp-checkpoint-5",
        "5.orbax-checkpoint-tmp-17",
        "step5.pt.part",
        "step5_temp.pt",
        "temp0.7-step5",
        "part2-5",
    ]
    assert [is_temporary(name) for name in names] == [True] * 4 + [False] * 2


def test_one_that_lacks_files_that_the_one_before_has_is_passed_over(tmp_path):
    for step, names in ((1, ["model", "optim"]), (2, ["model"])):
        (tmp_path / f"step-{step}").mkdir()
        for name in names:
            torch.save(state(), tmp_path / f"step-{step}" / f"{name}.pt")
    report = samerun.latest(tmp_path)
    assert report and report.step == 1 and "optim.pt" in report.findings[0].message


def test_every_rank_s_file_must_be_whole(tmp_path):
    for name in ("ba1-rank0.pt", "ba1-rank1.pt", "ba2-rank0.pt", "ba2-rank1.pt"):
        torch.save(state(), tmp_path / name)
    assert samerun.latest(tmp_path).path == str(tmp_path / "ba2-rank0.pt")
    os.truncate(tmp_path / "ba2-rank1.pt", 100)
    assert samerun.latest(tmp_path).path == str(tmp_path / "ba1-rank0.pt")


def test_a_newer_one_that_cannot_be_read_is_not_passed_over(tmp_path):
    run, paths = run_folder(tmp_path)
    with failing_io(paths[100], 1, fault=NO_PERMISSION, for_good=True):
        report = samerun.latest(run)
    assert (report.verdict, report.path) == ("inconclusive", None)
    (paths[100] / ".samerun-seal").write_bytes(b"samerun-seal 2 from the future")
    assert samerun.latest(run).verdict == "inconclusive"
    shutil.rmtree(paths[100])
    paths[100].mkdir()
    (paths[100] / "weights.xyz").write_bytes(b"?" * 2 * MIB)
    assert samerun.latest(run).verdict == "inconclusive"


def test_no_checkpoints(tmp_path):
    (tmp_path / "version_0").mkdir()
    assert samerun.latest(tmp_path).verdict == samerun.latest(tmp_path / "absent").verdict == "inconclusive"


def test_the_command_prints_the_path_alone(tmp_path):
    run, paths = run_folder(tmp_path, samples.torch_zip)
    os.truncate(paths[100], 200)
    done = cli("latest", run)
    assert (done.returncode, done.stdout) == (0, f"{paths[10]}\n")
    assert "step-100.pt" in done.stderr and "cut short" in done.stderr
    assert cli_json("latest", run)[1]["path"] == str(paths[10])
    done = cli("latest", run, "--require-seal")
    assert (done.returncode, done.stdout) == (1, "")


def test_a_step_that_lacks_some_ranks_files(tmp_path):
    for step, ranks in {1: (0, 1, 2), 2: (0, 1), 3: (0, 2)}.items():
        for rank in ranks:
            torch.save(state(), tmp_path / f"ep0-ba{step}-rank{rank}.pt")
    report = samerun.latest(tmp_path)
    assert (report.step, causes(report)) == (1, ["incomplete", "incomplete"])
    assert "rank 1 is missing" in report.findings[0].message and "rank2" in report.findings[1].message
    torch.save(state(), tmp_path / "ep0-ba3-rank1.pt")
    assert ((report := samerun.latest(tmp_path)).step, report.findings) == (3, [])


def test_a_file_that_was_never_renamed_marks_an_unfinished_save(tmp_path):
    for name in ("step1/model.pt", "step1/model.pt.tmp", "step2/model.pt.tmp"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        torch.save(state(), tmp_path / name)
    report = samerun.latest(tmp_path)
    assert (report.step, causes(report)) == (1, ["incomplete"])


def test_within_a_checkpoint_a_sealed_file_that_is_gone_was_not_pruned(tmp_path):
    for folder in (tmp_path / "step-1", tmp_path / "step-2"):
        folder.mkdir()
        for name in ("epoch-1.pt", "epoch-2.pt"):
            assert samerun.seal(samples.torch_zip(folder, state()).rename(folder / name))
    assert samerun.latest(tmp_path).step == 2
    (tmp_path / "step-2" / "epoch-1.pt").unlink()
    report = samerun.latest(tmp_path)
    assert (report.step, causes(report)) == (1, ["missing"])
