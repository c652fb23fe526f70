"""What ranks and training code do on a GPU, with stand-ins on the CPU."""

import importlib.metadata
import os
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode

import samerun
from samerun.launch.ranks import Launcher, gpus
from samerun.probe.torch_version import refusal
from samerun.roundtrip.ranks import dcp
from samerun.roundtrip.ranks.walk import Walk
from samerun.torch import sums
from samerun.traces.reader import read_trace
from tests.support import cli


def test_every_gpus_random_state_comes_back_before_cuda_has_started(pretend_gpus):
    generators = pretend_gpus(current=1)
    torch.cuda.init()
    for seed, generator in enumerate(generators):
        generator.manual_seed(seed)
    saved = samerun.torch.get_rng_state()

    generators = pretend_gpus(current=1)
    torch.cuda.manual_seed_all(99)
    samerun.torch.set_rng_state(saved)
    torch.cuda.init()
    assert [generator.initial_seed() for generator in generators] == [0, 1]


@pytest.mark.parametrize(("needed", "device"), [(2, "cuda"), (3, "cpu")])
def test_counting_gpus_under_mig_leaves_the_host_able_to_fork(pretend_gpus, monkeypatch, needed, device):
    pretend_gpus()
    runtime_started_in = []
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_cached_device_count", None)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: runtime_started_in.append(os.getpid()) or 2)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: os.getppid() in runtime_started_in)
    mig = {"CUDA_VISIBLE_DEVICES": "MIG-1a,MIG-2b"}

    assert gpus.device_for(SimpleNamespace(backend="auto", gpus_needed=needed, environment=mig)) == device
    assert not gpus.forks_lose_cuda()

    monkeypatch.setenv(*mig.popitem())
    torch.cuda.device_count()  # as a library may when it is imported
    assert gpus.forks_lose_cuda()


@pytest.mark.parametrize(
    ("backends", "bound", "held", "expected"),
    [
        ("cuda:nccl", None, "cuda:3", "cuda:3"),
        ("cuda:nccl", torch.device("cuda:2"), "cpu", "cuda:2"),
        ("cuda:nccl", None, "cpu", "cuda"),
        ("cpu:gloo,cuda:nccl", None, "cuda:3", "cpu"),
    ],
)
def test_the_fingerprint_is_reduced_on_the_ranks_own_gpu(monkeypatch, backends, bound, held, expected):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends)
    with FakeTensorMode():
        tensors = [torch.empty(1), torch.empty(1, device=held)]
    assert sums._collective_device(SimpleNamespace(bound_device_id=bound), tensors) == torch.device(expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("device_at_save", "expected"), [("cpu", "meta"), ("cuda", "cpu")])
def test_a_tensor_that_step_made_is_loaded_onto_the_ranks_device_if_it_lay_there(tmp_path, device_at_save, expected):
    trained, fresh = {"average": torch.ones(3), "history": [torch.ones(2)]}, {"average": None, "history": []}
    dcp.save(trained, tmp_path, Walk(trained, set(trained), {}), {}, "rank0", device_at_save)
    dcp.load(fresh, tmp_path, Walk(fresh, set(fresh), {}), "rank0", "meta")
    assert (fresh["average"].device.type, fresh["history"][0].device.type) == (expected, expected)
    assert fresh.keys() == trained.keys()


@pytest.mark.parametrize(("version", "refused"), [("2.5.1+cu124", True), ("2.6.0a0+git1", False), ("2.10.0", False)])
def test_the_oldest_torch_is_2_6(version, refused):
    assert bool(refusal(version)) == refused


def test_an_older_torch_is_refused_by_ranks_the_library_and_the_probe(monkeypatch, tmp_path):
    reason = "needs PyTorch 2.6 or later, and this is 2.5.1"
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "2.5.1")
    monkeypatch.setattr(torch, "__version__", "2.5.1")
    with pytest.raises(samerun.SamerunError, match=reason):
        Launcher()
    with pytest.raises(samerun.SamerunError, match=reason):
        samerun.torch.fingerprint({})

    (tmp_path / "torch.py").write_text("__version__, save = '2.5.1', print")
    (tmp_path / "train.py").write_text("import torch")
    cli("run", "--no-deterministic", "--record", tmp_path / "trace", "--", sys.executable, tmp_path / "train.py")
    assert read_trace(tmp_path / "trace").errors == [f"samerun {reason}"]
