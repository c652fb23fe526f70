"""Tensor parallelism on plain tensors, as Megatron does it. $FAULT plants a fault in joining the shards."""

import os

import torch
import torch.distributed as dist
from torch import nn

FAULT = os.environ.get("FAULT", "")
AXES = {"up": 0, "bias": 0, "down": 1}


def build(mesh):
    size, rank = mesh["tp"].size(), mesh["tp"].get_local_rank()
    full = {"up": torch.randn(8, 3), "bias": torch.zeros(8), "down": torch.randn(3, 8)}
    model = nn.ParameterDict({name: full[name].chunk(size, axis)[rank].clone() for name, axis in AXES.items()})
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), "tp": mesh["tp"]}


def step(state):
    model = state["model"]
    ((torch.randn(4, 3) @ model["up"].T + model["bias"]).tanh() @ model["down"].T).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def joined(tensor, axis, tp):
    shards = [torch.empty_like(tensor) for _ in range(tp.size())]
    dist.all_gather(shards, tensor.detach(), group=tp.get_group())
    return torch.cat(
        {"reversed": shards[::-1], "both_reversed": shards[::-1], "rank_0_twice": shards[:1] * tp.size()}.get(
            FAULT, shards
        ),
        axis,
    )


def save(state, path):
    model, momenta = state["model"], state["optimizer"].state
    pairs = {name: (model[name], momenta[model[name]]["momentum_buffer"]) for name in AXES}
    saved = {name: [joined(tensor, AXES[name], state["tp"]) for tensor in pair] for name, pair in pairs.items()}
    if dist.get_rank() == 0:
        torch.save(saved, path)


def load(state, path):
    tp = state["tp"]
    own = -1 - tp.get_local_rank() if FAULT == "both_reversed" else tp.get_local_rank()
    for name, pair in torch.load(path).items():
        weight, momentum = (tensor.chunk(tp.size(), AXES[name])[own].clone() for tensor in pair)
        state["model"][name].data.copy_(weight)
        state["optimizer"].state[state["model"][name]]["momentum_buffer"] = momentum
