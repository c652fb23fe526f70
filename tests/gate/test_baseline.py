"""Recording, the file, and folders."""

import copy
import json

import numpy as np
import pytest

import samerun
from tests.faults import FULL_DISK, IO_ERROR, NO_PERMISSION, each_failure, interrupt, snapshot
from tests.gate.support import STEPS, at, good, outcome, run, write_csv
from tests.logs.support import scalar, write_events
from tests.render.schema import validate
from tests.support import ROOT, cli, cli_json

VERSION_1 = ROOT / "tests" / "data" / "baselines" / "version-1.json"


def write_runs(folder, count, **options):
    return [write_csv(folder / f"run{seed}.csv", run(seed, **options)) for seed in range(count)]


def test_the_commands(tmp_path):
    file = tmp_path / "ci" / "b.json"
    done = cli("baseline", *write_runs(tmp_path, 5), "-o", file)
    assert done.returncode == 0 and "gating loss, step_time" in done.stdout and "from mid-run on" in done.stdout
    done = cli("gate", file, write_csv(tmp_path / "new.csv", run(10, time=1.1)))
    assert done.returncode == 1 and "<= +2.00%  FAIL" in done.stdout and "pass" in done.stdout
    status, report = cli_json("gate", file, tmp_path / "new.csv", "--min-slowdown", "0.2")
    assert (status, report["findings"]) == (0, [])


def test_version_1_opens_whole():
    steps = [10, 20, 30, 40, 45]
    logged = {"step": steps, "loss": [5, 4, 3, 2, 1.5], "dt": [9, 0.5, 0.5, 0.5, 0.5], "tps": [1, 80, 80, 80, 80]}
    report = samerun.gate(VERSION_1, logged, e2e_time=100)
    assert outcome(report) == "pass" and len(report.covered) == 4
    assert outcome(samerun.gate(VERSION_1, {**logged, "loss": [5, 4, 3, 2, 1.7]}, e2e_time=112)) == "fail loss time"


def test_adding_to_version_1_loses_nothing(tmp_path):
    (tmp_path / "b.json").write_bytes(VERSION_1.read_bytes())
    logged = {"step": [10, 45], "loss": [5, 1.5], "dt": [9, 0.5], "tps": [1, 80]}
    after = samerun.baseline(logged, output=tmp_path / "b.json", add=True, e2e_time=100).baseline
    assert {**after, "version": 1, "runs": after["runs"][:-1]} == json.loads(VERSION_1.read_text())


def test_adding_a_run_only_adds_lines(tmp_path):
    file, runs = tmp_path / "b.json", write_runs(tmp_path, 5)
    assert samerun.baseline(runs[:3], output=file, min_slowdown=0.1)
    before = file.read_text()
    assert samerun.baseline(runs[3:], output=file, add=True)
    assert file.read_text().startswith(before.rstrip("\n ]}")) and max(map(len, before.splitlines())) < 200
    assert samerun.gate(file, run(10)).measures == samerun.gate(good(min_slowdown=0.1), run(10)).measures
    assert "--min-slowdown" in str(samerun.baseline(runs, output=file))


@pytest.mark.parametrize(
    ("names", "picked"),
    [
        (["loss", "eval_loss", "loss_scale", "lr", "eval_steps_per_second"], ["loss", "eval_loss"]),
        (["Loss/train", "Loss/val", "Steps/sec"], ["Loss/train", "Loss/val", "Steps/sec"]),
        (
            ["lm loss vs samples", "lm loss", "optimizer-inner-step-time", "iteration-time"],
            ["lm loss", "iteration-time"],
        ),
        (["loss", "validate loss", "validate tps", "items/s", "num_steps"], ["loss", "validate loss", "items/s"]),
        (["train/z_loss", "train/loss", "tokens_per_sec", "step_ms"], ["train/loss", "step_ms"]),
    ],
)
def test_picks_the_usual_names(names, picked):
    assert list(samerun.baseline({name: [3, 2, 1] for name in names}).baseline["series"]) == picked


