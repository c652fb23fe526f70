"""When reading goes wrong, the answer is right or inconclusive."""

import os

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

import samerun
from samerun.core.errors import DamageError
from tests.diff.states import flipped, model
from tests.faults import IO_ERROR, NO_PERMISSION, each_failure, interrupt, snapshot
from tests.sharding import evenly, save_sharded

GOOD = model(layers=1)
BAD = {**GOOD, "embed.weight": flipped(GOOD["embed.weight"], (19, 7), 5)}


def save_folder(state, path):
    path.mkdir()
    torch.save({key: tensor for key, tensor in state.items() if key == "embed.weight"}, path / "model.pt")
    save_file({key: tensor for key, tensor in state.items() if key != "embed.weight"}, path / "rest.safetensors")
    (path / "config.json").write_text('{"layers": 1}')


WRITERS = {
    "torch": torch.save,
    "safetensors": save_file,
    "dcp": lambda state, path: save_sharded(state, path, evenly(0, 2)),
    "folder": save_folder,
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(("state", "right"), [(GOOD, "pass"), (BAD, "fail")])
@pytest.mark.parametrize(("fault", "for_good"), [(IO_ERROR, False), (NO_PERMISSION, True), (interrupt, False)])
def test_any_call_may_fail(tmp_path, writer, state, right, fault, for_good):
    a, b = tmp_path / "a", tmp_path / "b"
    WRITERS[writer](GOOD, a)
    WRITERS[writer](state, b)
    before, whole = snapshot(tmp_path), samerun.diff(a, b)
    assert whole.verdict == right
    for report in each_failure(lambda: samerun.diff(a, b), tmp_path, fault=fault, for_good=for_good):
        if not isinstance(report, KeyboardInterrupt) and report.verdict != "inconclusive":
            assert report.to_dict() == whole.to_dict()
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("change", ["shrink", "replace"])
def test_a_file_that_changes_after_it_was_opened_never_passes(tmp_path, change):
    for name in "abc":
        save_file(GOOD, tmp_path / name)
    opened = samerun.open_checkpoint(tmp_path / "b")
    if change == "shrink":
        os.truncate(tmp_path / "b", 500)
    else:
        save_file(BAD, tmp_path / "c")
        # Files written within one tick of the kernel's clock have the same time.
        os.utime(tmp_path / "c", (1, 1))
        os.replace(tmp_path / "c", tmp_path / "b")
    report = samerun.diff(tmp_path / "a", opened)
    assert report.verdict == "inconclusive"
    assert str(tmp_path / "b") in report.summary


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 900)])
def test_the_same_damage_on_both_sides_is_no_pass(tmp_path, harm):
    for name in "ab":
        harm(save_sharded(GOOD, tmp_path / name, evenly(0, 2)) / "__1_0.distcp")
    for report in (samerun.diff(tmp_path / "a", tmp_path / "b"), samerun.diff(GOOD, tmp_path / "b")):
        assert report.verdict == "inconclusive"
        assert "__1_0.distcp" in report.summary


@pytest.fixture
def opened(tmp_path):
    return samerun.open_checkpoint(save_sharded(GOOD, tmp_path / "b", evenly(0, 2)))


def both_ways(checkpoint):
    return samerun.diff(GOOD, checkpoint), samerun.diff(checkpoint, GOOD)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_flaw_rules_out_a_pass_and_excuses_lost_keys(opened, lost):
    assert all(both_ways(opened))
    opened.flaws.append(DamageError("the save did not finish", file="marker"))
    del opened.tensors[:lost]
    for report in both_ways(opened):
        assert (report.verdict, report.summary) == ("inconclusive", "marker: the save did not finish")


@pytest.mark.parametrize("harm", [lambda first, second: [first], lambda *both: [*both, replace(both[1], start=(0, 0))]])
def test_a_gap_or_a_disagreeing_replica_among_equal_tensors_is_no_pass(opened, harm):
    (tensor,) = [tensor for tensor in opened.tensors if tensor.key == "embed.weight"]
    tensor.pieces = harm(*sorted(tensor.pieces, key=lambda piece: piece.start))
    for report in both_ways(opened):
        assert (report.verdict, report.findings[0].keys) == ("inconclusive", ["embed.weight"])
        assert len(report.equal) == len(GOOD) - 1


def test_damage_that_shows_only_while_explaining_is_no_pass(opened):
    (tensor,) = [tensor for tensor in opened.tensors if tensor.key == "embed.weight"]
    tensor.pieces = tensor.pieces[:1]
    assert samerun.diff({**GOOD, "embed.weight": GOOD["embed.weight"].T}, opened).verdict != "pass"


def test_nothing_is_claimed_of_a_damaged_lone_file(tmp_path):
    save_file(BAD, tmp_path / "b")
    damaged = samerun.open_checkpoint(tmp_path / "b")
    damaged.flaws.append(DamageError("the header is damaged"))
    assert [report.verdict for report in both_ways(damaged)] == ["inconclusive"] * 2


def test_a_file_of_several_saves_is_not_left_out_of_a_folder(tmp_path):
    for side in (0, 1):
        (folder := tmp_path / str(side)).mkdir()
        torch.save({"step": torch.ones(1)}, folder / "optim.pt")
        with open(folder / "model.pt", "wb") as file:
            for _ in range(2):
                torch.save({"w": torch.full((3,), side)}, file, _use_new_zipfile_serialization=False)
    assert samerun.diff(tmp_path / "0", tmp_path / "1").verdict == "inconclusive"


def test_an_element_larger_than_a_chunk_is_compared(tmp_path):
    for name in "ab":
        np.save(tmp_path / name, np.array([b"x" * (3 << 20), name.encode()]))
    assert samerun.diff(tmp_path / "a.npy", tmp_path / "a.npy")
    assert samerun.diff(tmp_path / "a.npy", tmp_path / "b.npy").verdict == "fail"
