import numpy as np
import pytest

import samerun
from tests.gate.support import LATE, STEPS, at, good, outcome, run
from tests.logs.support import scalar, write_events

CASES = {
    "healthy": (1, "pass"),
    "faster": (0.5, "pass"),
    "in another unit": (0.001, "pass speed?"),
    "slower": (1.03, "fail speed"),
    "slower by less than matters": (1.015, "pass"),
    "slower from mid-run": (1 + 0.1 * LATE, "fail speed"),
    "stalling": (1 + 0.5 * (STEPS % 100 == 50), "fail speed"),
    "one stall": (at(600, 30), "pass speed?"),
    "a slow warm-up": (1 + 9 * (STEPS <= 100), "pass"),
    "a first step that is not timed": (at(10, np.nan), "pass"),
    "NaN": (at(600, np.nan), "fail nonfinite"),
}


def as_throughput(series):
    return {"tokens_per_second": np.column_stack([STEPS, 4096 / series["step_time"][:, 1]])}


@pytest.mark.parametrize("name", CASES)
def test_verdicts(name):
    factor, expected = CASES[name]
    assert outcome(samerun.gate(good(), run(10, time=factor))) == expected
    baseline = samerun.baseline([as_throughput(run(seed)) for seed in range(5)]).baseline
    assert outcome(samerun.gate(baseline, as_throughput(run(10, time=factor)))) == expected


@pytest.mark.parametrize(
    ("good_times", "new", "expected"),
    [
        (["900ms"] * 3, "1.2s", "fail speed"),
        (["900ms"] * 3, "0.9s", "pass"),
        (["900 ms"] * 3, "1.2 sec", "fail speed"),
        (["900 ms"] * 3, "0.9 seconds", "pass"),
        (["59 secs"] * 3, "1.2 min", "fail speed"),
        (["1.0s", "999ms", "1.0s"], "995ms", "pass"),
        (["1.0s", "999ms", "1.0s"], "1.1s", "fail speed"),
    ],
)
def test_runs_that_print_their_step_time_in_other_units(tmp_path, good_times, new, expected):
    logs = [tmp_path / f"{i}.log" for i in range(4)]
    for log, time in zip(logs, [*good_times, new], strict=True):
        log.write_text("".join(f"step {step} dt={time}\n" for step in range(20)))
    assert outcome(samerun.gate(samerun.baseline(logs[:3]).baseline, logs[3])) == expected


@pytest.mark.parametrize(("recorded", "expected"), [(None, "pass"), ([90, 90], "pass time?")])
def test_a_log_s_own_time_against_a_given_one_is_a_warning(tmp_path, recorded, expected):
    logs = [write_events(tmp_path / name, [scalar("loss", s, 2) for s in (10, 50)]) for name in "abc"]
    assert outcome(samerun.gate(samerun.baseline(logs[:2], e2e_time=recorded).baseline, logs[2])) == expected


def test_no_throughput_is_slow():
    baseline = samerun.baseline([as_throughput(run(seed)) for seed in range(5)]).baseline
    assert outcome(samerun.gate(baseline, as_throughput(run(10, time=np.where(LATE, np.inf, 1))))) == "fail speed"


def test_min_slowdown():
    assert outcome(samerun.gate(good(), run(10, time=1.015), min_slowdown=0)) == "fail speed"
    assert outcome(samerun.gate(good(min_slowdown=0.1), run(10, time=1.08))) == "pass"


def test_names_the_step_from_which_it_is_slow():
    assert samerun.gate(good(), run(10, time=1 + 0.2 * (STEPS >= 730))).findings[0].step == 730


def test_unlike_machines_widen_the_limit():
    made = samerun.baseline([run(seed, time=time) for seed, time in enumerate([0.93, 0.97, 1, 1.04, 1.08])])
    assert outcome(samerun.gate(made.baseline, run(10, time=1.2))) == "pass"
    assert outcome(samerun.gate(made.baseline, run(10, time=1.5))) == "fail speed"


def test_one_run_allows_five_percent():
    assert outcome(samerun.gate(good(1), run(0, time=1.04))) == "pass"
    assert outcome(samerun.gate(good(1), run(0, time=1.06))) == "fail speed"


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(101, "pass"), (50, "pass"), (104, "fail time"), (None, "fail missing"), (-1, "inconclusive usage?")],
)
def test_end_to_end_time(seconds, expected):
    assert outcome(samerun.gate(good(3, e2e_time=(100, 100.2, 99.9)), run(10), e2e_time=seconds)) == expected


@pytest.mark.parametrize(("seconds", "expected"), [(120, "pass"), (126, "fail time")])
def test_a_run_that_goes_on_is_timed_to_the_baseline_s_end(seconds, expected):
    longer = run(10, steps=np.arange(10, 1201, 10))
    assert outcome(samerun.gate(good(3, e2e_time=(100, 100.2, 99.9)), longer, e2e_time=seconds)) == expected


def test_a_job_of_moments_may_take_a_second_longer():
    assert outcome(samerun.gate(good(3, e2e_time=(0.1, 0.1, 0.1)), run(10), e2e_time=0.9)) == "pass"


def test_a_time_is_not_passed_over_when_the_baseline_has_none():
    assert outcome(samerun.gate(good(), run(10), e2e_time=5)) == "inconclusive unchecked?"


def test_time_at_a_shared_step_keeps_the_start_up(tmp_path):
    def logged(name, end, pace=1.0):
        return write_events(tmp_path / name, [scalar("loss", s, 2, 500 + pace * s) for s in range(10, end + 1, 10)])

    baseline = samerun.baseline([logged(f"good-{end}", end) for end in (400, 450, 500)]).baseline
    assert outcome(samerun.gate(baseline, logged("long", 600))) == "pass"
    assert outcome(samerun.gate(baseline, logged("slow", 600, pace=1.1))) == "fail time"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("num_steps", STEPS),
        ("num_steps", 0 * STEPS + 1000),
        ("number of skipped iterations", 0 * STEPS),
        ("number of skipped iterations", STEPS // 300),
        ("step_time", STEPS * 0.2),
        ("step_time", 1000 - STEPS),
        ("step_time", 0 * STEPS),
        ("step_time", 0 * STEPS + 5),
        ("time", 1.7e9 + STEPS),
    ],
)
def test_a_series_that_is_no_speed_does_not_displace_the_true_one(name, values):
    def logged(seed, time=1.0):
        return {name: np.column_stack([STEPS, values]), **as_throughput(run(seed, time=time))}

    made = samerun.baseline([logged(seed) for seed in range(3)])
    assert made.covered == ["tokens_per_second"] and name in made.not_covered[0]
    report = samerun.gate(made.baseline, logged(10, 1.1))
    assert outcome(report) == "fail speed" and name in " ".join(report.not_covered)


def test_of_plain_times_the_longest_is_the_step_s():
    times = run(0)["step_time"]
    logged = {"forward_time": times * [1, 0.3], "time": times, "train_time": np.column_stack([STEPS, STEPS / 5])}
    made = samerun.baseline(logged)
    assert made.covered == ["time"] and "train_time as a speed (a counter or a clock)" in made.not_covered


def test_says_so_when_no_speed_is_gated():
    made = samerun.baseline(run(0), run(1), loss="loss")
    for report in (made, samerun.gate(made.baseline, run(10))):
        assert "speed (record a series with --step-time or --throughput)" in report.not_covered
