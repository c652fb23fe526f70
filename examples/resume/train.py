"""A small training job that resumes from its last checkpoint. Without --fixed it has two common bugs."""

import argparse
import os
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from samerun.torch import get_rng_state, set_rng_state

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
points = torch.randn(80, 8)
data = TensorDataset(points, points.sum(1, keepdim=True).sin())
sampler = DistributedSampler(data, num_replicas=1, rank=0)
loader = DataLoader(data, batch_size=8, sampler=sampler, generator=torch.Generator())
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)

step, path = 0, args.out / "last.pt"
if path.exists():
    state = torch.load(path)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    scheduler.load_state_dict(state["scheduler"])
    step = state["step"]
    if args.fixed:
        set_rng_state(state["rng"])  # Bug 1: without this, dropout starts over.

epochs_done, batches_done = divmod(step, len(loader))
for epoch in range(3 - epochs_done):
    sampler.set_epoch(epochs_done + epoch if args.fixed else epoch)  # Bug 2: the shuffle starts over.
    for place, (inputs, targets) in enumerate(loader):
        if epoch == 0 and place < batches_done:
            continue
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        scheduler.step()
        step += 1
        if step % 7 == 0:
            parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
            state = {name: part.state_dict() for name, part in parts.items()} | {"step": step}
            torch.save(state | ({"rng": get_rng_state()} if args.fixed else {}), f"{path}.tmp")
            os.replace(f"{path}.tmp", path)
