import subprocess
import sys

import pytest

import samerun
from tests.support import ROOT


@pytest.mark.slow
def test_a_real_t5_fails_for_the_right_reasons(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples" / "gate" / "demo.py", tmp_path], check=True)
    for name, expected in {"healthy": [], "wrong-lr": ["loss"], "slow-loader": ["speed"]}.items():
        report = samerun.gate(tmp_path / "baseline.json", tmp_path / name)
        assert [finding.cause for finding in report.findings if finding.severity == "error"] == expected
