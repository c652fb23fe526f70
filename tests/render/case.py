"""A round trip that loads on rank 0 alone, and has no tensor parallelism."""

import torch
import torch.distributed as dist


def build(mesh):
    if mesh["tp"].size() > 1:
        raise NotImplementedError
    return {"model": torch.nn.Linear(4, 4)}


def step(state):
    with torch.no_grad():
        state["model"].weight += 1


def save(state, path):
    if dist.get_rank() == 0:
        torch.save(state["model"].state_dict(), path / "model.pt")


def load(state, path):
    if dist.get_rank() == 0:
        state["model"].load_state_dict(torch.load(path / "model.pt"))
