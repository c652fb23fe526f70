"""Ranks that raise, die or hang, and cases that are wrong."""

import os
import signal
import subprocess
import sys
import time

import pytest

import samerun
from tests.roundtrip.conftest import CASES
from tests.roundtrip.leaks import nothing_left
from tests.support import causes, cli_json

TINY = """
import torch
def build(mesh):
    return {"weight": torch.zeros(3)}
def step(state):
    state["weight"] += torch.arange(3)
"""


@pytest.fixture
def tiny(tmp_path):
    def write(more=""):
        (tmp_path / "case.py").write_text(TINY + more)
        return tmp_path / "case.py"

    return write


@pytest.mark.parametrize(
    ("fault", "cause", "stage", "text"),
    [
        ("save_raises", "raised", "save", 'int("a planted error")'),
        ("load_exits", "died", "load", "os._exit(3)"),
        ("load_is_killed", "died", "load", "signal 9"),
    ],
)
def test_a_rank_that_fails_is_named_while_its_peer_waits(check, fault, cause, stage, text):
    layouts = ("dp=2", "dp=1") if stage == "save" else ("dp=1", "dp=2")
    report = check("planted.py", *layouts, FAULT=fault, WRAP="ddp")
    (finding,) = report.findings
    assert (report.verdict, finding.cause, finding.rank, finding.details["stage"]) == ("fail", cause, 1, stage)
    assert text in "\n".join([finding.message, *finding.details["log"]])
    assert "samerun/" not in "".join(finding.details["log"]).replace(str(CASES), "")


def test_a_hang_names_the_rank_and_its_line_and_ends_the_matrix(check, tiny):
    case = tiny(
        "import time, torch.distributed as dist\n"
        "def save(state, path): pass\n"
        "def load(state, path):\n"
        "    time.sleep(3600 * dist.get_rank())\n"
        "    dist.barrier()\n"
    )
    report = check(case, "dp=1", ["dp=2", "dp=3"], timeout=8)
    assert (report.verdict, causes(report), report.findings[0].details["ranks"]) == ("fail", ["hung"], [1])
    assert "time.sleep(3600" in report.findings[0].details["log"][-1]
    assert [cell["verdict"] for cell in report.cells] == ["fail", "not_run"]


@pytest.mark.slow
def test_ranks_that_wait_in_different_collectives_each_show_their_line(check, tiny):
    case = tiny(
        "import torch.distributed as dist\n"
        "def save(state, path):\n"
        "    if dist.get_rank():\n"
        "        dist.recv(state['weight'], 0)\n"
        "    dist.barrier()\n"
    )
    (finding,) = check(case, "dp=2", "dp=1", timeout=8).findings
    assert (finding.cause, finding.details["ranks"]) == ("hung", [0, 1])
    assert {"Rank 0:", "    dist.barrier()", "Rank 1:", "    dist.recv(state['weight'], 0)"} <= {
        *finding.details["log"]
    }


def test_a_step_that_cannot_run_after_the_load_fails(check):
    report = check("planted.py", "dp=1", "tp=2", FAULT="next_step_raises")
    assert (report.verdict, causes(report), report.findings[0].details["stage"]) == ("fail", ["raised"], "next step")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("def broken(:", "SyntaxError"),
        ("del step", "defines no step(state)"),
        ("def build(mesh): return torch.nn.Linear(1, 1)", "must return a dict"),
        ("def build(mesh): return {'count': 0}\ndef step(state): pass", "holds no tensors"),
        ("def step(state): 1 / 0", "step() raised ZeroDivisionError"),
        ("def build(mesh): raise NotImplementedError", "supports none"),
        ("def build(mesh): torch.nn.Module()(1)", "build() raised NotImplementedError"),
    ],
)
def test_a_case_that_cannot_be_checked_is_inconclusive(check, tiny, more, message):
    report = check(tiny(more), "dp=1", "dp=1")
    assert report.verdict == "inconclusive" and message in report.findings[0].message, str(report)


