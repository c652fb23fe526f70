"""The least that a case needs: DDP, SGD, and a save and a load with `torch.save`.

samerun roundtrip examples/roundtrip/mlp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def build(mesh):
    if mesh["tp"].size() > 1:
        raise NotImplementedError("no tensor parallelism")
    model = nn.Sequential(nn.Linear(7, 13), nn.BatchNorm1d(13), nn.ReLU(), nn.Dropout(0.1), nn.Linear(13, 5))
    model = DistributedDataParallel(model.to(mesh.device_type), process_group=mesh["dp"].get_group())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.MultiplicativeLR(optimizer, lambda step: 0.9)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def step(state):
    device = next(state["model"].parameters()).device
    batch = torch.randn(dist.get_world_size(), 8, 7, device=device)[dist.get_rank()]
    state["model"](batch).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def save(state, path):
    if dist.get_rank() == 0:
        torch.save({name: thing.state_dict() for name, thing in state.items()}, path / "state.pt")


def load(state, path):
    for name, saved in torch.load(path / "state.pt", map_location="cpu").items():
        state[name].load_state_dict(saved)
