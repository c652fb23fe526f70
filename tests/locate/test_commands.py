"""`locate` on real commands and real ranks, and recordings."""

import json
import shlex
import sys

import psutil
import pytest

import samerun
from tests.locate.damage import STORED
from tests.locate.support import command, errors
from tests.support import ROOT, cli

SMALL = [sys.executable, ROOT / "tests" / "locate" / "small.py"]


@pytest.fixture(autouse=True)
def no_process_outlives_the_check(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    before = psutil.Process().children(recursive=True)
    yield
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def test_a_recording_of_version_1_is_followed_and_left_as_it_is():
    before = {path: path.read_bytes() for path in STORED.rglob("*") if path.is_file()}
    assert samerun.locate(STORED, SMALL).covered[0] == "4 modules in steps 1 to 2: forward, backward, gradients, update"
    assert {path: path.read_bytes() for path in STORED.rglob("*") if path.is_file()} == before


@pytest.mark.slow
def test_a_recording_on_either_side(tmp_path):
    done = cli("run", "--record", tmp_path / "a", "--modules", "--steps", "3", "--", *SMALL)
    assert (done.returncode, done.stdout) == (0, "finished\n")
    assert errors(samerun.locate(tmp_path / "a", [*SMALL, "relu"])) == [("forward", "1")]
    assert "A leaves" in samerun.locate([*SMALL, "frozen"], tmp_path / "a").findings[0].message
    assert samerun.locate(tmp_path / "a", SMALL, at=2)
    assert "holds steps 1 to 3 only" in samerun.locate(tmp_path / "a", SMALL, at=4).summary
    assert samerun.diff(tmp_path / "a", tmp_path / "a")


@pytest.mark.parametrize(
    ("script", "words", "log"),
    [("print('oops'); exit(3)", "exited with status 3", ["oops"]), ("import time; time.sleep(99)", "within 1 s", [])],
)
def test_a_command_that_fails_or_hangs(script, words, log):
    done = cli("locate", STORED, shlex.join([sys.executable, "-c", script]), "--timeout", "1", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, words in report["summary"], report["findings"][0]["log"]) == (2, True, log)


@pytest.mark.parametrize(
    ("b", "options"), [(STORED, {}), (SMALL, {"steps": 0}), (SMALL, {"disk_budget": -1}), ("true", {}), ("", {})]
)
def test_what_makes_no_sense_is_no_pass(b, options):
    assert samerun.locate(STORED, b, **options).verdict == "inconclusive"


@pytest.mark.slow
def test_the_disk_budget_is_kept(tmp_path):
    report = samerun.locate(command("convnet"), command("convnet"), disk_budget=0.0012, keep=tmp_path / "kept")
    assert (report.verdict, "disk budget" in report.summary) == ("inconclusive", True)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.bin")) <= 1_200_000


@pytest.mark.slow
def test_endless_inference_is_stopped():
    script = "import torch\nmodel = torch.nn.Linear(4, 4).requires_grad_(False)\nwhile 1: model(torch.randn(2, 4))"
    assert samerun.locate([sys.executable, "-c", script], [sys.executable, "-c", script])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (command("experts"), command("experts ddp interleaved accumulated", 2), None),
        (command("experts ddp", 2), command("experts accumulated"), None),
        (command("convnet ddp dropout", 2), command("convnet ddp dropout", 2), None),
        (command("decoder"), command("decoder fsdp", 2), None),
        (command("decoder"), command("decoder tensor_parallel", 2), None),
        (command("decoder tensor_parallel", 2), command("decoder fsdp", 2), None),
        (command("convnet"), command("convnet compiled"), None),
        (command("experts"), command("experts", 2), "not reduced across ranks"),
        (command("experts"), command("experts summed_over_ranks", 2), "are 2 times A's"),
        (command("decoder"), command("decoder attention_scale tensor_parallel", 2), "model.layers.1.self_attn gives"),
        (command("convnet"), command("convnet miscompiled"), "Compiled and uncompiled"),
    ],
    ids=lambda text: str(text).rpartition("program ")[2],
)
def test_other_layouts(a, b, words):
    report = samerun.locate(a, b, steps=2)
    assert report.verdict == ("fail" if words else "pass"), str(report)
    assert words is None or (words in report.findings[0].message and len(errors(report)) == 1), str(report)


@pytest.mark.slow
def test_a_long_evaluation_is_not_taken_for_the_whole_program(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import psutil, sys, time, torch\n"
        "model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)\n"
        "optimizer = torch.optim.SGD(model.parameters(), float(sys.argv[1]))\n"
        "with torch.no_grad(): model(x), model(x), model(x)\n"
        "if sys.argv[1] == '1': time.sleep(2 * (time.time() - psutil.Process().create_time()))\n"
        "model(x).sum().backward(); optimizer.step()\n"
    )
    report = samerun.locate([sys.executable, script, "1"], [sys.executable, script, "2"], steps=1)
    assert errors(report) == [("hyperparameters", None)]
