"""The probe's paths for a GPU, with stand-ins on the CPU."""

import os
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import samerun
from samerun.probe import digest
from samerun.probe.torch import device_digest, random_state, tensor_summary
from samerun.probe.torch.graphs import UNSEEN_UPDATES
from samerun.traces.reader import read_trace
from tests.support import cli

HERE = Path(__file__).parent

SCRATCH_JOB = """\
import os, torch
torch.manual_seed(0)

@torch.library.custom_op("test::with_scratch", mutates_args=())
def with_scratch(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.clone(), torch.tensor([float(os.getpid())])

lstm, unseeded = torch.nn.LSTM(7, 9), torch.Generator()
unseeded.seed()
optimizer = torch.optim.SGD(lstm.parameters(), 0.1)
for _ in range(2):
    x, scratch = with_scratch(torch.randn(3, 5, 7))
    y = lstm(x)[0]
    y = y + {}
    y.square().mean().backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu") / "trace"
    done = cli("run", "--record", folder, "--", sys.executable, HERE / "stand_in_job.py")
    assert done.returncode == 0, done.stderr
    return folder


def test_the_calls_for_all_gpus_are_seen_even_before_cuda_starts(recorded):
    first = read_trace(recorded).ranks[0][0]
    events = [(event.event, event.stream, event.state) for event in first.events if event.stream.startswith("cuda")]
    states = [(stream, first.rng[stream]) for stream in ("cuda", "cuda:1")]
    assert events == [(event, *state) for event in ("restore", "capture") for state in states]


def test_a_draw_on_another_gpu_is_seen(recorded):
    first, second, *_ = read_trace(recorded).ranks[0]
    assert first.rng["cuda"] == second.rng["cuda"]
    assert first.rng["cuda:1"] != second.rng["cuda:1"]


def test_nothing_is_read_during_a_capture_and_its_replays_are_never_a_pass(recorded):
    trace = read_trace(recorded)
    assert [(len(update.calls), update.backwards) for update in trace.ranks[0]] == [(1, 1)] * 3
    assert trace.errors == [UNSEEN_UPDATES]
    assert samerun.diff(recorded, recorded).verdict == "inconclusive"


def test_our_seed_does_not_undo_a_restore_made_before_cuda_starts(pretend_gpus):
    generators = pretend_gpus()
    with samerun.deterministic(3):
        torch.cuda.set_rng_state(torch.Generator().manual_seed(8).get_state())
        torch.cuda.init()
        assert [generator.initial_seed() for generator in generators] == [8, 3]


def test_a_later_torch_needs_no_cublas_variable(pretend_gpus, monkeypatch):
    generators = pretend_gpus()
    torch.cuda.init()
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.10.0+cu128"))
    with samerun.deterministic(3):
        assert generators[1].initial_seed() == 3


def test_the_current_gpu_is_the_stream_cuda(pretend_gpus):
    generators = pretend_gpus(current=1)
    assert "cuda" not in random_state.global_generators()
    torch.cuda.init()
    found = random_state.global_generators()
    assert (found["cuda:0"], found["cuda"]) == generators


@pytest.mark.slow
@pytest.mark.parametrize(("term", "line"), [("torch.randn(y.shape, generator=unseeded)", 14), ("scratch[0]", 12)])
def test_a_side_output_is_blamed_only_if_the_job_uses_it(tmp_path, term, line):
    (script := tmp_path / "train.py").write_text(SCRATCH_JOB.format(term))
    report = samerun.repeat([sys.executable, str(script)])
    assert report.verdict == "fail"
    assert f"train.py:{line}" in report.findings[0].message


def test_a_forked_worker_leaves_its_parents_device_tensors_alone():
    # Like a GPU's in a forked process, a meta tensor cannot be brought to the host.
    tensor_summary._defer(tensor_summary._SummaryBatch([torch.empty(9, device="meta")], False, True, 8))
    if not (child := os.fork()):
        status = 1
        try:
            tensor_summary.settle()
            status = 0 if tensor_summary._pending[os.getppid()].batches else 2
        finally:
            os._exit(status)
    status = os.waitpid(child, 0)[1]
    with pytest.raises(NotImplementedError):
        tensor_summary.settle()
    assert status == 0


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops[str(op)] += not op.is_view
        return op(*args, **(kwargs or {}))


def test_many_tensors_take_no_more_ops_than_few():
    def ops(count):
        flats = [torch.empty(size, device="meta") for size in (1, 768, 768 * 5) * count]
        with Launches() as launches:
            tensor_summary._SummaryBatch(flats, True, True, 8)
        return launches.ops.total()

    ops(1)  # the keys are copied to a device once
    assert ops(100) == ops(1) <= 12


def test_summaries_taken_together_equal_those_of_compiled_code(monkeypatch):
    values = torch.randn(200_000, generator=torch.Generator().manual_seed(0))
    sizes = (1, 2, 3, 4095, 4096, 4097, 65536, 65537, 5, 199_999, 8192)
    dtypes = (torch.float32, torch.bfloat16, torch.int8, torch.float64)
    tensors = {(size, dtype): values.to(dtype)[1 : size + 1] for size in sizes for dtype in dtypes}

    def texts():
        return [(key, str(made)) for key, made in tensor_summary.summaries_of(tensors, norm=True).items()]

    compiled = texts()
    monkeypatch.setattr(digest, "compiled", None)
    assert texts() == compiled
    monkeypatch.setattr(device_digest, "_CPU_BLOCKS", device_digest._DEVICE_BLOCKS)
    assert texts() == compiled


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this PyTorch has no float4")
@pytest.mark.parametrize("compiled", [digest.compiled, None], ids=["compiled", "torch"])
def test_float4_is_summarised_as_its_bytes(compiled, monkeypatch):
    monkeypatch.setattr(digest, "compiled", compiled)
    raw = torch.arange(24, dtype=torch.uint8).view(4, 6)
    packed = tensor_summary.summarise(raw.view(torch.float4_e2m1fn_x2).T, norm=True)
    assert str(packed) == str(tensor_summary.summarise(raw.T))
