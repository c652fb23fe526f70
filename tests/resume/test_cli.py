"""Real commands in real interpreters."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import samerun
from tests.resume.cases import JOBS
from tests.support import ROOT, cli, cli_json

PYTHON = sys.executable
# It starts a process in a session of its own, as torchrun does, and both then hang.
HANGS = """
import os, subprocess, sys, time
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
print("waiting for data")
with open(sys.argv[1] + ".tmp", "w") as file:
    print(os.getpid(), child.pid, file=file)
os.rename(sys.argv[1] + ".tmp", sys.argv[1])
time.sleep(600)
"""


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("check", ["resume", "repeat"])
def test_a_failing_command_is_inconclusive_with_the_end_of_its_log(check):
    status, report = cli_json(check, "--", PYTHON, "-c", "print('out of disk'); raise SystemExit(3)")
    assert (status, report["findings"][0]["log"]) == (2, ["out of disk"])
    assert "status 3" in report["summary"]


def test_people_see_the_end_of_the_log_too(tmp_path):
    done = cli("resume", "--markdown", tmp_path / "report.md", "--", "sh", "-c", "echo out of disk; exit 3")
    assert "| out of disk" in done.stderr
    assert done.stderr.startswith("Starting the straight run ...")
    assert "out of disk" in (tmp_path / "report.md").read_text()


def test_a_hanging_command_times_out():
    report = samerun.resume(["sh", "-c", "sleep 600"], timeout=0.3)
    assert (report.verdict, report.summary) == ("inconclusive", "the straight run did not end within 0.3 s")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_process_outlives_us(ending, tmp_path):
    command = [PYTHON, "-m", "samerun", "resume", "--", PYTHON, "-c", HANGS, tmp_path / "pids"]
    options = {"stderr": subprocess.DEVNULL, "preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)}
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, **options) as ours:
        wait_for((tmp_path / "pids").exists)
        ours.send_signal(ending)
    wait_for(lambda: all(is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))
    assert ending == signal.SIGKILL or (ours.returncode, os.listdir(tmp_path)) == (128 + ending, ["pids"])


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        ([], {}, "no command"),
        (["no-such-program"], {}, "cannot be started"),
        (["true"], {}, "nothing to compare"),
        (["true", "{checkpoint}"], {}, "first run has no"),
        (["true"], {"kill": "gently"}, "--kill must"),
        (["true"], {"steps": 0}, "--steps must"),
        (["true"], {"jobs": 0}, "--jobs must"),
        (["true"], {"timeout": 0}, "--timeout must"),
        (["true"], {"deterministic": True, "seed": -1}, "seed must"),
    ],
)
def test_wrong_usage_is_inconclusive(command, options, words):
    report = samerun.resume(command, **options)
    assert report.verdict == "inconclusive"
    assert words in report.summary


@pytest.mark.parametrize(
    ("switches", "verdict"),
    [("keep-one", "pass"), ("lose-momentum", "fail"), ("ignore-checkpoint", "fail"), ("one-file", "inconclusive")],
)
def test_a_job_that_shuts_the_probe_out_is_killed_by_its_folder(switches, verdict):
    report = samerun.resume([PYTHON, "-I", JOBS / "by_hand.py", "{out}", "slow", *switches.split()])
    assert report.verdict == verdict, str(report)


def test_the_output_folder_is_in_the_environment():
    done = cli("resume", "--", "sh", "-c", f'exec "{PYTHON}" "{JOBS}/by_hand.py" "$SAMERUN_OUT"')
    assert done.returncode == 0, done.stdout + done.stderr
    assert "judged by its checkpoints alone" in done.stdout


def test_a_fault_is_found_from_the_command_line():
    done = cli("resume", "--after", "14", "--", PYTHON, ROOT / "examples/resume/train.py", "--out", "{out}")
    assert done.returncode == 1, done.stderr
    assert done.stdout.startswith("FAIL  killed after the checkpoint of step 14 (in mid-epoch); the restart departs at")
    assert "the sampler began again at epoch 0" in done.stdout
    assert "same      weights, optimizer, hyperparameters" in done.stdout


@pytest.mark.slow
def test_torchrun():
    torchrun = [PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    job = [JOBS / "ranks.py", "{out}", "lose-epoch", "rank-0-rng"]
    status, report = cli_json("resume", "--after", "6", "--", *torchrun, *job)
    found = [(finding["cause"], finding.get("ranks", [finding.get("rank")])) for finding in report["findings"]]
    assert (status, found) == (1, [("rng", [1]), ("data", [0, 1])]), report


@pytest.mark.slow
def test_the_demo():
    assert subprocess.run([PYTHON, ROOT / "examples/resume/demo.py"]).returncode == 0


def test_places_that_are_tried_at_once_give_the_same_report():
    command = [PYTHON, JOBS / "keeper.py", "{out}", "forget-place"]
    assert samerun.resume(command, jobs=3).to_dict() == samerun.resume(command).to_dict()


@pytest.mark.parametrize("check", [samerun.resume, samerun.repeat])
def test_a_probe_that_failed_to_install_rules_out_a_pass(check, tmp_path):
    (tmp_path / "torch.py").write_text("__version__, save = '2.13.0', print")
    job = f"import sys, runpy; sys.path.insert(0, {str(tmp_path)!r}); import torch; "
    job += f"runpy.run_path({str(JOBS / 'keeper.py')!r})"
    report = check([PYTHON, "-c", job, "{out}"])
    assert report.verdict == "inconclusive"
    assert "The probe failed" in str(report)
