"""What the probe adds to the wall time of a GPU step of a transformer with 290 parameter tensors."""

import os
import statistics
import subprocess
import sys
import time

import torch
from torch import nn

from benchmarks.common import heading, row, scratch
from samerun.probe.plan import Plan

WIDTH, LAYERS, BATCH, WARM_UP, STEPS = 512, 24, (16, 512), 3, 20


def train():
    """Prints the median seconds in a step."""
    layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, batch_first=True)
    encoder = nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)
    model = nn.Sequential(encoder, nn.Linear(WIDTH, 1)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    times = []
    for _ in range(WARM_UP + STEPS):
        started = time.perf_counter()
        optimizer.zero_grad()
        model(torch.randn(*BATCH, WIDTH, device="cuda")).square().mean().backward()
        optimizer.step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    print(statistics.median(times[WARM_UP:]))


def step_seconds(variables):
    job = [sys.executable, "-c", "from benchmarks.gpu import train; train()"]
    return float(subprocess.check_output(job, env=os.environ | variables))


def main():
    if not torch.cuda.is_available():
        print("The probe's cost on a GPU is not measured: PyTorch sees no CUDA GPU.")
        return
    heading(f"The probe, on {torch.cuda.get_device_name()}")
    plain = step_seconds({})
    with scratch() as folder:
        added = step_seconds(Plan(trace=folder).environment(os.environ)) - plain
    row("added to a step", f"{added / plain:.1%} ({added * 1e3:.0f} of {plain * 1e3:.0f} ms)", "at most 5%")


if __name__ == "__main__":
    main()
