"""Runs that stop early, lack something, or are logged at other steps."""

import numpy as np
import pytest

import samerun
from tests.gate.support import STEPS, good, outcome, run, write_csv

OTHER_STEPS = {
    "denser": np.arange(1, 1001),
    "sparser": np.arange(50, 1001, 50),
    "partly shared": np.arange(25, 1001, 25),
    "counted from 0": STEPS - 1,
    "out of phase": np.arange(7, 1001, 14),
    "longer": np.arange(10, 1501, 10),
}


@pytest.mark.parametrize("name", OTHER_STEPS)
def test_other_steps(name):
    steps = OTHER_STEPS[name]
    assert outcome(samerun.gate(good(), run(10, steps=steps))) == "pass"
    assert outcome(samerun.gate(good(), run(10, 1 + 0.01 * (steps >= 500), steps=steps))) == "fail loss"
    assert outcome(samerun.gate(good(), run(10, time=1.05, steps=steps))) == "fail speed"
    assert outcome(samerun.gate(good(), run(10, steps=steps[steps < 900]))) == "fail missing"


def test_good_runs_logged_at_other_steps_than_each_other():
    made = samerun.baseline([run(seed, steps=steps) for seed, steps in enumerate(OTHER_STEPS.values())])
    assert outcome(samerun.gate(made.baseline, run(10))) == "pass"
    assert outcome(samerun.gate(made.baseline, run(10, 1.02))) == "fail loss"


def test_batch_noise_that_all_runs_share_is_no_regression_at_other_steps():
    zigzag = 1 + np.random.default_rng(0).normal(0, 0.03, 1001)
    made = samerun.baseline([run(seed, zigzag[STEPS]) for seed in range(5)])
    for shift in range(1, 10):
        assert samerun.gate(made.baseline, run(10, zigzag[STEPS - shift], steps=STEPS - shift))


@pytest.mark.parametrize(
    "steps",
    [
        STEPS[:-1],
        STEPS[:1],
        STEPS[-1:],
        STEPS[50:],
        np.delete(STEPS, slice(30, 60)),
        np.append(STEPS[:-1], 995),
        STEPS + 5000,
    ],
)
def test_steps_that_are_missing(steps):
    assert outcome(samerun.gate(good(), run(10, steps=steps))).startswith("fail missing")


def test_a_missing_series_fails_and_the_others_are_listed():
    report = samerun.gate(good(), {"Loss": run(10)["loss"], "other": [1]})
    assert outcome(report) == "fail missing" and "'step_time'; it has 'Loss', 'other'" in report.findings[0].message


def test_nan_after_the_baseline_ends():
    steps = OTHER_STEPS["longer"]
    assert outcome(samerun.gate(good(), run(10, np.where(steps > 1400, np.nan, 1), steps=steps))) == "fail nonfinite"


@pytest.fixture(scope="module")
def to_target():
    lengths = [80, 90, 90, 100, 100]
    runs = [run(seed, steps=STEPS[:length]) for seed, length in enumerate(lengths)]
    return samerun.baseline(runs, e2e_time=[10.0 * length for length in lengths]).baseline


@pytest.mark.parametrize(
    ("length", "seconds", "expected"),
    [
        (80, 800, "pass"),
        (100, 1000, "pass"),
        (70, 700, "pass missing?"),
        (40, 400, "fail missing"),
        (80, 900, "fail time"),
    ],
)
def test_runs_that_stop_at_a_target(to_target, length, seconds, expected):
    assert outcome(samerun.gate(to_target, run(10, steps=STEPS[:length]), e2e_time=seconds)) == expected


def test_steps_past_the_shortest_good_run_are_still_judged(to_target):
    assert outcome(samerun.gate(to_target, run(10, 1 + 0.1 * (STEPS > 850)), e2e_time=1000)) == "fail loss"


@pytest.mark.parametrize("gap", [1, 10])
def test_a_run_that_counts_from_zero_is_not_a_step_short(gap):
    made = samerun.baseline([run(seed, steps=np.arange(1, 501)) for seed in range(5)]).baseline
    assert outcome(samerun.gate(made, run(10, steps=np.arange(0, 500, gap)), loss="loss")) == "pass"
    assert outcome(samerun.gate(made, run(10, steps=np.arange(0, 500 - gap, gap)), loss="loss")) == "fail missing"


def test_a_hole_is_no_rhythm():
    assert outcome(samerun.gate(good(), run(10, steps=STEPS[[0, 1, -1]]))) == "fail missing"


def test_a_pass_on_very_few_steps_says_so():
    assert outcome(samerun.gate(good(), run(10, steps=np.arange(500, 5000, 500)))) == "pass missing?"


def test_a_configuration_with_an_empty_folder_is_missing(tmp_path):
    assert samerun.baseline(run(0), run(1), output=tmp_path / "baselines" / "a.json")
    (tmp_path / "runs" / "a").mkdir(parents=True)
    assert outcome(samerun.gate(tmp_path / "baselines", tmp_path / "runs")) == "fail missing"


def test_a_log_in_the_baselines_place(tmp_path):
    assert "gate FILE RUN" in samerun.gate(write_csv(tmp_path / "a.csv", run(0)), run(1)).findings[0].fix
