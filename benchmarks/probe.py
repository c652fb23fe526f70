"""What the probe adds to a CPU step of a 25M-parameter transformer, and how long `resume` takes on a short job.

Whole steps vary by more than the probe costs, so the time inside the probe is measured within the same steps.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import SAMERUN, heading, in_turn, row, scratch
from samerun.probe.plan import Plan

TOKENS, WARM_UP, STEPS, CLOSE = 256, 2, 10, 3


def train():
    """Runs under the probe. Prints the median seconds in a step, and in the probe's hooks."""
    import torch
    from torch import nn

    spent = [0.0]

    def timed(hook):
        def call(*args, **kwargs):
            started = time.thread_time()
            result = hook(*args, **kwargs)
            spent[0] += time.thread_time() - started
            return result

        return call

    modules, optimizers = nn.modules.module, sys.modules["torch.optim.optimizer"]
    for hooks in (
        modules._global_forward_pre_hooks,
        modules._global_forward_hooks,
        optimizers._global_optimizer_pre_hooks,
        optimizers._global_optimizer_post_hooks,
    ):
        hooks.update({key: timed(hook) for key, hook in hooks.items()})
    recorder = sys.modules["_samerun_probe.torch.recorder"].TorchRecorder
    recorder.backward, recorder.after_backward = timed(recorder.backward), timed(recorder.after_backward)

    layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(layer, 8, enable_nested_tensor=False), nn.Linear(512, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    times = []
    for _ in range(WARM_UP + STEPS):
        spent[0], started = 0.0, time.thread_time()
        optimizer.zero_grad()
        model(torch.randn(2, TOKENS // 2, 512)).square().mean().backward()
        optimizer.step()
        times.append((time.thread_time() - started - spent[0], spent[0]))
    parts = (times[WARM_UP:-CLOSE], times[-CLOSE:])
    print(json.dumps([[statistics.median(column) for column in zip(*part, strict=True)] for part in parts]))


def probe_cost():
    heading(f"The probe, on a transformer of 25M parameters with AdamW, {TOKENS} tokens a step, one thread")
    for label, env, target in (("compiled code", {}, "5%"), ("torch alone", {"SAMERUN_PROBE_PURE": "1"}, "25%")):
        with scratch() as folder:
            plan = Plan(trace=folder, in_full_from=WARM_UP + STEPS - CLOSE + 1)
            job = [sys.executable, "-c", "from benchmarks.probe import train; train()"]
            variables = os.environ | plan.environment(os.environ) | env | {"OMP_NUM_THREADS": "1"}
            done = subprocess.run(job, env=variables, stdout=subprocess.PIPE, check=True)
            written = sum(file.stat().st_size for file in Path(folder).iterdir()) / (WARM_UP + STEPS)
        usual, close = (
            f"{probe / step:.1%} ({probe * 1e3:.0f} of {step * 1e3:.0f} ms)" for step, probe in json.loads(done.stdout)
        )
        row(f"added to a step, with {label}", usual, f"at most {target}")
        row("the same, in the few steps on either side of a kill", close)
    row("trace per step", f"{written / 1e3:.0f} kB")


def resume_time():
    heading("resume on examples/resume/train.py, in plain runs of that job")
    os.environ["OMP_NUM_THREADS"] = "1"
    job = [sys.executable, Path(__file__).parent.parent / "examples/resume/train.py", "--out"]
    checks = (
        ("a pass", [], ["--fixed"], 0, "at most 4.3"),
        ("a pass, with --jobs 2", ["--jobs", "2"], ["--fixed"], 0, "at most 3.5"),
        ("a failure with two causes, confirmed", [], [], 1, "at most 8"),
        ("the same, with --no-confirm", ["--no-confirm"], [], 1, ""),
    )
    commands = [([*SAMERUN, "resume", *ours, "--", *job, "{out}", *its], status) for _, ours, its, status, _ in checks]
    with scratch() as folder:
        plain, *costs = in_turn(
            ([*job, folder, "--fixed"], 0),
            *commands,
            repeats=3,
            before=lambda: Path(folder, "last.pt").unlink(missing_ok=True),
        )
    row("one plain run", f"{plain.seconds:.1f} s")
    for (label, *_, target), cost in zip(checks, costs, strict=True):
        row(label, f"{cost.seconds / plain.seconds:.1f}", target)


def main():
    probe_cost()
    resume_time()


if __name__ == "__main__":
    main()
