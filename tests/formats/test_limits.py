"""Past a limit comes a quick, clear refusal; just inside real use, none."""

import pickle
import subprocess
import sys

import pytest

from samerun import open_checkpoint
from tests.formats.hostile import QUICK, SLOW, beside_a_tensor, laughs, store_for
from tests.formats.support import refusal, values_of
from tests.support import ROOT


@pytest.mark.parametrize("name", QUICK)
def test_a_quick_refusal(name):
    make, words = QUICK[name]
    refusal(store_for(make()), words)


@pytest.mark.parametrize(
    "name", [name if name == "shared long string" else pytest.param(name, marks=pytest.mark.slow) for name in SLOW]
)
def test_a_refusal_within_one_gigabyte_and_ten_seconds(name):
    done = subprocess.run(
        [sys.executable, "-m", "tests.formats.hostile", name], capture_output=True, text=True, cwd=ROOT
    )
    assert (done.returncode, SLOW[name][1] in done.stdout) == (0, True), done.stdout + done.stderr


def test_yaml_merges_do_not_multiply():
    assert values_of(store_for(beside_a_tensor("a.yaml", laughs(merge=True))))["a.a60.x"] == 1


def test_a_cycle_is_described():
    state = {"inner": []}
    state["inner"].append(state)
    assert repr(values_of(store_for({"a.pkl": pickle.dumps(state)}))["inner.0"]) == "<the object 2 levels up>"


def test_deep_and_long_states_of_real_size():
    state = {"order": list(range(150_000))}
    for _ in range(150):
        state = {"_modules": state}
    [value] = open_checkpoint(state).values
    assert value.value.endswith("149999]")
