"""Each job is run as `python JOB.py OUT [SWITCH ...]`. A switch plants a fault, or picks another healthy way."""

import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

OUT = Path(sys.argv[1])
SWITCHES = set(sys.argv[2:])


def on(switch):
    return switch in SWITCHES


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def examples(count):
    generator = torch.Generator().manual_seed(7)
    inputs = torch.randn(count, 6, generator=generator)
    return inputs, torch.tanh(inputs @ torch.randn(6, 2, generator=generator))


def random_state():
    return {"torch": torch.get_rng_state(), "numpy": np.random.get_state(), "python": random.getstate()}


def restore_random_state(state):
    if not on("lose-torch-rng"):
        torch.set_rng_state(state["torch"])
    if not on("lose-numpy-rng"):
        np.random.set_state(state["numpy"])
    if not on("lose-python-rng"):
        random.setstate(state["python"])


def save(state, path):
    if on("not-atomic"):
        torch.save(state, path)
    else:
        torch.save(state, f"{path}.tmp")
        os.replace(f"{path}.tmp", path)


def load(path):
    return torch.load(path, weights_only=False)


def noisy(tensor):
    """With the switch `noise`, as a GPU's atomic additions would: each element moves by at most its last bit."""
    if not on("noise"):
        return tensor
    signs = torch.tensor([byte % 3 - 1.0 for byte in os.urandom(tensor.numel())]).view_as(tensor)
    return tensor * (1 + signs * 2**-23)


class Net(nn.Module):
    def __init__(self, *, dropout=0.2, norm=True):
        super().__init__()
        self.first, self.last = nn.Linear(6, 16), nn.Linear(16, 2)
        self.norm = nn.BatchNorm1d(16) if norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)

    def forward(self, inputs):
        return self.last(self.dropout(torch.tanh(noisy(self.norm(self.first(inputs))))))
