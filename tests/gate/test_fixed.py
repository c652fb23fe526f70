"""Fixed rules, and other tools' baselines."""

import json

import numpy as np
import pytest

import samerun
from tests.gate.support import STEPS, at, good, outcome, run
from tests.support import CORPUS, needs_corpus


@pytest.mark.parametrize(
    ("rule", "factor", "expected"),
    [
        ({"rtol": 0.03}, 1.029, "pass"),
        ({"rtol": 0.03}, at(10, 1.031), "fail loss"),
        ({"rtol": 0.03}, at(700, 0.969), "fail loss"),
        ({"atol": 0.1}, at(1000, 1.04), "pass"),
        ({"atol": 0.1}, at(10, 1.04), "fail loss"),
        ({"atol": 0.1, "rtol": 0.03}, at(10, 1.04), "pass"),
        ({"rtol": 0}, 1, "pass"),
        ({"exact": True}, 1, "pass"),
        ({"exact": True}, at(10, 1 - 1e-15), "fail loss"),
        ({"max_final_loss": 2.1}, at(500, 2), "pass"),
        ({"max_final_loss": 2.1}, at(1000, 1.05), "fail loss"),
        ({"rtol": 9}, at(500, np.nan), "fail nonfinite"),
        ({}, 1, "pass"),
        ({}, 1.0001, "inconclusive unchecked?"),
    ],
)
def test_loss_rules_given_or_stored(rule, factor, expected):
    assert outcome(samerun.gate(good(1), run(0, factor), **rule)) == expected
    assert outcome(samerun.gate(good(1, **rule), run(0, factor))) == expected


def test_a_given_rule_displaces_a_stored_one():
    assert outcome(samerun.gate(good(1, exact=True), run(0, 1.01), rtol=0.02)) == "pass"
    assert outcome(samerun.gate(good(1, rtol=0.02), run(0, 1.01), exact=True)) == "fail loss"


def test_exact_needs_every_step_and_runs_that_agree():
    baseline = samerun.baseline([run(0)] * 3, exact=True, loss="loss").baseline
    assert outcome(samerun.gate(baseline, run(0))) == "pass"
    assert outcome(samerun.gate(baseline, {"loss": run(0)["loss"][1::2]})) == "fail missing"
    assert outcome(samerun.gate(good(), run(0), exact=True)) == "inconclusive unchecked?"
    assert "themselves differ" in samerun.baseline(run(0), run(1), exact=True).summary


def test_a_speed_ratio_keeps_the_warm_up():
    assert outcome(samerun.gate(good(), run(10, time=1.04), speed_ratio=0.95)) == "pass"
    assert outcome(samerun.gate(good(), run(10, time=1 + 9 * (STEPS <= 100)), speed_ratio=0.95)) == "fail speed"


@pytest.mark.parametrize("rule", [{"alpha": 0}, {"alpha": 5}, {"rtol": np.nan}, {"rtol": np.inf}, {"time_ratio": 1.05}])
def test_rules_that_make_no_sense(rule):
    assert outcome(samerun.gate(good(), run(10), **rule)) == "inconclusive usage?"


@pytest.mark.parametrize(
    ("gated", "rule"),
    [("loss", {"speed_ratio": 0.95}), ("step_time", {"rtol": 0.1}), ("step_time", {"max_final_loss": 9})],
)
def test_a_rule_with_no_series_to_judge_is_not_passed_over(gated, rule):
    made = samerun.baseline(run(0), run(1), **{gated: gated}, **rule)
    assert outcome(made) == "pass baseline?"
    assert outcome(samerun.gate(made.baseline, run(0), **rule)) == "inconclusive unchecked?"
    assert outcome(samerun.gate(good(), run(0), **rule)) == "pass"
    assert outcome(samerun.gate(good(), run(0), **{gated: gated}, **rule)) == "pass"


JAX_TOOLBOX = {
    "start_step": 100,
    "end_step": 300,
    "step_interval": 100,
    "loss_values": [900.0, 700.0, 600.0],
    "step_times": [6.0, 9.0, 9.0],
    "step_time_avg": 8.0,
    "e2e_time_seconds": 95.0,
}


def test_gives_the_verdicts_of_jax_toolbox():
    random, steps, seen = np.random.default_rng(0), [100, 200, 300], set()
    for _ in range(100):
        losses, speeds = random.uniform(0.96, 1.04, 3) * JAX_TOOLBOX["loss_values"], random.uniform(6, 9.5, 3)
        seconds = random.uniform(95, 103)
        theirs = {
            "loss": np.allclose(losses, JAX_TOOLBOX["loss_values"], rtol=0.03, atol=0),
            "speed": speeds.mean() > 0.95 * 8,
            "time": seconds < 95 / 0.95,
        }
        logged = {"step": steps, "loss": losses, "timing/steps_per_second": speeds}
        report = samerun.gate(JAX_TOOLBOX, logged, rtol=0.03, speed_ratio=0.95, time_ratio=0.95, e2e_time=seconds)
        assert {finding.cause for finding in report.findings} == {cause for cause, ok in theirs.items() if not ok}
        seen.add(tuple(theirs.values()))
    assert len(seen) == 8


