from samerun.resume.saves import CheckpointFiles, Save
from samerun.saves.families import family
from tests.resume.cases import Case


def test_the_default_kills_are_in_a_later_epoch_and_at_an_epochs_end(warm):
    report = Case("loader", "optimizer-not-saved").run(warm)
    middle, end = report["comparisons"]
    assert (middle["checkpoint"], middle["checkpoint_step"], end["checkpoint_step"]) == ("step_8.pt", 8, 12)
    assert (middle["killed_step"], middle["resumed_step"], middle["departure_step"]) == (10, 8, 9)
    assert middle["same"] == ["weights", "buffers", "hyperparameters", "rng", "data", "loss", "gradients"]
    assert middle["timeline"]["weights"] == [[9, 9, "same"], [10, 18, "differs"]]
    [finding] = report["findings"]
    assert (finding["step"], finding["fate"]) == (9, "never saved")
    assert "Net.first.weight.exp_avg" in finding["keys"]


def test_only_the_rank_at_fault_is_named(warm):
    [finding] = Case("ranks", "rank-0-rng").run(warm, after=6)["findings"]
    assert (finding["cause"], finding["rank"], finding["step"]) == ("rng", 1, 7)


def test_a_pass_names_what_it_left_out(warm):
    report = Case("agent", "").run(warm, after=6)
    assert report["verdict"] == "pass"
    assert any(note.startswith("counts.preemptions:") for note in report["not_covered"])
    assert report["not_covered"][-1] == "kills at other places, as at step 12"
    report = Case("ahead", "").run(warm, after=12)
    assert (report["verdict"], "no later checkpoint was compared" in report["not_covered"][-1]) == ("pass", True)


def test_a_variable_that_is_bound_after_an_evaluation_is_seen_as_it_then_is(warm):
    report = Case("phases", "").run(warm, after=4)
    assert (report["verdict"], report["comparisons"][0]["harmless"]) == ("pass", [])


def test_a_family_leaves_out_what_varies_in_a_name():
    assert family("e1-reward=-3.5-lr=1e-05.pt") == family("e20-reward=12-lr=0.001.pt")
    assert family("run_3fa9c2d1/step-8/a.pt") == family("run_deadbeef/step-12/a.pt") != family("run_1/step-8/b.pt")
    assert family("d/3fa9c2d17e55aa01") != family("d/ffa9c2d17e55aa0b")


def test_kept_folders_hold_each_run(warm, tmp_path):
    report = Case("manual", "").run(warm, after=5, keep=tmp_path / "kept")
    assert (report["verdict"], report["folder"]) == ("pass", str(tmp_path / "kept"))
    assert (tmp_path / "kept/kill-1-killed/out/last.pt").exists()
    assert "new or empty" in Case("manual", "").run(warm, keep=tmp_path / "kept")["summary"]


def test_a_checkpoints_path_is_its_file_or_its_folder():
    def path(*names, glob=None):
        return CheckpointFiles(glob).path(Save(1, names[0], dict.fromkeys(names, 1)))

    assert path("last.pt", "latest") == "last.pt"
    assert path("ckpts/step_5.pt", "ckpts/latest") == "ckpts/step_5.pt"
    assert path("version_0/checkpoints/epoch=1-step=8.ckpt") == "version_0/checkpoints/epoch=1-step=8.ckpt"
    assert path("run1/checkpoint-8/optimizer.pt", "run1/checkpoint-8/model.safetensors") == "run1/checkpoint-8"
    assert path("step-4/__0_0.distcp", "step-4/.metadata") == "step-4"
    assert path("state/optimizer.bin", "state/model.safetensors") == "state"
    assert path("a/c-3/x/w.pt", glob="c-*") == "a/c-3"
