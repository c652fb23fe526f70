"""Each planted fault is caught, with its cause, its key and the side that is to blame."""

import pytest

from tests.render.schema import validate
from tests.support import causes

ONE, TWO = "dp=1", "dp=2"
DDP = {"WRAP": "ddp"}

# fault: save, load, cause, key, side at fault, environment
FAULTS = {
    "no_buffer": (ONE, ONE, "not_loaded", "model.table", "save", {}),
    "no_frozen": (ONE, TWO, "not_loaded", "model.frozen.weight", "save", {"FORMAT": "safetensors"}),
    "no_flag": (ONE, ONE, "not_loaded", "model.enabled", "save", {}),
    "shards_reversed": ("tp=2", ONE, "permuted", "model.down.weight", "save", {}),
    "only_rank_0_written": (TWO, ONE, "zeroed", "model.embed.weight", "save", {}),
    "moments_in_bfloat16": (ONE, ONE, "cast", "optimizer.state.up.weight.exp_avg_sq", "save", {}),
    "layers_swapped": (ONE, ONE, "swapped", "model.left.weight", "save", {}),
    "bit_flipped": (ONE, ONE, "bitflip", "model.up.weight", "save", {}),
    "nan_written": (ONE, ONE, "nonfinite", "model.up.bias", "save", {}),
    "stale": (ONE, ONE, "changed", "model.up.weight", "save", {}),
    "weights_rounded_in_place": (ONE, ONE, "changed", "model.left.weight", "save", {}),
    "save_counts_a_step": (ONE, ONE, "changed", "progress.step", "save", {}),
    "save_ends_in_eval": (ONE, ONE, "changed", "model.drop.training", "save", {}),
    "transposed": (ONE, ONE, "transposed", "model.left.weight", "load", {}),
    "divided_by_world": (ONE, TWO, "scaled", "model.up.bias", "load", DDP),
    "moments_swapped": (ONE, ONE, "swapped", "optimizer.state.left.weight.exp_avg", "load", {}),
    "step_count_reset": (ONE, ONE, None, "optimizer.state.up.weight.step", "load", {}),
    "last_rows_skipped": (ONE, "tp=2", "not_loaded", "model.up.weight", "load", {}),
    "only_rank_0_loads": (ONE, TWO, "replica", "model.up.weight", "load", DDP),
    "optimizer_on_rank_0": (ONE, TWO, "replica", "optimizer.state.up.weight.exp_avg", "load", DDP),
    "no_optimizer": (ONE, ONE, "not_loaded", "optimizer.state.up.weight.exp_avg", "load", {}),
    "no_scheduler": (ONE, TWO, "not_loaded", "scheduler.last_epoch", "load", DDP),
    "no_learning_rate": (ONE, ONE, "not_loaded", "optimizer.param_groups.0.lr", None, {}),
    "decay_reset": (ONE, TWO, "value", "optimizer.param_groups.0.weight_decay", None, DDP),
    "no_plain_tensor": (ONE, ONE, "not_loaded", "average", "load", {}),
    "counter_off_by_one": (ONE, ONE, "value", "progress.step", "load", {}),
    "list_doubled": (ONE, ONE, "only_b", "progress.losses.3", None, {}),
    "assigned": (ONE, ONE, "changed", "model.head.weight", "load", {}),
    "new_optimizer": (ONE, TWO, "changed", "scheduler.optimizer", "load", DDP),
    "one_step_count_for_all": (ONE, TWO, "changed", "optimizer.state.up.weight.step", None, DDP),
    "frozen_by_load": (ONE, TWO, "changed", "model.left.weight.requires_grad", "load", DDP),
    "rank_0s_generator": (TWO, TWO, "replica", "noise", "load", DDP),
    "no_reduction": (TWO, ONE, "replica", "model.up.weight", None, {}),
    "undeclared_buffer": (ONE, TWO, "not_loaded", "model.calls", "save", DDP),
    "undeclared_field": (ONE, ONE, "not_loaded", "meter.tokens", "save", {}),
    "undeclared_float": (ONE, ONE, "not_loaded", "meter.best", "save", {}),
    "float_narrowed": (ONE, ONE, "changed", "meter.best", "load", {}),
    "random_attribute": (ONE, ONE, "not_loaded", "model.offset", None, {}),
    "left_in_eval": (ONE, ONE, "changed", "model.drop.training", None, {}),
    "global_counter": (ONE, TWO, "changed", "model.up.weight", None, DDP),
    "gradients_left": (ONE, "tp=2", "changed", "model.left.weight", "load", {}),
    "gradients_left_at_2": (ONE, TWO, "changed", "model.left.weight", "load", {}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(check, fault):
    save, load, cause, key, side, variables = FAULTS[fault]
    report = check("planted.py", save, load, FAULT=fault, **variables)
    assert report.verdict == "fail", str(report)
    assert [cell["verdict"] for cell in report.cells] == ["fail"]
    named = [f for f in report.findings if key in f.keys and f.severity == "error" and cause in (None, f.cause)]
    assert named, str(report)
    validate(report.to_dict())
    assert side in (None, named[0].details.get("at_fault")), str(report)


def test_the_healthy_twin_passes(check):
    report = check("planted.py", [ONE, TWO], [ONE, TWO], WRAP="ddp")
    assert report.verdict == "pass" and not report.findings, str(report)
    assert any("each rank has its own of: noise" in note for note in report.not_covered)


@pytest.mark.slow
@pytest.mark.parametrize("variables", [{"WRAP": "ddp", "FORMAT": "safetensors"}, {"WRAP": "fsdp"}], ids=["ddp", "fsdp"])
def test_the_healthy_twin_passes_the_whole_matrix(check, variables):
    report = check("planted.py", **variables)
    assert [cell["verdict"] for cell in report.cells] == ["pass"] * 25, str(report)
    assert set(causes(report)) <= {"rounding"}


def test_a_fault_fails_only_the_cells_that_have_it(check):
    report = check("planted.py", ONE, [ONE, TWO], FAULT="only_rank_0_loads", WRAP="ddp")
    assert [cell["verdict"] for cell in report.cells] == ["pass", "fail"]
    assert {(finding.cause, finding.rank) for finding in report.findings} == {("not_loaded", 1), ("replica", 1)}
    assert all(finding.details["cells"] == [{"save": ONE, "load": TWO}] for finding in report.findings)
    assert {"key", "mismatched", "max_abs", "l1", "l2", "rel_l2", "cosine"} <= report.tensors[0].keys()


def test_what_only_the_same_layout_can_show_is_looked_for_there(check):
    report = check("planted.py", TWO, ONE, FAULT="rank_0s_generator", WRAP="ddp")
    assert [(finding.cause, finding.keys) for finding in report.findings] == [("replica", ["noise"])]
    validate(report.to_dict())


def test_gradients_that_the_next_step_clears_are_no_fault(check):
    report = check("planted.py", ONE, TWO, FAULT="gradients_left_at_2_and_cleared", WRAP="ddp")
    assert report.verdict == "pass" and not report.findings, str(report)


def test_a_load_that_raises_over_a_missing_key_names_it(check):
    (finding,) = check("planted.py", ONE, ONE, FAULT="no_buffer", STRICT="1").findings
    assert (finding.cause, finding.keys, finding.details["at_fault"]) == ("raised", ["model.table"], "save")


def test_lost_batch_statistics_are_a_fault(check):
    report = check("shapes.py", TWO, ONE, SHAPE="batch_norm", FAULT="statistics_reset")
    assert any("model.norm.running_mean" in each.keys and each.severity == "error" for each in report.findings)


def test_only_the_harmed_key_is_named(check):
    report = check("planted.py", ONE, ONE, FAULT="last_rows_skipped")
    assert [finding.keys for finding in report.findings] == [["model.up.weight"]]
    assert "model.up.weight[8:10, 0:7]" in report.findings[0].message


def test_an_ignored_key_is_neither_spoilt_nor_compared(check):
    report = check("planted.py", ONE, ONE, FAULT="no_frozen", ignore=("model.frozen",))
    assert report.verdict == "pass", str(report)
    assert "keys that match model.frozen" in report.not_covered


def test_last_bit_noise_in_the_next_step_is_a_warning(check):
    report = check("planted.py", ONE, ONE, FAULT="last_bit")
    assert report.verdict == "pass"
    assert [(finding.cause, finding.severity) for finding in report.findings] == [("rounding", "warning")]


def test_a_step_that_does_not_repeat_is_not_blamed_on_the_load(check):
    report = check("planted.py", ONE, ONE, FAULT="unseeded_step")
    assert report.verdict == "inconclusive" and "does not repeat" in report.findings[0].message


def test_a_clock_is_not_state(check):
    report = check("planted.py", ONE, ONE, FAULT="clock")
    assert report.verdict == "pass" and not report.findings, str(report)


@pytest.mark.parametrize(
    ("fault", "save", "load", "verdict"),
    [
        ("", "tp=2", ONE, "pass"),
        ("", ONE, "tp=2", "pass"),
        ("reversed", "tp=2", "tp=2", "fail"),
        ("reversed", "tp=2", ONE, "fail"),
        ("both_reversed", "tp=2", ONE, "inconclusive"),
        ("rank_0_twice", "tp=2", ONE, "fail"),
    ],
)
def test_shards_that_the_case_cuts_by_hand(check, fault, save, load, verdict):
    report = check("by_hand.py", save, load, FAULT=fault)
    assert report.verdict == verdict, str(report)
    assert verdict == "pass" or "model.down" in report.findings[0].keys
