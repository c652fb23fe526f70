import subprocess
import sys

import numpy as np

import samerun
from benchmarks.scale import write_dcp, write_safetensors
from samerun.core.reader import units
from tests.faults import failing_io


def test_more_files_than_may_be_open_at_once(tmp_path):
    sharded = write_dcp(tmp_path / "sharded", 400, ["weight"])
    rows = np.arange(400, dtype="f4").repeat(16)
    whole = write_safetensors(tmp_path / "whole.safetensors", {"weight": [400, 16]}, rows)
    for arguments in (["diff", sharded, whole], ["seal", sharded], ["verify", sharded]):
        command = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", sys.executable, "-m", "samerun", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_tiny_pieces_take_one_read_for_each_file_and_a_flip_in_one_is_found(tmp_path):
    keys, ranks = [f"w{i}" for i in range(200)], 40
    sharded = write_dcp(tmp_path / "sharded", ranks, keys)
    rows = np.tile(np.arange(ranks, dtype="f4").repeat(16), len(keys))
    whole = write_safetensors(tmp_path / "whole.safetensors", {key: [ranks, 16] for key in keys}, rows)
    with failing_io(tmp_path, nth=0) as calls:  # only counts them
        assert samerun.diff(sharded, whole).verdict == "pass"
    assert ranks <= calls.names.count("preadv") < 2 * ranks
    rows.view("u4")[(150 * ranks + 33) * 16 + 5] ^= 1 << 22
    write_safetensors(whole, {key: [ranks, 16] for key in keys}, rows)
    [finding] = samerun.diff(sharded, whole).findings
    assert (finding.cause, finding.keys) == ("bitflip", ["w150"]) and "[33, 5]" in finding.message


def test_a_work_unit_is_bounded_by_its_pieces_too(tmp_path):
    tensors = samerun.open_checkpoint(write_dcp(tmp_path / "sharded", 64, [f"w{i}" for i in range(200)])).tensors
    assert [len(unit) for unit in units(tensors, lambda tensor: [tensor])] == [128, 72]
