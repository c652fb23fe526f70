"""`make test-gpu`: the checks on a real GPU. `make test-slow` also runs them on the CPU, which tests the tests."""

import sys
from pathlib import Path

import pytest
import torch

import samerun
from samerun.probe.torch import tensor_summary
from samerun.probe.torch.graphs import UNSEEN_UPDATES
from samerun.traces import summaries
from tests.locate.support import command, errors
from tests.support import causes

HERE = Path(__file__).parent
GPUS = torch.cuda.device_count()

pytestmark = pytest.mark.slow
needs_gpu = pytest.mark.skipif(not GPUS, reason="PyTorch sees no CUDA GPU")


@pytest.fixture(params=[pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu]), "cpu"])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return request.param


def job(device, *switches):
    return [sys.executable, str(HERE / "job.py"), device, "{out}", *switches]


def mixed_tensors(device):
    generator = torch.Generator().manual_seed(0)
    dtypes = (torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.float8_e4m3fn)
    values = {size: torch.randn(size, generator=generator) * 9 for size in (1, 3, 4097, 20_000_000)}
    return {f"{dtype}[{size}]": each.to(dtype).to(device) for size, each in values.items() for dtype in dtypes}


def test_a_sound_job_resumes(device):
    report = samerun.resume(job(device), deterministic=True, after=[2])
    assert report.verdict == "pass", str(report)


def test_lost_random_state_is_named(device):
    report = samerun.resume(job(device, "lose-rng"), deterministic=True, after=[2])
    assert (report.verdict, causes(report)[0]) == ("fail", "rng"), str(report)


def test_a_seeded_job_repeats(device):
    report = samerun.repeat(job(device), deterministic=True)
    assert report.verdict == "pass", str(report)


def test_the_unseeded_line_is_named_and_no_scratch_output(device):
    first = samerun.repeat(job(device, "unseeded"), deterministic=True, steps=2).findings[0]
    assert first.cause == "rng"
    assert "the unseeded line" in (HERE / "job.py").read_text().splitlines()[first.details["line"] - 1]


@pytest.mark.gpu
@needs_gpu
def test_a_captured_step_does_not_crash_and_is_no_pass():
    report = samerun.repeat(job("cuda", "graph"))
    assert report.verdict == "inconclusive"
    assert any(UNSEEN_UPDATES in finding.message for finding in report.findings), str(report)


@pytest.mark.parametrize(("fault", "verdict"), [("", "pass"), ("only the model is saved", "fail")])
def test_roundtrip(device, monkeypatch, fault, verdict):
    monkeypatch.setenv("FAULT", fault)
    layouts = ["dp=1"] if fault or (device == "cuda" and GPUS < 2) else ["dp=1", "dp=2"]
    report = samerun.roundtrip(HERE / "case.py", save=layouts, load=layouts)
    assert (report.verdict, report.details["device"]) == (verdict, device), str(report)


def test_the_fingerprint_is_that_of_the_checkpoint(device, tmp_path):
    state = mixed_tensors(device)
    torch.save(state, tmp_path / "state.pt")
    assert samerun.torch.fingerprint(state) == samerun.show(tmp_path / "state.pt", fingerprint=True).fingerprint


@pytest.mark.gpu
@pytest.mark.skipif(GPUS < 2, reason="PyTorch sees fewer than two CUDA GPUs")
@pytest.mark.ranks(2, backend=None)
def test_replicas_are_checked_over_nccl_without_set_device():
    torch.distributed.init_process_group("nccl")
    rank = torch.distributed.get_rank()
    state = {"same": torch.ones(3, device=f"cuda:{rank}"), "own": torch.full((3,), rank, device=f"cuda:{rank}")}
    assert [finding.keys for finding in samerun.torch.check_replicas(state).findings] == [["own"]]


def test_summaries_are_those_of_the_cpu(device):
    ours, theirs = (tensor_summary.summaries_of(mixed_tensors(each), norm=True) for each in (device, "cpu"))
    tensor_summary.settle()
    for key in theirs:
        a, b = summaries.parse(str(ours[key])), summaries.parse(str(theirs[key]))
        assert (a.digest, a.samples) == (b.digest, b.samples)
        assert a.norm == pytest.approx(b.norm, rel=0.01)


@pytest.mark.gpu
@needs_gpu
def test_summaries_take_few_launches_and_never_wait():
    weights = {index: torch.randn(768, 64, device="cuda") for index in range(290)}
    tensor_summary.summaries_of(weights)  # the first call copies a table to the GPU
    with torch.profiler.profile() as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            tensor_summary.summaries_of(weights, norm=True)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    tensor_summary.settle()
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert 0 < len(kernels) < 100


@pytest.mark.parametrize(
    ("change", "module"), [("sdpa accumulated autocast fused", None), ("attention_scale", "model.layers.1.self_attn")]
)
def test_locate(device, change, module):
    report = samerun.locate(command(f"decoder --device={device}"), command(f"decoder {change} --device={device}"))
    assert report.verdict == ("fail" if module else "pass"), str(report)
    assert errors(report) == [("forward", module)] * bool(module)
