"""Saved state that no step uses is judged by its behaviour, whatever its name."""

import random

import numpy as np
import pytest
import torch

import samerun
from samerun.probe.torch.tensor_summary import settle, summaries_of
from samerun.resume.known import generator_keys, trainers_keys
from samerun.resume.logs import classify_logs
from samerun.resume.saves import CheckpointFiles, find_written
from samerun.runs.inventory import Inventory
from samerun.torch import get_rng_state
from samerun.traces.reader import Listings, Trace
from samerun.traces.records import Files, Write
from tests.render.schema import validate
from tests.resume.cases import Case


def test_clocks_and_bookkeeping_pass_under_any_name_and_are_listed(warm):
    report = Case("keeper", "clocks").run(warm)
    assert (report["verdict"], report["findings"]) == ("pass", [])
    notes = {note.partition(":")[0]: note for note in report["not_covered"]}
    assert "clocks" in notes["a, b"]
    assert "bookkeeping" in notes["launch"]


def test_lost_state_fails_under_the_names_of_clocks_and_bookkeeping(warm):
    keys = ["drop_path_rate", "elapsed", "kl_loss_weight", "replay_memory.size", "rng", "start_epoch"]
    report = Case("keeper", " ".join(["clocks", *(f"lose:{key}" for key in keys)])).run(warm)
    validate(report)
    [finding] = report["findings"]
    assert (finding["severity"], finding["cause"], sorted(finding["keys"])) == ("error", "state", keys)


@pytest.mark.parametrize(
    ("switches", "keys"),
    [
        ("forget-best", ["best", "best_step"]),
        ("forget-best best-at-first", ["best"]),  # constant in the straight run, but a measurement
        ("forget-best_step", ["best_step"]),  # constant from the kill on, but not from the first save
        ("aside lose:wait", ["wait"]),  # in a file that the restart never opens
        ("aside lose:wait named-as-a-log", ["wait"]),
        ("aside lose:wait named-as-temporary", ["wait"]),
        ("times", ["times.1"]),  # beside a clock, in a list that does not grow
    ],
)
def test_what_only_looks_like_bookkeeping_is_one_error(warm, switches, keys):
    [finding] = Case("keeper", switches).run(warm)["findings"]
    assert (finding["severity"], finding["cause"], sorted(finding["keys"])) == ("error", "state", keys)


@pytest.mark.parametrize("switches", ["times growing", "aside named-as-temporary"])
def test_a_series_of_clocks_and_a_lasting_temporary_file_pass(warm, switches):
    assert Case("keeper", switches).run(warm)["verdict"] == "pass"


@pytest.mark.parametrize("check", ["resume", "repeat"])
def test_logs_and_pictures_are_left_out_under_the_names_of_checkpoints(warm, check):
    report = Case("keeper", "logs").run(warm, check)
    assert (report["verdict"], report["covered"]) == ("pass", ["the last checkpoints: last.npz"])


def test_logs_that_a_thread_writes_hide_no_cause(warm):
    [finding] = Case("champion", "logger lose-record").run(warm, after=6)["findings"]
    assert (finding["keys"][0], finding["confirmed"]) == ("record", True)


@pytest.mark.parametrize(
    ("versions", "is_log"),
    [
        ([("r0", 5), ("r1", 5), ("r0", 9), ("r1", 9)], True),
        ([("r0", 5), ("r0", 9), ("r1", 5), ("r1", 9)], False),  # two saves, each seen half written
        ([("r0", 6), ("r0", 6), ("r0", 7), ("r0", 7)], False),  # a pointer to the newest save
    ],
)
def test_files_that_stay_open_are_logs_if_they_grow_together(tmp_path, versions, is_log):
    for name, size in versions:
        (tmp_path / name).write_text("x" * size)
    stamped = [(name, (size, time, 1)) for time, (name, size) in enumerate(versions)]
    assert classify_logs(Trace(), stamped, str(tmp_path)) == {"r#": is_log}


@pytest.mark.parametrize("pattern", ["wait", "stopper.json"])
def test_a_key_or_a_file_can_be_left_out(warm, pattern):
    assert Case("keeper", "aside lose:wait").run(warm, ignore=[pattern])["verdict"] == "pass"


def test_without_steps_the_job_is_killed_early_and_late_and_the_rest_is_listed(warm):
    report = Case("keeper", "forget-place").run(warm)
    assert [trial["verdict"] for trial in report["comparisons"]] == ["pass", "pass", "fail"]
    assert report["not_covered"][-1] == "kills at other places, as at checkpoint 1, 4 of 6"


def test_generators_are_known_by_their_layout_and_not_by_name():
    states = {
        "a": torch.get_rng_state(),
        "b": np.random.get_state(),
        "c": random.getstate(),
        "d": get_rng_state(e=torch.Generator()),
    }
    states["e"] = np.random.default_rng(0).bit_generator.state
    others = {"rng": torch.zeros(5056), "seed": 3, "random": {"state": [1, 2]}}
    checkpoint = samerun.open_checkpoint(states | others)
    every = {item.key for item in [*checkpoint.tensors, *checkpoint.values]}
    assert every - generator_keys(checkpoint) == {"rng", "seed", "random.state.0", "random.state.1"}


def test_a_trainers_key_is_excused_only_in_that_trainers_file():
    state = {"log_history": [{"loss": 1.0}], "log_history_length": 1}
    assert not trainers_keys(samerun.open_checkpoint(state))
    assert list(trainers_keys(samerun.open_checkpoint(state | {"total_flos": 0}))) == ["log_history.0.loss"]


def test_one_lost_best_score_is_one_cause(warm):
    assert Case("champion", "").run(warm, after=6)["findings"] == []
    [finding] = Case("champion", "lose-record").run(warm, after=6)["findings"]
    assert (finding["cause"], finding["keys"][0], finding["file"]) == ("state", "record", "best.pt")
    assert finding["confirmed"]


def test_without_experiments_nothing_is_confirmed(warm, tmp_path):
    [finding] = Case("champion", "lose-record").run(warm, after=6, confirm=False, keep=tmp_path)["findings"]
    assert (finding["confirmed"], list(tmp_path.glob("*experiment*"))) == (False, [])


def test_a_count_is_not_taken_for_saved_because_another_tensor_has_its_value():
    inventory = Inventory()
    inventory.add(samerun.open_checkpoint({"optimizer": {"step": torch.tensor(4.0)}}))
    found = summaries_of({"four": torch.tensor(4.0)})
    settle()
    assert inventory.holds_array(str(found["four"]), "trainer.step")
    assert not inventory.holds_array(str(found["four"]), "metrics.count")


@pytest.mark.parametrize(("renamed", "update"), [("save/a.pt", 4), ("save", 4), ("another.pt", 2)])
def test_a_save_has_the_step_of_the_rank_that_is_seen_to_write_it(tmp_path, renamed, update):
    changed = {"save/a.pt": (9000, 1, 1)}
    writer = Listings([Files(4, 0, changed)], [Write("rename", 0, "tmp", renamed, 4, False)])
    behind = Listings([Files(2, 0, changed)], [])
    saves = find_written(Trace(listings=[writer, behind]), str(tmp_path), CheckpointFiles(None))
    assert [save.update for save in saves] == [update]
