"""The probe changes nothing, and stands down on a JAX that it does not fit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import samerun
from samerun.probe.plan import Plan
from samerun.traces.reader import read_trace

pytestmark = pytest.mark.slow
PLAIN = Path(__file__).parent / "jobs/plain.py"


def run(folder, *flags, probe):
    """The last checkpoint's bytes, and the functions that were traced or compiled."""
    (folder / "out").mkdir(parents=True)
    environment = os.environ | {"JAX_LOG_COMPILES": "1"}
    if probe:
        environment |= Plan(trace=str(folder), in_full_from=1).environment(environment)
    done = subprocess.run(
        [sys.executable, PLAIN, folder / "out", *flags], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr  # the job itself asserts that its weights are donated
    lines = [line.partition("Finished ")[2].partition(" in ")[0] for line in done.stderr.splitlines()]
    return (folder / "out/last.pkl").read_bytes(), [
        line for line in lines if "compilation" in line or "train_step" in line
    ]


@pytest.mark.parametrize("style", ["", "sharded ahead"])
def test_the_run_is_the_same_and_nothing_is_compiled_twice(tmp_path, style):
    saved, compiled = run(tmp_path / "alone", *style.split(), probe=False)
    assert any("train_step" in line for line in compiled)
    assert run(tmp_path / "probed", *style.split(), probe=True) == (saved, compiled)
    assert sum(file.read_text().count('"kind":"update"') for file in (tmp_path / "probed").glob("*.jsonl")) == 12


def test_two_recorded_runs_are_compared(cached, tmp_path):
    for name, flags in (("a", []), ("b", []), ("c", ["unseeded"])):
        (out := tmp_path / f"out-{name}").mkdir()
        record = [sys.executable, "-m", "samerun", "run", "--record", tmp_path / name, "--"]
        subprocess.run([*record, sys.executable, PLAIN, out, *flags], check=True)
    update = read_trace(tmp_path / "a").updates[1]
    assert (list(update.after), list(update.state)) == (["params.w1", "params.w2"], ["momentum.w1", "momentum.w2"])
    assert samerun.diff(tmp_path / "a", tmp_path / "b").verdict == "pass"
    assert [finding.cause for finding in samerun.diff(tmp_path / "a", tmp_path / "c").findings] == ["rng"]


@pytest.mark.parametrize(("flags", "verdict"), [([], "pass"), (["momentum-lost"], "fail")])
def test_where_the_hooks_fail_checkpoints_are_judged(warm_jax, tmp_path, flags, verdict):
    job = tmp_path / "other_jax.py"
    unhook = "from jax._src.source_info_util import NameStack\nNameStack.transform = NameStack.extend\n"
    job.write_text(unhook + PLAIN.read_text())
    report = warm_jax("resume", job, *flags)
    assert report["verdict"] == verdict, report["findings"]
    assert any("hooks do not fit JAX" in note for note in report["not_covered"])
