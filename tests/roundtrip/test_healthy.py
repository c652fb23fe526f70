"""No false alarm, whatever the state is made of."""

import pytest

from tests.support import ROOT, causes

EXAMPLES = ROOT / "examples" / "roundtrip"
slow = pytest.mark.slow


def assert_passes(report, cells):
    assert report.verdict == "pass", str(report)
    assert [cell["verdict"] for cell in report.cells].count("pass") == cells


@pytest.mark.parametrize(
    ("shape", "save", "load"),
    [
        ("things", "dp=1", "dp=1"),
        ("things", "dp=2", "dp=1"),
        ("app_state", "dp=1", "dp=1"),
        ("unused", "dp=1", "dp=2"),
        ("adagrad", "dp=1", "dp=1"),
        ("plain_sgd", "dp=1", "dp=1"),
        ("zero", "dp=2", "dp=1"),
        ("compiled", "dp=1", "dp=1"),
        *(
            pytest.param(*row, marks=slow)
            for row in [
                ("things", "dp=2", "dp=2"),
                ("things", "dp=1", "tp=2"),
                ("app_state", "tp=2", "dp=3"),
                ("adagrad", "dp=3", "tp=2"),
                ("adafactor", "dp=1", "dp=1"),
                ("bfloat16", "dp=3", "dp=3"),
                ("zero", "dp=2", "dp=2"),
                ("zero", "dp=1", "dp=3"),
                ("compiled", "dp=2", "dp=2"),
                ("compiled", "dp=2", "dp=1"),
                ("inductor", "dp=1", "dp=1"),
            ]
        ),
    ],
)
def test_a_healthy_state_passes_under_the_default_save(check, shape, save, load):
    report = check("shapes.py", save, load, SHAPE=shape)
    assert_passes(report, 1)
    assert set(causes(report)) <= {"rounding"}


@pytest.mark.parametrize(
    ("variables", "save", "load"),
    [
        ("EXTRA=evaluates", "dp=2", "dp=2"),
        ("STYLE=per_rank EXTRA=many", "dp=1", "dp=1"),
        ("STYLE=default MODEL=lazy", "dp=1", "dp=1"),
        ("STYLE=default MODEL=normed", "dp=1", "dp=1"),
        ("STYLE=default MODEL=lstm OPTIMIZER=lbfgs", "dp=1", "dp=1"),
        ("STYLE=default MODEL=sparse OPTIMIZER=sparse", "dp=1", "dp=1"),
        ("STYLE=default OPTIMIZER=tensor_lr", "dp=1", "dp=1"),
        *(
            pytest.param(*row, marks=slow)
            for row in [
                ("STYLE=full", "tp=2", "dp=3"),  # PyTorch cannot load a full state at dp=2,tp=2
                ("STYLE=full WRAP=ddp", "dp=2", "dp=2"),
                ("STYLE=per_rank", "dp=2", "dp=2"),
                ("STYLE=default EXTRA=many WRAP=ddp", "dp=2", "dp=2"),
                ("WRAP=replicate", "dp=2", "dp=2"),
                ("WRAP=hsdp", "dp=4", "dp=1"),
                ("WRAP=fsdp1", "dp=2", "dp=3"),
                ("WRAP=fsdp1", "dp=2", "dp=1"),
            ]
        ),
    ],
)
def test_a_healthy_case_passes_however_it_is_written(check, variables, save, load):
    assert_passes(check("styles.py", save, load, **dict(pair.split("=") for pair in variables.split())), 1)


def test_batch_statistics_that_differ_by_rank_are_no_fault(check):
    report = check("shapes.py", "dp=2", ["dp=1", "dp=2"], SHAPE="batch_norm")
    assert_passes(report, 2)


def test_statistics_that_are_saved_as_their_mean_give_a_warning(check):
    report = check("shapes.py", "dp=2", "dp=1", SHAPE="batch_norm", AVERAGED="1")
    assert (report.verdict, causes(report)) == ("pass", ["replica"])


def test_a_save_before_the_first_step(check):
    assert_passes(check("shapes.py", "dp=1", "dp=1", steps=0, SHAPE="adam"), 1)


def test_get_state_dict_before_the_first_step_is_caught_taking_one(check):
    report = check("shapes.py", "dp=1", "dp=1", steps=0, SHAPE="app_state")
    assert report.verdict == "fail" and report.findings[0].details["at_fault"] == "save"
    assert "app.optimizer.state.up.weight.step" in report.findings[0].keys


@pytest.mark.parametrize(
    ("example", "save", "load"),
    [("mlp.py", "dp=2", "dp=3"), ("mlp_parallel.py", "dp=3", "dp=2,tp=2"), ("bert.py", "tp=2", "dp=1")],
)
def test_an_example_passes(check, example, save, load):
    assert_passes(check(EXAMPLES / example, save, load), 1)


@slow
@pytest.mark.parametrize(("example", "cells"), [("mlp.py", 9), ("mlp_parallel.py", 25), ("bert.py", 25)])
def test_an_example_passes_the_default_matrix(check, example, cells):
    assert_passes(check(EXAMPLES / example), cells)


def test_a_device_or_path_that_differs_by_rank_comes_back(check):
    report = check("own.py", "dp=2", "dp=2")
    assert_passes(report, 1)
    assert not report.findings


def test_progress_that_no_rank_of_a_smaller_layout_loads_is_a_warning(check):
    report = check("own.py", "dp=2", "dp=1")
    assert_passes(report, 1)
    assert [(finding.cause, finding.keys) for finding in report.findings] == [("not_loaded", ["reader.rank_1"])]
