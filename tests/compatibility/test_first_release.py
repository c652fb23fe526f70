"""Programs written against the first release keep working, and what it stored opens whole.

`first_release/` was written by commit 5daa9ab, with `program.py` and `surface.py`. Never write it anew.
"""

import json
import shutil
from pathlib import Path

import pytest

import samerun
from samerun.formats import File, Folder
from samerun.storage import open_store
from tests.compatibility import program, surface

STORED = Path(__file__).with_name("first_release")
SURFACE = json.loads((STORED / "surface.json").read_text())
FACTS = json.loads((STORED / "facts.json").read_text())


def lost(before, now):
    return [(name, line) for name, lines in before.items() for line in lines if line not in now.get(name, ())]


def lost_from_reports(reports):
    now = {name: program.outline(report) for name, report in reports.items()}
    return lost({name: FACTS["reports"][name] for name in now}, now)


@pytest.mark.parametrize("part", SURFACE)
def test_the_public_surface_only_grows(part):
    now = surface.PARTS[part]()
    assert SURFACE[part].keys() <= now.keys()
    assert lost(SURFACE[part], now) == []


def test_no_function_has_gained_a_required_parameter():
    now = surface.signatures()
    required = {name: [way for way in now[name] if way.endswith(" required")] for name in SURFACE["signatures"]}
    assert lost(required, SURFACE["signatures"]) == []


def test_an_opened_checkpoint_keeps_its_attributes():
    checkpoint = samerun.open_checkpoint(STORED / "run" / "step-1" / "model.npz")
    assert (checkpoint.format, Path(checkpoint.location).name) == ("npz", "model.npz")
    tensor = checkpoint.tensors[1]
    assert (tensor.key, tensor.path) == ("layers.1.weight", ("layers.1.weight",))
    assert (tensor.dtype.name, tensor.shape) == ("float32", (4, 6))
    assert checkpoint.read(tensor.key).tobytes() == program.state()[tensor.key].tobytes()
    [value] = samerun.open_checkpoint({"trainer": {"step": 3}}).values
    assert (value.key, value.path, value.value) == ("trainer.step", ("trainer", "step"), 3)


def test_what_a_plugin_is_given_keeps_its_attributes():
    file = File.whole(open_store(STORED / "run" / "step-1"), "config.json")
    assert Folder.of("", "", [("config.json", file)]).files["config.json"].size == len('{"step": 1}\n')


def test_reports_keep_their_verdicts_causes_and_fields(tmp_path):
    assert lost_from_reports(program.reports(STORED, tmp_path)) == []


@pytest.mark.slow
def test_reports_of_jobs_keep_their_verdicts_causes_and_fields():
    assert lost_from_reports(program.reports_of_jobs()) == []


@pytest.mark.parametrize("algorithm", program.ALGORITHMS)
def test_a_stored_seal_holds_and_is_what_we_would_write(algorithm, tmp_path):
    file, root = STORED / "run" / "step-1" / "model.npz", FACTS["roots"][algorithm]
    assert samerun.verify(file, seal=STORED / f"{algorithm}.samerun-seal", expect=root)
    assert samerun.seal(file, algorithm=algorithm, output=tmp_path / "new.samerun-seal").root == root


def test_a_stored_seal_of_a_folder_holds():
    assert samerun.verify(STORED / "run" / "step-1", require_seal=True)
    assert samerun.validate(STORED / "run" / "step-1" / "model.npz", [(0, 64)]) is True


def test_a_stored_fingerprint_is_what_we_compute():
    report = samerun.show(STORED / "run" / "step-1", sha256=True, fingerprint=True, stats=True)
    assert report.fingerprint == FACTS["fingerprint"]
    for before, now in zip(FACTS["tensors"], report.to_dict()["tensors"], strict=True):
        assert before.items() <= now.items()


def test_adding_to_a_stored_baseline_loses_nothing(tmp_path):
    copy = shutil.copy(STORED / "baseline.json", tmp_path)
    assert samerun.baseline([program.log(5)], output=copy, add=True, e2e_time=[20])
    before, after = json.loads((STORED / "baseline.json").read_text()), json.loads(Path(copy).read_text())
    assert {**after, "version": 1, "runs": after["runs"][:-1]} == before


def test_a_stored_trace_agrees_with_a_new_one_of_the_same_job(tmp_path):
    program.record(tmp_path / "new")
    for sides in ((STORED / "trace", tmp_path / "new"), (tmp_path / "new", STORED / "trace")):
        report = samerun.diff(*sides)
        assert report, str(report)
        assert report.summary == "the runs agree bit for bit over 6 steps"
