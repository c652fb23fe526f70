"""What the probe adds to a CPU step of a 25M-parameter transformer.

Whole steps vary by more than the probe costs, so the time inside the probe is measured within the same steps.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import heading, row, scratch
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
    recorder = sys.modules["_samerun_probe.torch.recorder"].Recorder
    recorder.backward = timed(recorder.backward)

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


def main():
    heading(f"The probe, on a transformer of 25M parameters with AdamW, {TOKENS} tokens a step, one thread")
    for label, env, target in (("compiled code", {}, "5%"), ("torch alone", {"SAMERUN_PROBE_PURE": "1"}, "25%")):
        with scratch() as folder:
            plan = Plan(trace=folder, closely=WARM_UP + STEPS - CLOSE + 1)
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


if __name__ == "__main__":
    main()
