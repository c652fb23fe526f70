"""Accumulation over batches of varying size, a validation with gradients on, and the best weights kept in memory."""

import copy
import random

import torch
from common import OUT, Net, examples, load, on, random_state, restore_random_state, save, seed
from torch.utils.data import DataLoader, TensorDataset, default_collate

seed(5)
data = TensorDataset(*examples(64))
loader = DataLoader(data, 16, collate_fn=lambda rows: default_collate(rows[: random.randint(2, 16)]))
model = Net(norm=False)
optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
sch = torch.optim.lr_scheduler.StepLR(optimizer, 3)
average, best, start, count = copy.deepcopy(model), copy.deepcopy(model.state_dict()), 0, 1

if (OUT / "last.pt").exists():
    state = load(OUT / "last.pt")
    model.load_state_dict(state["model"])
    average.load_state_dict(state["average"])
    optimizer.load_state_dict(state["optimizer"])
    if not on("lose-schedule"):
        sch.load_state_dict(state["sch"])
    best = best if on("lose-best") else state["best"]
    count = count if on("lose-count") else state["count"]
    start = state["epoch"]
    restore_random_state(state["rng"])

for epoch in range(start, 5):
    model.train()
    for number, (inputs, targets) in enumerate(loader):
        if on("late-entropy") and epoch == 4:
            inputs = inputs + random.Random().random()
        (model(inputs) - targets).square().mean().backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
            count += 1
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(weight.data, 1 / count)
    sch.step()
    torch.nn.MSELoss()(model.eval()(data.tensors[0]), data.tensors[1])
    if epoch == 1:
        best = copy.deepcopy(model.state_dict())
    state = {"model": model.state_dict(), "average": average.state_dict(), "optimizer": optimizer.state_dict()}
    state |= {"sch": sch.state_dict(), "best": best, "count": count, "epoch": epoch + 1, "rng": random_state()}
    save(state, OUT / "last.pt")
