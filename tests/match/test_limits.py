"""Hostile map files and quantized weights get a quick, clear refusal."""

import subprocess
import sys

import pytest

from tests.match.hostile import HOSTILE
from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("name", HOSTILE)
def test_a_refusal_within_one_gigabyte_and_ten_seconds(name):
    done = subprocess.run([sys.executable, "-m", "tests.match.hostile", name], capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, HOSTILE[name][1] in done.stdout) == (0, True), done.stdout + done.stderr