def test_named_series_alone_are_gated(tmp_path):
    events = write_events(tmp_path, [scalar(tag, step, 1) for step in (1, 2) for tag in ("loss", "x", "step_time")])
    assert samerun.baseline(events).covered == ["loss", "step_time", "end-to-end time"]
    assert samerun.baseline(events, loss="x").covered == ["x"]
    assert outcome(samerun.gate(good(), run(10, time=2), loss="loss")) == "pass"
    assert "'loss', 'step_time'" in samerun.gate(good(), run(10), loss="x").summary
    assert "'loss', 'step_time', 'x'" in samerun.baseline(events, loss="y").summary
    assert "no series has a usual name" in samerun.baseline({"x": [1]}).summary


@pytest.mark.parametrize(
    ("odd", "expected"),
    [({}, "pass"), ({"loss": 1.03}, "pass loss?"), ({"loss": 0.97}, "pass loss?"), ({"time": 1.1}, "pass speed?"),
     ({"time": 0.9}, "pass speed?"), ({"steps": STEPS[:30]}, "pass missing?")],
)  # fmt: skip
def test_warns_of_a_run_that_disagrees(odd, expected):
    report = samerun.baseline(run(0), run(1), run(2, **odd), run(3), run(4))
    assert outcome(report) == expected and all("run 3 in memory" in finding.message for finding in report.findings)


def test_warns_when_it_can_see_next_to_nothing():
    report = samerun.baseline(run(0), run(1, time=1.5))
    assert outcome(report) == "pass baseline?" and "twice as much may pass" in str(report)


def test_a_run_with_nan_is_not_recorded(tmp_path):
    report = samerun.baseline(run(0), run(1, at(70, np.nan)), output=tmp_path / "b.json")
    assert report.verdict == "inconclusive" and "step 70" in report.summary and not snapshot(tmp_path)


def test_another_file_is_never_replaced(tmp_path):
    runs = write_runs(tmp_path, 2)
    before = snapshot(tmp_path)
    assert "not a samerun baseline" in samerun.baseline(runs[0], output=runs[1]).summary
    assert "--add needs" in samerun.baseline(runs, output=tmp_path / "none.json", add=True).summary
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b.update(version=3),
        lambda b: b.update(runs=[]),
        lambda b: b.update(series={}),
        lambda b: b["rules"].update(rtoll=0.1),
        lambda b: b["rules"].update(alpha=-1),
        lambda b: b["series"]["loss"].update(windw=2),
        lambda b: b["series"]["step_time"].update(unit="weeks"),
        lambda b: b["runs"][0]["series"].pop("loss"),
        lambda b: b["runs"][0]["series"]["loss"]["values"].pop(),
        lambda b: b["runs"][0]["series"]["loss"]["values"].__setitem__(50, np.nan),
        lambda b: b["runs"][0]["series"]["loss"].update(steps=[[0, 10**15, 1]]),
    ],
)
def test_a_damaged_baseline_passes_nothing(damage):
    damage(baseline := copy.deepcopy(good()))
    assert outcome(samerun.gate(baseline, run(10))) == "inconclusive unreadable?"


def test_how_to_read_the_log_is_stored(tmp_path):
    (tmp_path / "a.log").write_text("@1 2.5\n@2 1.5\n")
    made = samerun.baseline(tmp_path / "a.log", pattern=r"@(?P<step>\d+) (?P<loss>\S+)", exact=True)
    assert outcome(samerun.gate(made.baseline, tmp_path / "a.log")) == "pass"


def test_a_folder_of_runs_is_several_but_a_run_in_phases_is_one(tmp_path):
    for seed in range(3):
        for phase in ("train", "eval"):
            write_events(tmp_path / f"seed-{seed}" / phase, [scalar("loss", 1, 2)])
    several, one = samerun.baseline(tmp_path).baseline, samerun.baseline(tmp_path / "seed-0").baseline
    assert (len(several["runs"]), len(one["runs"])) == (3, 1)
    assert list(several["series"]) == list(one["series"]) == ["train/loss", "eval/loss"]


