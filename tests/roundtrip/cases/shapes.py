"""Healthy states of many shapes, chosen by $SHAPE, with no save or load of their own."""

import collections
import dataclasses
import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler as schedules

SHAPE = os.environ["SHAPE"]


@dataclasses.dataclass
class Progress:
    step: int = 0
    best: float | None = None


class Average:
    """Makes its tensors at the first update, under the names that the wrapped model has."""

    def __init__(self, model):
        self.model, self.shadow, self.updates = model, {}, 0

    def update(self):
        self.updates += 1
        for name, parameter in self.model.named_parameters():
            name = name.removeprefix("module.")
            self.shadow.setdefault(name, parameter.detach().clone()).lerp_(parameter.detach(), 1 / self.updates)

    def state_dict(self):
        return {"shadow": self.shadow, "n": self.updates}

    def load_state_dict(self, saved):
        self.shadow, self.updates = saved["shadow"], saved["n"]


class Cursor:
    __slots__ = ("position", "seen")

    def __init__(self):
        self.position, self.seen = 0, set()


class AppState:
    """As in PyTorch's tutorial."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True))

    def load_state_dict(self, saved):
        set_state_dict(self.model, self.optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optim"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 10), nn.Linear(10, 1)
        self.norm = nn.BatchNorm1d(5) if SHAPE == "batch_norm" else nn.Identity()
        self.unused = nn.Linear(2, 2) if SHAPE == "unused" else None
        self.calls = 0
        if os.environ.get("FAULT") == "statistics_reset":
            self.register_load_state_dict_post_hook(lambda net, keys: net.norm.reset_running_stats())

    def forward(self, x):
        self.calls += 1
        return self.down(self.up(self.norm(x)).tanh())

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, saved):
        self.calls = saved["calls"]


def parallel(model, mesh):
    if mesh["tp"].size() > 1:
        if SHAPE in ("zero", "compiled", "inductor", "lbfgs"):
            raise NotImplementedError
        parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if SHAPE == "compiled":
        model.up = checkpoint_wrapper(model.up)
    if mesh["dp"].size() > 1 and SHAPE in ("zero", "compiled", "inductor", "things") and mesh["tp"].size() == 1:
        model = DistributedDataParallel(model)
    elif mesh["dp"].size() > 1:
        fully_shard(model, mesh=mesh["dp"])
    if SHAPE in ("compiled", "inductor"):
        return torch.compile(model, backend="eager" if SHAPE == "compiled" else "inductor")
    return model


def optimizer_for(parameters):
    if SHAPE == "zero":
        return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.01)
    kind = {"adagrad": "Adagrad", "adafactor": "Adafactor", "plain_sgd": "SGD"}.get(SHAPE, "AdamW")
    return getattr(torch.optim, kind)(parameters, lr=0.01, foreach=False)


def average_statistics(norm, saved, prefix, metadata):
    for name in ("running_mean", "running_var"):
        dist.all_reduce(total := saved[prefix + name].clone())
        saved[prefix + name] = total / dist.get_world_size()


def build(mesh):
    model = parallel(Net().to(torch.bfloat16 if SHAPE == "bfloat16" else torch.float32), mesh)
    optimizer = optimizer_for(list(model.parameters()))
    state = {"mesh": mesh, "rank": mesh["dp"].get_local_rank(), "size": mesh["dp"].size()}
    if SHAPE == "app_state":
        return {**state, "app": AppState(model, optimizer)}
    warm_up, steps = schedules.LinearLR(optimizer, 0.1, total_iters=2), schedules.MultiStepLR(optimizer, [2, 5])
    state |= {"model": model, "optimizer": optimizer}
    state["scheduler"] = schedules.SequentialLR(optimizer, [warm_up, steps], [2])
    if os.environ.get("AVERAGED"):
        model.norm.register_state_dict_post_hook(average_statistics)
    if SHAPE == "things":
        state |= {
            "average": Average(model),
            "progress": Progress(),
            "cursor": Cursor(),
            "counts": collections.Counter(),
            "by_number": {1: torch.zeros(2), 2: [torch.ones(3), 0]},
            "array": np.zeros((2, 3)),
            "empty": torch.zeros(0, 4),
            "generators": [torch.Generator(), np.random.default_rng(0), np.random.RandomState(0), random.Random(0)],
            "recent": collections.deque(maxlen=2),
            "scaler": torch.amp.GradScaler("cpu"),
            "seed": random.random(),
            "loss_function": nn.MSELoss(),
        }
    return state


def step(state):
    things = vars(state["app"]) if SHAPE == "app_state" else state
    batch = torch.randn(state["size"], 6, 5)[state["rank"]].to(torch.bfloat16 if SHAPE == "bfloat16" else torch.float32)
    assert state["size"] * state["mesh"]["tp"].size() == dist.get_world_size()
    things["model"](batch).square().mean().backward()
    things["optimizer"].step()
    things["optimizer"].zero_grad()
    if "scheduler" in state:
        state["scheduler"].step()
    if SHAPE == "things":
        first, second, third, fourth = state["generators"]
        draw = torch.rand((), generator=first).item() + second.random() + third.rand() + fourth.random() + state["seed"]
        state["average"].update()
        state["progress"].step += 1
        state["progress"].best = draw
        state["cursor"].position += 6
        state["cursor"].seen.add(state["cursor"].position)
        state["counts"][state["progress"].step % 2] += 1
        state["by_number"][1] += draw
        state["by_number"][2][1] += 1
        state["array"] += draw
        state["recent"].append(draw)
