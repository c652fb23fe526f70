"""An MLP under FSDP2 and tensor parallelism, with sizes that do not divide evenly.

It has no `save` or `load`, so torch.distributed.checkpoint is used.

    samerun roundtrip examples/roundtrip/mlp_parallel.py
"""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(22, 7)
        self.up = nn.Linear(7, 10)
        self.down = nn.Linear(10, 7)
        self.norm = nn.LayerNorm(7)
        self.head = nn.Linear(7, 5)
        self.head.bias.requires_grad_(False)
        self.register_buffer("position", torch.randn(4, 7))

    def forward(self, tokens):
        x = self.embed(tokens) + self.position
        return self.head(self.norm(x + self.down(self.up(x).relu())))


def build(mesh):
    model = MLP().to(mesh.device_type)
    if mesh["tp"].size() > 1:
        plan = {"embed": RowwiseParallel(input_layouts=Replicate()), "up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model, mesh["tp"], plan)
    if mesh["dp"].size() > 1:
        fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=10)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "mesh": mesh}


def step(state):
    data = state["mesh"]["dp"]
    tokens = torch.randint(22, (data.size(), 3, 4), device=data.device_type)[data.get_local_rank()]
    state["model"](tokens).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()