@pytest.mark.parametrize("by_day", [False, True])
def test_folders_of_configurations(tmp_path, by_day):
    for name, scale in {"1G": 1, "8G": 2, "16G": 3}.items():
        for seed in range(4):
            path = f"good/day{seed}/{name}/m.csv" if by_day else f"good/{name}/run{seed}.csv"
            write_csv(tmp_path / path, run(seed, scale))
        write_csv(tmp_path / "new" / name / "m.csv", run(10, scale))
    baselines, new = tmp_path / "baselines", tmp_path / "new"
    assert samerun.baseline(*((tmp_path / "good").iterdir() if by_day else [tmp_path / "good"]), output=baselines)
    assert sorted(snapshot(baselines)) == ["16G.json", "1G.json", "8G.json"]
    assert outcome(samerun.gate(baselines, new)) == "pass"
    (new / "1G" / "m.csv").write_text("step,loss\n1,2,3\n")
    assert outcome(samerun.gate(baselines, new)) == "inconclusive unreadable?"
    write_csv(new / "8G" / "m.csv", run(10, 2.1))
    (new / "16G").rename(new / "32G")
    report = samerun.gate(baselines, new)
    assert [entry["verdict"] for entry in report.configurations] == ["inconclusive", "fail", "fail"]
    assert outcome(report) == "fail missing loss unreadable? missing?"
    assert "8G: loss departs" in cli("gate", baselines, new).stdout


def test_a_log_beside_a_configuration_gives_its_time(tmp_path):
    for day, seconds in {"good": 100, "new": 120}.items():
        write_csv(tmp_path / day / "1G" / "m.csv", run(0))
        (tmp_path / day / "1G.log").write_text(f"real\t0m{seconds}s\n")
    assert samerun.baseline(tmp_path / "good", output=f"{tmp_path}/baselines/")
    assert outcome(samerun.gate(tmp_path / "baselines", tmp_path / "new")) == "fail time"


@pytest.mark.parametrize(
    ("fault", "for_good"),
    [(IO_ERROR, False), (IO_ERROR, True), (FULL_DISK, True), (NO_PERMISSION, False), (interrupt, False)],
)
def test_a_failing_disk_leaves_the_old_baseline_or_the_new(tmp_path, fault, for_good):
    file, _ = tmp_path / "b.json", write_runs(tmp_path / "runs", 2)
    samerun.baseline(run(5), output=file)
    old, logs = file.read_bytes(), snapshot(tmp_path / "runs")

    def add():
        return samerun.baseline(tmp_path / "runs", output=file, add=True)

    for report in each_failure(add, tmp_path, fault=fault, for_good=for_good, before=lambda: file.write_bytes(old)):
        recorded = len(json.loads(file.read_text())["runs"])
        if isinstance(report, KeyboardInterrupt):
            assert recorded == 3 or file.read_bytes() == old
        else:
            assert recorded == 3 if report else report.verdict == "inconclusive" and file.read_bytes() == old
        assert snapshot(tmp_path / "runs") == logs


@pytest.mark.parametrize("for_good", [False, True])
def test_a_failing_disk_never_passes_a_bad_run(tmp_path, for_good):
    for name, factor in {"a": 1, "b": 1.05}.items():
        samerun.baseline(run(0), run(1), run(2), output=tmp_path / "baselines" / f"{name}.json")
        write_csv(tmp_path / "new" / name / "m.csv", run(10, factor))
    for report in each_failure(
        lambda: samerun.gate(tmp_path / "baselines", tmp_path / "new"), tmp_path, for_good=for_good
    ):
        assert not report


def test_a_log_that_changes_while_it_is_read_is_not_recorded_in_part(tmp_path):
    def shrink():
        (tmp_path / "run0.csv").write_text("step,loss,step_time\n10,1,1\n")

    def record():
        return samerun.baseline(tmp_path / "run0.csv")

    for report in each_failure(record, tmp_path, fault=shrink, before=lambda: write_runs(tmp_path, 1)):
        assert not report or report.baseline["runs"][0]["series"]["loss"]["values"] == [1]


def test_reports_fit_the_schema(tmp_path):
    write_runs(tmp_path / "good" / "1G", 3)
    made = samerun.baseline(tmp_path / "good", output=f"{tmp_path}/b/")
    write_csv(tmp_path / "new" / "1G.csv", run(10, at(500, np.nan), time=2))
    reports = [made, samerun.baseline(run(0)), samerun.gate(tmp_path / "b", tmp_path / "new"), samerun.metrics(run(0))]
    for report in [*reports, samerun.gate(good(), {"loss": run(10)["loss"][:50]}, rtol=0.01)]:
        validate(report.to_dict())