@pytest.mark.parametrize("path", ["path", "path + '/state.pt'", "f'{path}.pt'", "path / 'state.pt'"])
def test_the_path_may_be_used_as_a_folder_a_file_or_a_string(check, tiny, path):
    save = f"def save(state, path): torch.save(state, {path})\n"
    assert check(tiny(save + f"def load(state, path): state.update(torch.load({path}))"), "dp=1", "dp=1")
    report = check(tiny(save + "def load(state, path): pass  # changed"), "dp=1", "dp=1")
    assert (causes(report), report.findings[0].details["at_fault"]) == (["not_loaded"], "load")


def test_a_save_that_fails_once_gets_no_second_chance(check, tiny, tmp_path):
    case = tiny(
        "import os\n"
        "def save(state, path):\n"
        f"    if not os.path.exists(mark := {str(tmp_path / 'mark')!r}):\n"
        "        os.mkdir(mark), os.mkdir(mark)\n"
        "    torch.save(state, f'{path}.pt')\n"
        "def load(state, path): state.update(torch.load(f'{path}.pt'))\n"
    )
    assert causes(check(case, "dp=1", "dp=1")) == ["raised"]
    assert check(case, "dp=1", "dp=1")


@pytest.mark.parametrize(("calls", "verdict"), [(0, "pass"), (1, "inconclusive")])
def test_a_case_that_cannot_load_in_the_layout_of_its_save(check, tiny, calls, verdict):
    case = tiny(
        "def build(mesh): return {'weight': torch.zeros(3), 'hidden': type('Counter', (), {'calls': 0})()}\n"
        f"def step(state): state['hidden'].calls += {calls}\n"
        "def save(state, path): pass\n"
        "def load(state, path):\n"
        "    assert torch.distributed.get_world_size() == 2\n"
        "    state['weight'].zero_()\n"
        "    state['hidden'].calls = 0\n"
    )
    report = check(case, "dp=1", "dp=2")
    assert report.verdict == verdict, str(report)
    assert "load at dp=1" in (report.findings[0].message if calls else report.not_covered[0])


def test_gradients_left_before_a_step_that_does_not_repeat_are_not_judged(check, tiny):
    case = tiny(
        "def build(mesh): return {'model': torch.nn.ParameterDict({'weight': torch.zeros(3)})}\n"
        "def step(state): torch.seed(), state['model'].weight.data.normal_()\n"
        "def save(state, path): torch.save(state['model'].state_dict(), path)\n"
        "def load(state, path):\n"
        "    state['model'].load_state_dict(torch.load(path))\n"
        "    state['model'].weight.grad = torch.ones(3)\n"
    )
    report = check(case, "dp=1", "dp=2")
    assert causes(report) == ["unchecked"] and "leaves gradients in model.weight" in report.findings[0].message


def test_a_load_alone_may_want_a_string(check, tiny):
    save = "def save(state, path): torch.save(state, f'{path}/state.pt')\n"
    assert check(tiny(save + "def load(state, path): state.update(torch.load(path + '/state.pt'))"), "dp=1", "dp=1")


@pytest.mark.parametrize(("renewed", "verdict"), [("'optimizer'", "fail"), ("'optimizer', 'warmup'", "pass")])
def test_what_holds_the_optimizer_must_be_replaced_with_it(check, tiny, renewed, verdict):
    case = tiny(
        "class Warmup:\n"
        "    def __init__(self, optimizer): self.optimizer = optimizer\n"
        "def build(mesh):\n"
        "    optimizer = torch.optim.SGD([weight := torch.zeros(3)])\n"
        "    return {'weight': weight, 'optimizer': optimizer, 'warmup': Warmup(optimizer)}\n"
        "def save(state, path): torch.save(state, path / 'state.pt')\n"
        "def load(state, path):\n"
        "    saved = torch.load(path / 'state.pt', weights_only=False)\n"
        f"    state.update({{name: saved[name] for name in ('weight', {renewed})}})\n"
    )
    report = check(case, "dp=2", "dp=1")
    assert report.verdict == verdict, str(report)
    assert [finding.keys for finding in report.findings] == [["warmup.optimizer"]] * (verdict == "fail")


