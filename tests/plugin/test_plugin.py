import importlib.metadata
import json

import pytest

MODE = """
import json, os, random
import numpy as np, pytest, torch

@pytest.fixture(scope="module")
def wide():
    return torch.rand(3)

@pytest.mark.parametrize("name", ["a", "b"])
def test_draws(name, wide):
    assert torch.are_deterministic_algorithms_enabled()
    with open("draws", "a") as file:
        print(json.dumps([name, torch.rand(1).item(), np.random.rand(), random.random()]), file=file)

@pytest.mark.nondeterministic
def test_opted_out():
    assert not torch.are_deterministic_algorithms_enabled()
    assert random.getstate() == STATE

STATE = random.getstate()
"""

BASELINE = """
import os

def test_curve(samerun_baseline):
    shift = float(open("shift").read())
    samerun_baseline({"loss": [[step, 5 / step**0.5 + shift] for step in range(1, 41)]})
"""


def test_the_plugin_is_installed_with_the_package():
    (point,) = importlib.metadata.distribution("samerun").entry_points.select(group="pytest11")
    assert point.value == "_samerun_pytest"


def test_a_suite_that_does_not_use_it_imports_nothing(suite):
    test = "import sys\ndef test_it():\n    assert not {'samerun', 'numpy', 'torch'} & set(sys.modules)"
    assert suite(test_it=test).outcomes == {"test_it": "passed"}


def test_deterministic_mode_gives_each_test_its_own_seed_in_any_order(suite, tmp_path):
    early = "import os\nassert os.environ['CUBLAS_WORKSPACE_CONFIG']"
    run = suite("--samerun-deterministic", conftest=early, test_it=MODE)
    assert list(run.outcomes.values()) == ["passed"] * 3, run.output
    assert suite("-k", "draws and b]", **{"pytest.ini": "[pytest]\nsamerun_deterministic = true"}).status == 0
    assert suite("-k", "draws and b]", "--samerun-deterministic", "-o", "samerun_seed=1").status == 0
    a, b, b_alone, b_reseeded = map(json.loads, (tmp_path / "draws").read_text().splitlines())
    assert b == b_alone != b_reseeded and all(x != y for x, y in zip(a, b, strict=True))


@pytest.mark.parametrize("wrong", ["--samerun-deterministic -o samerun_seed=many", "--samerun-update --samerun-add"])
def test_wrong_options_are_refused(suite, wrong):
    run = suite(*wrong.split())
    assert run.status == pytest.ExitCode.USAGE_ERROR and "ERROR: " in run.output and "samerun" in run.output


def test_a_baseline_is_recorded_only_on_request_and_then_holds(suite, tmp_path):
    def run(shift, *arguments):
        (tmp_path / "shift").write_text(str(shift))
        return suite(*arguments, test_it=BASELINE)

    file = tmp_path / "baselines" / "test_it" / "test_curve.json"
    assert "--samerun-update" in run(0).texts["test_curve"] and not file.exists()
    assert run(0, "--samerun-update").status == 0
    recorded = file.read_bytes()
    assert run(0).status == 0
    worse = run(0.001)
    assert worse.status == 1 and "FAIL" in worse.texts["test_curve"] and file.read_bytes() == recorded
    assert "samerun/" not in worse.texts["test_curve"].replace(str(tmp_path), "")
    assert run(0.001, "--samerun-add").status == 0
    assert len(json.loads(file.read_text())["runs"]) == 2
    assert run(0.0005).status == 0


def test_each_run_of_a_test_has_a_baseline_of_its_own(suite, tmp_path):
    test = """
    import os, pytest

    def curve(shift=0.0):
        return {"loss": [[step, 5 / step**0.5 + shift] for step in range(1, 41)]}

    SHIFT = 0.001 * os.path.exists("baselines")

    def test_named(samerun_baseline):
        samerun_baseline(curve(1), name="a/b")
        samerun_baseline(curve(2), name="a:b")

    def test_twice(samerun_baseline):
        samerun_baseline(curve())
        samerun_baseline(curve())

    def test_no_points(samerun_baseline):
        samerun_baseline({"loss": []})

    @pytest.mark.parametrize("atol", [0.01, 0.0001])
    def test_within(samerun_baseline, atol):
        samerun_baseline(curve(SHIFT), atol=atol if SHIFT else 1)
    """

    def failed(*arguments):
        return [name for name, outcome in suite(*arguments, test_it=test).outcomes.items() if outcome != "passed"]

    assert failed("--samerun-update") == ["test_twice", "test_no_points"]
    assert failed() == ["test_no_points", "test_within[0.0001]"]


def test_a_failed_assertion_shows_the_report_and_the_tests_own_line(suite):
    test = """
    import numpy as np
    from samerun.testing import assert_same

    def test_it():
        assert_same({"w": np.arange(9.0)}, {"w": 2 * np.arange(9.0)})
    """
    text = suite(test_it=test).texts["test_it"]
    assert "FAIL" in text and "scaled" in text and ">       assert_same(" in text
    assert "assertions.py" not in text and "\x1b" not in text
