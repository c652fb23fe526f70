import json
import subprocess
import sys

import samerun
from tests.support import ROOT, causes


def test_four_ranks_all_stop_at_damage_that_one_reads(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.seal.ranks", tmp_path], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for rank in range(4):
        for name, outcome in json.loads((tmp_path / f"{rank}.json").read_text()).items():
            assert outcome["healthy"] is outcome["weights"] is True
            [(failed, message)] = outcome["damaged"].items()
            assert failed == "2" and f"{name}/__2_0.distcp" in message and "in optim.m" in message
            if name == "rank-local":
                assert "no piece holds" in outcome["resharded"]
            else:
                assert outcome["resharded"] is True
    assert samerun.verify(tmp_path / "async", require_seal=True)
    for name in ("sealed", "rank-local"):
        report = samerun.verify(tmp_path / name, require_seal=True)
        assert causes(report) == ["corrupt"] and "optim.m[6:9, 0:8]" in report.findings[0].message