@pytest.mark.parametrize(("epoch", "verdict"), [(2, "pass"), (1, "fail")])
def test_a_scheduler_may_be_made_anew_at_its_epoch(check, tiny, epoch, verdict):
    case = tiny(
        "def schedule(optimizer, last): return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.9**n, last)\n"
        "def build(mesh):\n"
        "    optimizer = torch.optim.SGD([weight := torch.zeros(3)])\n"
        "    return {'weight': weight, 'optimizer': optimizer, 'scheduler': schedule(optimizer, -1)}\n"
        "def step(state): state['scheduler'].step()\n"
        "def save(state, path): pass\n"
        "def load(state, path):\n"
        "    state['weight'].zero_()\n"
        f"    state['scheduler'] = schedule(state['optimizer'], {epoch})\n"
    )
    report = check(case, "dp=1", "dp=1")
    assert report.verdict == verdict, str(report)
    assert verdict == "pass" or any("scheduler.last_epoch" in finding.keys for finding in report.findings)


def test_a_save_in_the_background_is_waited_for(check, tiny):
    case = tiny(
        "import torch.distributed.checkpoint as dcp\n"
        "def save(state, path): return dcp.async_save(state, checkpoint_id=path)\n"
    )
    assert check(case, "dp=2", "dp=1").verdict == "pass"


def test_a_count_may_come_back_as_a_tensor(check, tiny):
    case = (
        "def build(mesh): return {'weight': torch.zeros(3), 'count': 5}\n"
        "def save(state, path): torch.save(state, path / 'state.pt')\n"
        "def load(state, path): state.update(torch.load(path / 'state.pt'), count=torch.tensor(%d))"
    )
    assert check(tiny(case % 5), "dp=1", "dp=1").verdict == "pass"
    assert causes(check(tiny(case % 6), "dp=1", "dp=1")) == ["value"]


def test_a_save_that_writes_nothing_is_to_blame(check, tiny):
    report = check(tiny("def save(state, path): pass\nload = save"), "dp=1", "dp=1")
    assert (causes(report), report.findings[0].details["at_fault"]) == (["not_loaded"], "save")


def test_the_order_of_a_set_differs_after_the_restart(check, tiny):
    case = tiny(
        "def build(mesh): return {name: torch.rand(5) for name in 'abcdefgh'}\n"
        "def step(state): pass\n"
        "def save(state, path): torch.save([state[name] for name in set(state)], path)\n"
        "def load(state, path): state.update(zip(set(state), torch.load(path)))\n"
    )
    assert causes(check(case, "dp=1", "dp=1")) == ["swapped"]


@pytest.mark.parametrize(
    "options",
    [{"save": "dp=0"}, {"load": "pp=2"}, {"save": "dp=2,dp=3"}, {"save": "dp=99,tp=99"}, {"steps": -1}, {"timeout": 0}],
)
def test_wrong_arguments_are_refused(tiny, options):
    assert causes(samerun.roundtrip(tiny(), **options)) == ["usage"]


def test_a_missing_case_is_named(tmp_path):
    status, report = cli_json("roundtrip", tmp_path / "nowhere.py")
    assert status == 2 and "nowhere.py" in report["summary"]


def test_nothing_is_left_behind(tiny, tmp_path, monkeypatch):
    case = tiny("import subprocess\nsubprocess.Popen(['sleep', '600'], start_new_session=True)\nprint('noise')")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    with nothing_left(patience=0):
        report = samerun.roundtrip(case, save="dp=1", load="dp=2")
    assert report.verdict == "pass" and report.cells[0]["load"] == "dp=2"
    assert not list(scratch.iterdir())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["case.py", "scratch"]


@pytest.mark.slow
def test_the_command_prints_one_json_object_and_the_matrix(tiny):
    case = tiny("print('noise')\ndef save(state, path): pass\nload = save")
    status, report = cli_json("roundtrip", case, "--save", "dp=1", "--load", "dp=1", "--load", "dp=2,tp=1")
    assert (status, report["loads"], report["findings"][0]["keys"]) == (1, ["dp=1", "dp=2"], ["weight"])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_the_command(tiny, tmp_path, number):
    case = tiny(f"import time\ndef save(state, path):\n    open({str(tmp_path / 'in')!r}, 'w')\n    time.sleep(3600)")
    command = [sys.executable, "-m", "samerun", "roundtrip", case, "--save", "dp=2"]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with nothing_left(), subprocess.Popen(command, env=environment) as process:
        while not (tmp_path / "in").exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(number)
    assert process.returncode in (130, -signal.SIGKILL)
