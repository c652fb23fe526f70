"""The learnt limits on the loss."""

import numpy as np
import pytest

import samerun
from tests.gate.support import LATE, STEPS, at, good, outcome, run

CASES = {
    "healthy": (1, "pass"),
    "up from mid-run": (1 + 0.005 * LATE, "fail loss"),
    "up throughout": (1.01, "fail loss"),
    "drifting": (1 + 0.01 * np.clip((STEPS - 750) / 250, 0, 1), "fail loss"),
    "up at the very end": (1 + 0.02 * (STEPS > 950), "fail loss"),
    "slow to learn, and caught up": (1 + 0.2 * (STEPS < 450), "fail loss"),
    "far higher early than late": (1 + 0.5 * np.exp(-STEPS / 200), "fail loss"),
    "up for a while": (1 + 0.05 * ((STEPS > 500) & (STEPS < 800)), "fail loss"),
    "diverged": (np.where(LATE, 1e300, 1), "fail loss"),
    "up, but zero at the end": ((1 + 0.05 * LATE) * (STEPS < 940), "fail loss"),
    "spiking all the time": (1 + 0.5 * (STEPS % 50 == 20), "fail loss"),
    "a spike at the last step": (at(1000, 1.5), "fail loss"),
    "a lone spike": (at(600, 8), "pass loss?"),
    "a lone spike near the end": (at(980, 8), "pass loss?"),
    "a short bump": (at(600, 1.2) * at(610, 1.2), "pass loss?"),
    "low": (0.9, "pass loss?"),
    "zero": (0, "pass loss?"),
    "quicker to learn": (1 - 0.05 * (STEPS < 450), "pass loss?"),
    "NaN in the warm-up": (at(10, np.nan), "fail nonfinite"),
    "infinite": (at(700, -np.inf), "fail nonfinite"),
    "NaN throughout": (np.nan, "fail nonfinite"),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("seed", [10, 11])
def test_verdicts(name, seed):
    factor, expected = CASES[name]
    assert outcome(samerun.gate(good(), run(seed, loss=factor))) == expected


@pytest.mark.parametrize("step", [10, 270, 500, 830])
def test_names_the_step_from_which_it_departs(step):
    report = samerun.gate(good(), run(10, loss=1 + 0.02 * (step <= STEPS)))
    assert report.findings[0].step == report.curves[0]["departs"] == step
    assert report.measures[0]["measured"] > report.measures[0]["limit"] and report.measures[0]["verdict"] == "fail"


@pytest.mark.parametrize("noise", [{"offset": 0.003, "jitter": 0.0005}, {"offset": 0, "jitter": 0.05}], ids=str)
def test_false_alarms_are_rare_and_the_stated_regression_is_found(noise):
    alarms, found = [], []
    for first in range(0, 300, 10):
        made = samerun.baseline([run(first + i, **noise) for i in range(5)], loss="loss")
        rise = 1 + made.sensitivity[0]["smallest"] * LATE
        alarms += [not samerun.gate(made.baseline, run(first + i, **noise)) for i in range(5, 10)]
        found.append(not samerun.gate(made.baseline, run(first + 5, loss=rise, **noise)))
    assert np.mean(alarms) <= 0.02 and np.mean(found) >= 0.8


def test_a_large_rise_is_reported_whole():
    noise = {"offset": 0.02, "jitter": 0.001}
    baseline = samerun.baseline([run(seed, **noise) for seed in range(5)]).baseline
    assert samerun.gate(baseline, run(10, 1.3 + STEPS / 5000, **noise)).measures[0]["measured"] > 0.3


def test_a_rise_that_stays_below_the_good_runs_passes():
    noise = {"offset": 0.02, "jitter": 0.0005}
    baseline = samerun.baseline([run(seed, **noise) for seed in range(5)]).baseline
    center = np.mean([run(seed, **noise)["loss"] for seed in range(5)], axis=0)
    for start, expected in {0.97: "pass", 1.0: "fail loss"}.items():
        risen = {**run(10), "loss": np.column_stack([STEPS, center[:, 1] * (start + 0.01 * LATE)])}
        assert outcome(samerun.gate(baseline, risen)) == expected


def test_alpha_moves_the_limit():
    limits = [samerun.gate(good(), run(10), alpha=alpha).measures[0]["limit"] for alpha in (1e-6, None, 0.1)]
    assert limits[0] > limits[1] > limits[2]


def test_zero_variance():
    same = samerun.baseline([run(0)] * 3).baseline
    assert outcome(samerun.gate(same, run(0))) == outcome(samerun.gate(same, run(0, loss=1 + 1e-6))) == "pass"
    assert outcome(samerun.gate(same, run(0, loss=1 + 0.002 * LATE))) == "fail loss"


@pytest.mark.parametrize("shape", [lambda x: x - 3, lambda x: -x, lambda x: np.maximum(x - 2.5, 0), lambda x: 0 * x])
def test_losses_at_or_below_zero(shape):
    def shaped(seed, added=0.0):
        return {"loss": np.column_stack([STEPS, shape(run(seed)["loss"][:, 1]) + added * LATE])}

    baseline = samerun.baseline([shaped(seed) for seed in range(5)]).baseline
    assert outcome(samerun.gate(baseline, shaped(10))) == "pass"
    assert outcome(samerun.gate(baseline, shaped(10, 0.2))) == "fail loss"


@pytest.mark.parametrize("points", [1, 2, 3])
def test_very_few_points(points):
    steps = STEPS[-points:]
    baseline = samerun.baseline([run(seed, steps=steps) for seed in range(5)], loss="loss").baseline
    assert outcome(samerun.gate(baseline, run(10, steps=steps))) == "pass"
    assert outcome(samerun.gate(baseline, run(10, 1.05, steps=steps))) == "fail loss"


def test_a_long_run_is_stored_small_and_still_judged(tmp_path):
    steps = np.arange(1, 50_001)
    assert samerun.baseline([run(seed, steps=steps) for seed in range(3)], output=tmp_path / "b.json")
    assert (tmp_path / "b.json").stat().st_size < 200_000
    assert outcome(samerun.gate(tmp_path / "b.json", run(10, steps=steps))) == "pass"
    assert outcome(samerun.gate(tmp_path / "b.json", run(10, 1 + 0.01 * (steps > 25_000), steps=steps))) == "fail loss"
    assert samerun.gate(tmp_path / "b.json", run(10, at(777, np.nan, steps), steps=steps)).findings[0].step == 777
    assert outcome(samerun.gate(tmp_path / "b.json", run(10, steps=steps), rtol=0.1)) == "inconclusive unchecked?"


@pytest.mark.parametrize(("length", "every"), [(1000, 1), (1000, 10), (4000, 1), (60_000, 1)])
@pytest.mark.parametrize("start", [0.03, 0.72])
def test_a_burst_is_no_spike(length, every, start):
    steps, first = np.arange(every, length + 1, every), int(start * length)
    baseline = samerun.baseline([run(seed, steps=steps, jitter=0.01) for seed in range(5)], loss="loss").baseline
    burst = np.where((steps >= first) & (steps < first + 40), 100, 1)
    report = samerun.gate(baseline, run(10, burst, steps=steps, jitter=0.01))
    assert outcome(report) == "fail loss" and first <= report.findings[0].step <= first + 60
    assert samerun.gate(baseline, run(10, at(first, 100, steps), steps=steps, jitter=0.01))


@pytest.mark.parametrize("every", [7, 50, 200])
def test_a_run_that_logs_less_often_than_a_long_baseline(every):
    dense, sparse = np.arange(1, 20_001), np.arange(every, 20_001, every)

    def long_run(seed, steps, factor=1.0):
        return {"loss": np.column_stack([steps, run(seed, factor, steps=steps / 20, jitter=0.01)["loss"][:, 1]])}

    baseline = samerun.baseline([long_run(seed, dense) for seed in range(5)]).baseline
    assert sum(not samerun.gate(baseline, long_run(seed, sparse)) for seed in range(10, 40)) <= 1
    assert outcome(samerun.gate(baseline, long_run(10, sparse, 1 + 0.02 * (sparse > 10_000)))) == "fail loss"


def test_the_onset_is_the_first_departure_even_if_the_run_comes_back():
    factor = np.select([STEPS < 30, STEPS < 200, STEPS < 320], [1, 2.5, 1], 1.3)
    baseline = samerun.baseline([run(seed, jitter=0.08) for seed in range(5)]).baseline
    assert samerun.gate(baseline, run(10, factor, jitter=0.08)).findings[0].step == 30


@pytest.mark.parametrize("factor", [0.9, 0.25, 1e-5, 0, -1])
def test_a_low_loss_has_its_true_size_and_fails_if_two_sided(factor):
    low = run(10, np.where(STEPS >= 600, factor, 1))
    reports = [samerun.gate(good(), low), samerun.gate(good(), low, two_sided=True)]
    assert [outcome(report) for report in reports] == ["pass loss?", "fail loss"]
    for report in reports:
        assert report.measures[0]["measured"] == pytest.approx(factor - 1, abs=0.005)
        assert report.findings[0].step == 600
    assert outcome(samerun.gate(good(two_sided=True), low)) == "fail loss"
    assert outcome(samerun.gate(good(two_sided=True), run(10))) == "pass"


@pytest.mark.parametrize("rule", [{}, {"rtol": 0.1}])
@pytest.mark.parametrize(
    ("factor", "named"),
    [(4, "4 times"), (0.25, "a quarter of"), (1 / 64, "1/64 of"), (1.44, "1.44 times"), (1 + LATE, "2 times")],
)
def test_names_a_constant_factor(factor, named, rule):
    assert f"stays at {named} the baseline's" in samerun.gate(good(), run(10, factor), **rule).findings[0].message
    assert "stays at" not in samerun.gate(good(), run(10, factor * (2 + STEPS / 500)), **rule).findings[0].message
