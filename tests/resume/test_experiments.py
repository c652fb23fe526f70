"""What experiments prove, and live state that no step uses."""

import os

import pytest

from tests.resume.cases import Case


def test_a_cause_is_put_back_and_the_restart_then_follows(warm):
    [finding] = Case("loader", "optimizer-not-loaded").run(warm, after=8)["findings"]
    assert finding["confirmed"]
    assert finding["message"].endswith("With the optimizer's state put back, steps 9 to 18 match bit for bit.")


def test_without_experiments_a_finding_is_a_suspicion(warm, tmp_path):
    [finding] = Case("manual", "lose-penalty").run(warm, after=5, confirm=False, keep=tmp_path / "kept")["findings"]
    assert (finding["cause"], finding["keys"], finding["confirmed"]) == ("state", ["penalty"], False)
    assert "is a suspicion" in finding["message"]
    assert not [name for name in os.listdir(tmp_path / "kept") if "experiment" in name]


@pytest.mark.parametrize(
    ("switches", "keys"),
    [
        ("lose-heat lose-seen lose-stopper", ["Schedule.heat"]),
        ("lose-world lose-seen", ["world.place"]),
    ],
)
def test_a_variable_that_differs_without_effect_is_not_confirmed_with_the_cause(warm, switches, keys):
    findings = Case("plain", switches).run(warm, after=4)["findings"]
    assert [finding["keys"] for finding in findings if finding.get("confirmed")] == [keys]


def test_a_generator_that_differs_without_effect_is_not_confirmed_with_the_cause(warm):
    [finding] = Case("loader", "no-dropout lose-torch-rng lose-python-rng lose-epoch").run(warm, after=8)["findings"]
    assert (finding["cause"], finding["confirmed"]) == ("data", True)


def test_a_variable_that_was_never_saved_is_named_whatever_it_is_called(warm):
    report = Case("plain", "lose-stopper").run(warm, after=4)
    [finding] = report["findings"]
    assert (report["verdict"], finding["severity"], finding["keys"]) == ("pass", "warning", ["stopper.start_time"])
    assert Case("plain", "lose-stopper").run(warm, after=4, ignore="stopper")["findings"] == []


@pytest.mark.slow
def test_repeat_finds_ranks_that_drift_apart(warm):
    report = Case("ranks", "unreduced").run(warm, "repeat", steps=2)
    assert (report["verdict"], [finding["cause"] for finding in report["findings"]]) == ("fail", ["replica"])


def test_a_saved_variable_is_lost_even_if_no_later_checkpoint_shows_it(warm):
    [finding] = Case("ahead", "lose-wait").run(warm, after=12)["findings"]
    assert (finding["severity"], finding["keys"], finding["fate"]) == ("error", ["stopper.wait"], "not loaded")


def test_lost_state_is_named_wherever_it_is_kept_and_whatever_crowds_it(warm):
    [finding] = Case("idle", "lose").run(warm, after=16)["findings"]
    assert set(finding["keys"]) == {
        "main.seen",  # hidden by an inner function's variable
        "champion",  # None in the restart
        "champion.score",
        "smoother.level",  # not yet set
        "lowest",  # a tensor, which comes right by luck
        "hooks.0.self.wait",  # and so does this
        "window",
        "visited",
        "zone.inner.sums",
        "tallies.tokens",
        "tallies.Meter.rounds",
        "tallies.note.scores",
    }


def test_variables_that_were_seen_only_in_part_are_listed(warm):
    report = Case("idle", "status").run(warm, after=16)
    assert (report["verdict"], report["findings"]) == ("pass", [])
    [note] = [note for note in report["not_covered"] if note.startswith("parts of the variables")]
    assert "clips" in note
    assert "rows" in note


def test_a_status_file_does_not_excuse_a_lost_variable(warm):
    report = Case("idle", "lose status").run(warm, after=16, confirm=False)
    assert (report["verdict"], report["findings"][0]["file"]) == ("fail", "status.json")


def slow(*row):
    return pytest.param(*row, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "switches",
    [
        "dict improving",  # a later copy replaces it in both runs
        "model",
        slow("dict"),
        slow("list"),
        slow("flat"),
        slow("dict unbound lose-record"),
        slow("model unbound lose-record"),
        slow("dict improving own-file"),
        slow("with-step"),
        slow("with-step improving"),
        slow("attribute"),
    ],
)
def test_best_weights_that_the_restart_lacks_are_an_error(warm, switches):
    report = Case("best", switches).run(warm, after=6)
    [error] = [finding for finding in report["findings"] if finding["severity"] == "error"]
    name = "stopper.kept" if switches == "attribute" else "kept"
    assert (error["cause"], error["keys"], error["confirmed"]) == ("weights", [name], False)
    assert f"--ignore {name}" in error["fix"]


@pytest.mark.slow
@pytest.mark.parametrize("switches", ["bytes", "bytes improving", "dict unbound", "attribute improving"])
def test_what_may_be_the_best_weights_is_named_in_a_warning(warm, switches):
    [finding] = Case("best", switches).run(warm, after=6)["findings"]
    assert finding["severity"] == "warning"
    assert {"kept", "stopper.kept"} & set(finding["keys"])


@pytest.mark.slow
def test_a_copy_that_is_renewed_at_every_evaluation_is_an_error_if_the_score_always_improved(warm):
    [error, _] = Case("best", "dict scratch saved improving").run(warm, after=6)["findings"]
    assert (error["severity"], error["keys"], error["confirmed"]) == ("error", ["exported"], False)


@pytest.mark.parametrize(
    ("switches", "options"),
    [
        ("dict saved", {"after": 6}),
        slow("dict saved", {"kills": 2}),
        slow("model saved", {"kills": 2}),
        slow("list saved improving", {"kills": 2}),
        slow("dict saved noise", {"kills": 2}),
        slow("with-step saved", {"after": 6}),
        slow("attribute saved", {"after": 6}),
        slow("bytes saved", {"after": 6}),
        slow("dict scratch saved", {}),
        slow("model scratch saved", {"after": 6}),
        slow("model", {"ignore": "kept", "after": 6}),
    ],
)
def test_copies_for_saving_evaluating_or_logging_may_be_lacking(warm, switches, options):
    report = Case("best", switches).run(warm, **options)
    assert report["verdict"] == "pass", report["findings"]
    warned = {key for finding in report["findings"] for key in finding.get("keys", ())}
    assert warned <= {"shown", "evaluated", "exported", "checkpoint"}


def test_best_weights_that_the_restart_takes_from_the_checkpoints_model_are_an_error(warm):
    report = Case("best", "dict guess").run(warm, after=9, confirm=False)
    [error] = [finding for finding in report["findings"] if finding["severity"] == "error"]
    assert (error["cause"], error["fate"]) == ("weights", "never saved")