@pytest.mark.parametrize(("slowness", "expected"), [(1, "pass"), (1.1, "fail speed")])
def test_step_time_against_steps_a_second(slowness, expected):
    logged = {"step": [100, 200, 300], "dt": slowness / np.array(JAX_TOOLBOX["step_times"])}
    assert outcome(samerun.gate(JAX_TOOLBOX, logged, step_time="dt")) == expected


@pytest.mark.parametrize(
    ("interval", "stored", "e2e", "name", "same", "slow", "verdicts"),
    [
        (1, 0.3, 170, "perf/step_time_seconds", 0.3, 3, "pass fail"),
        (1, 2.0, 170, "step_time", 2.0, 2.2, "pass fail"),
        (10, 0.3, 900, "perf/step_time_seconds", 0.3, 3, "pass fail"),
        (100, 0.3, 400, "steps_per_second", 1 / 0.3, 0.33, "pass fail"),
        (100, 0.5, 2000, "Steps/sec", 0.5, 0.45, "pass fail"),
        (1, 0.3, 170, "steps_per_second", 1 / 0.3, 0.33, "pass inconclusive"),
        (1, 0.3, 170, "steps_per_second", 1 / 0.3, 0.1, "pass fail"),
    ],
)
def test_step_times_may_be_seconds_or_steps_a_second(interval, stored, e2e, name, same, slow, verdicts):
    steps = interval * np.arange(1, 10)
    layout = {"start_step": interval, "end_step": 9 * interval, "step_interval": interval}
    file = {**layout, "loss_values": [2.0] * 9, "step_times": [stored] * 9, "e2e_time_seconds": e2e}
    runs = [{"step": steps, "loss": [2.0] * 9, name: [value] * 9} for value in (same, slow)]
    for rules in ({}, {"speed_ratio": 0.95}):
        assert [samerun.gate(file, logged, **rules).verdict for logged in runs] == verdicts.split()


def test_megatron_lists_count_logged_values():
    golden = {
        "lm loss": {"start_step": 0, "end_step": 9, "step_interval": 4, "values": [9.0, 5.0, 1.0]},
        "iteration_timing_avg": 0.5,
    }
    logged = {"step": range(10, 91, 10), "lm loss": range(9, 0, -1), "iteration-time": [9, 3, 3] + [0.5] * 6}
    assert outcome(samerun.gate(golden, logged, exact=True)) == "pass"
    assert outcome(samerun.gate(golden, {**logged, "iteration-time": [0.6] * 9}, exact=True)) == "fail speed"
    assert outcome(samerun.gate(golden, {k: v[:-1] for k, v in logged.items()}, exact=True)) == "fail missing"


def test_megatron_maps_have_gaps_and_five_decimals():
    golden = {
        "lm loss": {"start_step": 1, "end_step": 3, "step_interval": 1, "values": {"1": "nan", "2": 2.12346, "3": 2}}
    }
    assert outcome(samerun.gate(golden, {"lm loss": [7, 2.123456, 2]}, exact=True)) == "pass"
    assert outcome(samerun.gate(golden, {"lm loss": [7, 2.123446, 2]}, exact=True)) == "fail loss"


def test_other_json_is_no_baseline():
    assert "not a baseline" in samerun.gate({"loss": [1]}, run(0)).summary


def run_like(document):
    """The run that a file describes, worked out apart from the product."""
    if "loss_values" in document:
        steps = range(document["start_step"], document["end_step"] + 1, document["step_interval"])
        return (
            {"step": steps, "loss": document["loss_values"], "Steps/sec": document["step_times"]},
            "loss",
            "Steps/sec",
        )
    logged = {}
    for name in {"lm loss", "iteration-time"} & set(document):
        values = document[name]["values"]
        if isinstance(values, list):
            logged[name] = dict(enumerate(np.repeat(values, document[name]["step_interval"]), 1))
        else:
            logged[name] = {int(step): value for step, value in values.items() if value != "nan"}
    logged.setdefault("iteration-time", dict.fromkeys(logged["lm loss"], document.get("iteration_timing_avg")))
    return logged, "lm loss", "iteration-time"


@needs_corpus
@pytest.mark.parametrize("path", sorted((CORPUS / "baselines").rglob("*.json")), ids=lambda path: path.name)
def test_every_real_baseline_gates_a_run(path):
    logged, loss, speed = run_like(json.loads(path.read_text()))

    def scaled(name, factor):
        points = logged[name]
        values = {k: v * factor for k, v in points.items()} if isinstance(points, dict) else np.multiply(points, factor)
        return {**logged, name: values}

    assert outcome(samerun.gate(path, logged, rtol=0.02)) == "pass"
    assert outcome(samerun.gate(path, scaled(loss, 1.03), rtol=0.02)) == "fail loss"
    assert outcome(samerun.gate(path, scaled(speed, 0.9 if "sec" in speed else 1.1), rtol=0.02)) == "fail speed"
