"""Each rank has its own device and log file, and its own place in the data under a key of its own."""

from pathlib import Path

import torch
import torch.distributed as dist


def build(mesh):
    rank = dist.get_rank()
    return {
        "weight": torch.zeros(2),
        "device": torch.device("cpu", rank),
        "log": Path(f"rank{rank}.log"),
        "reader": Reader(f"rank_{rank}"),
    }


class Reader:
    def __init__(self, key):
        self._place = [key, 0]

    def state_dict(self):
        return dict([self._place])

    def load_state_dict(self, state):
        self._place[1] = state.get(self._place[0], 0)


def step(state):
    state["weight"] += torch.tensor([1.0, 2.0])
    state["reader"]._place[1] += 1
