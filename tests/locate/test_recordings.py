"""A stored recording that is damaged, hostile or huge gets a clear refusal, and hides no fault."""

import random
import shutil
import subprocess
import sys

import pytest

import samerun
from tests.formats.test_mutations import ROUNDS, mutated
from tests.locate.damage import HOSTILE, JOURNAL, STORED, edited, exercise, follow
from tests.support import ROOT


def many_processes(folder):
    for number in range(1024):
        (folder / f"{number}.jsonl").write_text("\n")


def replacing(old, new):
    return lambda folder: (folder / JOURNAL.name).write_text(JOURNAL.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: next(folder.glob("*.bin")).write_bytes(b""), "cut short"),
        (lambda folder: next(folder.glob("*.bin")).unlink(), ".bin"),
        (lambda folder: next(folder.glob("*.jsonl")).write_text("[]\n"), "malformed"),
        (lambda folder: (folder / "samerun-modules.json").write_text('{"version": 2}'), "version 2"),
        (lambda folder: (folder / "samerun-modules.json").unlink(), "holds no recording"),
        (replacing("1.1920928955078125e-07", "1e9"), "epsilon"),
        (replacing("1.1920928955078125e-07", "NaN"), "epsilon"),
        (replacing('"first": 1', '"first": 3'), "no steps"),
        (many_processes, "1,024 processes"),
    ],
)
def test_a_damaged_recording(tmp_path, damage, words):
    damage(shutil.copytree(STORED, tmp_path / "a") / "modules")
    report = samerun.locate(tmp_path / "a", "false")
    assert (report.verdict, words in report.summary) == ("inconclusive", True), report.summary


@pytest.mark.parametrize("is_port", [False, True])
def test_mutated_recordings(is_port):
    journal, chance = JOURNAL.read_bytes(), random.Random(ROUNDS + is_port)
    assert follow(journal, "Tanh", is_port=is_port).verdict == "pass"
    assert follow(journal, "ReLU", is_port=is_port).verdict == "fail"
    for _ in range(2 * ROUNDS):
        exercise(mutated(journal, chance), is_port=is_port)
        exercise(edited(journal, chance), is_port=is_port)


@pytest.mark.slow
@pytest.mark.parametrize("name", HOSTILE)
def test_a_refusal_within_one_gigabyte_and_ten_seconds(name):
    done = subprocess.run([sys.executable, "-m", "tests.locate.damage", name], capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, HOSTILE[name][1] in done.stdout) == (0, True), done.stdout + done.stderr
