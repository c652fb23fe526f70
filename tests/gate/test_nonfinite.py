"""NaN and infinities outside the gated series."""

import json

import numpy as np
import pytest

import samerun
from tests.gate.support import LATE, STEPS, good, outcome, run, write_csv
from tests.support import ROOT

NEVER, ALWAYS = STEPS < 0, STEPS > 0


def with_nan(seed, name, where, loss=1.0):
    return {**run(seed, loss), name: np.column_stack([STEPS, np.where(where, np.nan, 2.5)])}


def recorded(name, where):
    return samerun.baseline([with_nan(seed, name, where) for seed in range(5)]).baseline


def of_version_1():
    runs = [{key: value for key, value in each.items() if key != "nonfinite"} for each in good()["runs"]]
    return {**good(), "version": 1, "runs": runs}


@pytest.mark.parametrize(
    ("name", "in_good_runs", "in_the_run", "expected"),
    [
        ("grad_norm", NEVER, NEVER, "pass"),
        ("grad_norm", NEVER, LATE, "fail nonfinite"),
        ("grad_norm", NEVER, ALWAYS, "fail nonfinite"),
        ("grad_norm", NEVER, STEPS == 1000, "fail nonfinite"),
        ("grad_norm", NEVER, (STEPS <= 30) | (STEPS == 600), "pass nonfinite?"),
        ("grad_norm", NEVER, (STEPS > 300) & (STEPS < 400), "fail nonfinite"),
        ("grad_norm", NEVER, STEPS % 30 == 0, "fail nonfinite"),
        ("param_norm", NEVER, STEPS == 600, "fail nonfinite"),
        ("accuracy", NEVER, STEPS == 600, "fail nonfinite"),
        ("accuracy", ALWAYS, ALWAYS, "pass"),
        ("accuracy", STEPS % 50 > 0, STEPS % 50 > 0, "pass"),
        ("accuracy", STEPS % 50 > 0, (STEPS % 50 > 0) | LATE, "fail nonfinite"),
        ("grad_norm", STEPS <= 30, STEPS == 1000, "pass"),
        ("grad_norm", STEPS <= 30, STEPS > 960, "fail nonfinite"),
    ],
)
def test_series_that_are_not_gated(name, in_good_runs, in_the_run, expected):
    baseline = recorded(name, in_good_runs)
    assert outcome(samerun.gate(baseline, with_nan(10, name, in_the_run))) == expected
    assert outcome(samerun.gate(baseline, with_nan(10, name, in_the_run), loss="loss")) == expected


@pytest.mark.parametrize(
    ("where", "loss", "expected"),
    [
        (LATE, 1, "fail nonfinite"),
        (ALWAYS, 1, "inconclusive unchecked?"),
        (STEPS < 400, 1, "pass nonfinite?"),
        (STEPS % 50 > 0, 1, "pass nonfinite?"),
        (STEPS < 400, 0, "inconclusive unchecked? nonfinite? loss?"),
    ],
)
def test_a_baseline_that_does_not_record_them(where, loss, expected):
    assert outcome(samerun.gate(of_version_1(), with_nan(10, "grad_norm", where, loss))) == expected


def test_version_2_opens_whole(tmp_path):
    stored = (ROOT / "tests" / "data" / "baselines" / "version-2.json").read_text()
    (tmp_path / "b.json").write_text(stored)
    logged = {"loss": [3, 2, 1], "accuracy": [np.nan, 0.5, 0.6]}
    assert outcome(samerun.gate(tmp_path / "b.json", logged)) == "pass"
    assert outcome(samerun.gate(tmp_path / "b.json", {**logged, "loss": [1.5, 1, 0.5]})) == "fail loss"
    after = samerun.baseline(logged, output=tmp_path / "b.json", add=True).baseline
    assert {**after, "runs": after["runs"][:-1]} == json.loads(stored)


def test_a_blank_where_the_good_runs_have_values_is_no_pass(tmp_path):
    path = write_csv(tmp_path / "new.csv", run(10, np.where((STEPS > 800) & (STEPS < 860), np.nan, 1)))
    path.write_text(path.read_text().replace("nan", ""))
    report = samerun.gate(good(), path)
    assert report.verdict == "inconclusive" and "blank from step 810" in str(report)


@pytest.mark.parametrize(("abandoned", "verdict"), [("2.5", "pass"), ("nan", "fail")])
def test_nan_before_a_restart(tmp_path, abandoned, verdict):
    lines = write_csv(tmp_path / "new.csv", run(10)).read_text().splitlines()
    lines[51:51] = [f"{step},{abandoned},0.2" for step in (510, 520, 530)]
    (tmp_path / "new.csv").write_text("\n".join(lines) + "\n")
    report = samerun.gate(good(), tmp_path / "new.csv")
    assert report.verdict == verdict and "numeric fields: 200 kept, 6 superseded, 0 not understood" in report.covered
    assert bool(samerun.baseline(tmp_path / "new.csv")) == (verdict == "pass")
    assert report.fields == {"kept": 200, "superseded": 6, "not_understood": 0, "blank": 0}


@pytest.mark.parametrize(("late", "expected"), [("2.1 (inf)", "pass nonfinite?"), ("nan (nan)", "fail nonfinite")])
def test_a_running_average_that_one_overflow_spoilt(tmp_path, late, expected):
    for name, norms in {"good": ["2.1 (2.2)"] * 40, "new": ["2.1 (2.2)"] * 20 + [late] * 20}.items():
        lines = [f"step {step} loss {9 / step:.4f} grad_norm {norm}\n" for step, norm in enumerate(norms, 1)]
        (tmp_path / f"{name}.log").write_text("".join(lines))
    baseline = samerun.baseline(tmp_path / "good.log").baseline
    assert outcome(samerun.gate(baseline, tmp_path / "new.log")).startswith(expected)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("in_good_runs", "in_the_run", "expected"),
    [
        (NEVER, NEVER, "pass"),
        (NEVER, LATE, "inconclusive unchecked?"),
        (NEVER, ALWAYS, "inconclusive unchecked?"),
        (NEVER, STEPS == 600, "pass nonfinite?"),
        (STEPS % 50 > 0, STEPS % 100 > 0, "pass"),
    ],
)
def test_nan_that_was_saved_as_a_blank(tmp_path, suffix, in_good_runs, in_the_run, expected):
    def log(seed, blank):
        rows = []
        for (step, loss), is_blank in zip(run(seed)["loss"], np.broadcast_to(blank, STEPS.shape), strict=True):
            rows.append({"step": int(step), "loss": float(loss), "grad_norm": None if is_blank else 2.5})
        cells = ["step,loss,grad_norm", *(f"{row['step']},{row['loss']},{row['grad_norm'] or ''}" for row in rows)]
        path = tmp_path / f"{seed}.{suffix}"
        path.write_text("\n".join(cells if suffix == "csv" else map(json.dumps, rows)) + "\n")
        return path

    baseline = samerun.baseline([log(seed, in_good_runs) for seed in range(5)]).baseline
    assert outcome(samerun.gate(baseline, log(10, in_the_run))) == expected
