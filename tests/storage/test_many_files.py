import subprocess
import sys

import numpy as np

from benchmarks.scale import write_dcp, write_safetensors


def test_more_files_than_may_be_open_at_once(tmp_path):
    sharded = write_dcp(tmp_path / "sharded", 400, ["weight"])
    rows = np.arange(400, dtype="f4").repeat(16)
    whole = write_safetensors(tmp_path / "whole.safetensors", {"weight": [400, 16]}, rows)
    for arguments in (["diff", sharded, whole], ["seal", sharded], ["verify", sharded]):
        command = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", sys.executable, "-m", "samerun", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
