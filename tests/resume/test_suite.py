"""Every case of the fault suite: the verdict, each cause and no other, and the finer clue."""

import json

import pytest

from tests.render.schema import validate
from tests.resume.cases import FAULTS, HEALTHY, INCONCLUSIVE, ROUNDING

ONE_KILL = {"loader": 8, "manual": 5, "gan": 9, "critic": 6, "stream": 8}
ONE_KILL |= {"rounds": 4, "agent": 6, "functional": 6, "ahead": 8, "fused": 3, "phases": 4, "plain": 4}
# The quick suite's share of the faults, by job: each cause, with and without noise. The slow suite runs them all.
QUICK = {
    "loader": [
        "ignore-checkpoint",
        "newest-by-name",
        "crash",
        "half-weights",
        "background-live",
        "lose-buffers",
        "schedule-ahead",
        "stay-in-eval",
        "loader-draws",
        "global-augmentation lose-numpy-rng",
        "lose-position",
        "lose-tokens",
        "optimizer-not-loaded lose-schedule lose-epoch lose-torch-rng",
        "noise",
        "noise optimizer-not-loaded",
        "noise lose-average",
        "not-atomic",
        "only-on-sigterm",
    ],
    "manual": [
        "untie",
        "plateau lose-plateau",
        "scaler lose-scaler",
        "lose-picker",
        "save-mid-step",
        "lose-unfreezing",
        "lose-environment",
        "noise lose-penalty late-penalty",
    ],
    "stream": ["lose-hidden", "lose-teacher"],
    "critic": ["lose-second lose-torch-rng"],
    "gan": ["lose-shuffler"],
    "by_hand": ["lose-momentum", "one-file read-and-ignore"],
    "rounds": ["lose-chooser"],
    "agent": ["lose-replay"],
    "functional": ["first-slot"],
    "ahead": ["draw-again", "lose-lowest_loss"],
    "fused": ["lose-first"],
    "phases": ["lose-best"],
    "plain": ["lose-momentum", "lose-mean"],
    "evolve": ["lose-log_sigma"],
}
QUICK_FAULTS = [case for case in FAULTS if case.switches in QUICK.get(case.job, ())]
NOT_PUT_BACK = ("checkpoint", "replica", "rounding", "unknown")
UNCONFIRMED = (
    "functional lose-picker",
    "rounds pickle lose-server",
    "rounds champion lose-champion",
    "rounds noise champion lose-champion",
    "rounds champion lose-champion lose-chooser",
    "loader noise save-on-sigterm optimizer-not-loaded",
)


def each(cases):
    marked = [pytest.param(case, id=str(case), marks=[pytest.mark.slow] * case.slow) for case in cases]
    return pytest.mark.parametrize("case", marked)


def judged(case, warm):
    report = case.run(warm)
    validate(report)
    assert case.words in json.dumps(report["findings"]), report["findings"]
    return report, [(finding["severity"], finding["cause"]) for finding in report["findings"]]


@each(HEALTHY)
def test_a_healthy_job_passes(case, warm):
    report, findings = judged(case, warm)
    assert (report["verdict"], findings) == ("pass", []), report["findings"]


@each(ROUNDING)
def test_rounding_alone_passes_with_a_warning(case, warm):
    report, findings = judged(case, warm)
    assert (report["verdict"], findings) == ("pass", [("warning", "rounding")]), report["findings"]


def assert_named(case, warm):
    report, findings = judged(case, warm)
    assert list(dict.fromkeys(findings)) == [("error", cause) for cause in case.causes.split()], report["findings"]
    for finding in report["findings"]:
        if "step" in finding:  # else only the last checkpoints show it
            assert (
                finding["cause"] in NOT_PUT_BACK or finding["confirmed"] or f"{case.job} {case.switches}" in UNCONFIRMED
            ), finding


@pytest.mark.slow
@each(FAULTS)
def test_a_fault_is_named(case, warm):
    assert_named(case, warm)


@each(QUICK_FAULTS)
def test_a_fault_is_named_by_one_kill(case, warm):
    step = ONE_KILL.get(case.job)
    fixed = step and not {"newest-by-name", "background-live", "late"} & set(case.switches.split())
    assert_named(case._replace(options={"after": step, **case.options}) if fixed else case, warm)


@each(INCONCLUSIVE)
def test_what_cannot_be_judged_is_inconclusive(case, warm):
    report, _ = judged(case, warm)
    assert report["verdict"] == "inconclusive", report["findings"]


def test_the_suite_covers_every_cause():
    from samerun.runs.suspects import ORDER

    assert {cause for case in FAULTS for cause in case.causes.split()} == set(ORDER)
    assert {cause for case in QUICK_FAULTS for cause in case.causes.split()} == set(ORDER) - {"replica"}  # needs ranks
    assert len(QUICK_FAULTS) == sum(map(len, QUICK.values()))
