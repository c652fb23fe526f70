import io
import json
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import samerun
from samerun.probe.determinism import conflicts, environment
from samerun.torch import get_rng_state, set_rng_state
from tests.support import cli

REPORT = """
import json, os, random, sys, numpy, torch
flags = [torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic]
print(json.dumps([random.random(), numpy.random.rand(), torch.rand(1).item(), flags, os.environ["PYTHONHASHSEED"]]))
"""


@pytest.fixture(autouse=True)
def nothing_set(monkeypatch):
    for name in environment(0, {}):
        monkeypatch.delenv(name, raising=False)


def draws():
    return [random.random(), np.random.rand(), torch.rand(1).item()]


def test_run_and_the_library_give_the_same_numbers():
    with samerun.deterministic(5):
        expected = draws()
    done = cli("run", "--seed", 5, "--", sys.executable, "-c", REPORT)
    assert json.loads(done.stdout) == [*expected, [True, True], "5"]


def test_the_context_manager_restores_everything():
    def everything():
        switches = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic
        return dict(os.environ), switches, random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    before = everything()
    with samerun.deterministic(1):
        draws()
        assert torch.are_deterministic_algorithms_enabled()
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    assert everything() == before


def test_before_torch_2_10_it_is_too_late_once_cuda_has_started(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cu128"))
    with pytest.raises(RuntimeError, match="CUDA has already started"):
        samerun.deterministic()


def test_run_keeps_the_users_values_and_warns():
    env = os.environ | {"CUBLAS_WORKSPACE_CONFIG": ":0:0", "OMP_NUM_THREADS": "3", "XLA_FLAGS": "--own"}
    done = cli("run", "--", "sh", "-c", "echo $CUBLAS_WORKSPACE_CONFIG $MKL_NUM_THREADS $XLA_FLAGS; exit 7", env=env)
    assert (done.returncode, done.stdout) == (7, ":0:0 3 --own --xla_gpu_deterministic_ops=true\n")
    assert "CUBLAS_WORKSPACE_CONFIG=:0:0 is kept" in done.stderr


@pytest.mark.parametrize(
    ("value", "warned"), [("ring,CollnetChain", False), ("^Tree,NVLS", False), ("Ring,NVLS", True), ("^Ring", True)]
)
def test_nccl_takes_a_list_of_algorithms(value, warned):
    assert bool(conflicts({"NCCL_ALGO": value})) == warned


def test_run_passes_on_signals():
    script = "trap 'exit 42' TERM; echo ready; while :; do sleep 0.05; done"
    with subprocess.Popen([sys.executable, "-m", "samerun", "run", "sh", "-c", script], stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGTERM)
    assert job.returncode == 42


def test_run_says_when_the_command_cannot_start():
    done = cli("run", "--", "no-such-program", env=os.environ | {"SAMERUN_DEBUG": ""})
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "no-such-program: cannot be started" in done.stderr


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.theirs = True")
    script = "import sys; print(sys.theirs, '_samerun_probe' in sys.modules, 'samerun' in sys.modules)"
    done = cli("run", "--", sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.stdout == "True True False\n"


def test_random_state_survives_a_safe_load():
    generator, file = torch.Generator(), io.BytesIO()
    np.random.normal()  # it keeps the second of each pair
    torch.save(get_rng_state(data=generator), file)
    expected = [*draws(), np.random.normal(), torch.rand(1, generator=generator).item()]
    file.seek(0)
    state = torch.load(file, weights_only=True)
    set_rng_state(state, data=generator)
    assert [*draws(), np.random.normal(), torch.rand(1, generator=generator).item()] == expected
    with pytest.raises(ValueError, match="saved by 2 ranks"):
        set_rng_state(state | {"rank1": state["rank0"]})
