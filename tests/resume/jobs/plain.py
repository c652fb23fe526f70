"""Updates by hand, a simulated world, a batch fetched early, an average in NumPy, and an early stopper."""

import os

import numpy as np
import torch
from common import OUT, Net, load, on, save, seed


class World:
    def __init__(self):
        self.place = np.zeros(6, "f4")

    def look(self):
        self.place = np.cos(3 * self.place + np.arange(6, dtype="f4"))
        return torch.from_numpy(self.place) + torch.randn(4, 6)


class Schedule:
    heat = 1.0


class Stopper:
    def __init__(self):
        self.start_time = 0  # a count, whatever its name says


seed(3)
model, world, stopper = Net(dropout=0, norm=False), World(), Stopper()
model.more = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
weights = list(model.parameters())
if on("set-order") and (OUT / "last.pt").exists():  # as a set of names would, in a new process
    weights = [*weights[:4], *weights[6:], *weights[4:6]]
optimizer = torch.optim.Adam(weights, 0.01) if on("adam") else None
momentum = [torch.zeros_like(weight) for weight in weights]
mean = model.first.weight.detach().numpy().copy()
batch, step, seen, patience = world.look(), 0, 0, os.getpid()  # the last is no state, whatever its name says

if (OUT / "last.pt").exists():
    state = load(OUT / "last.pt")
    model.load_state_dict(state["model"])
    if optimizer:
        optimizer.load_state_dict(state["optimizer"])
    step, seen, mean = state["step"], state.get("seen", seen), state.get("mean", mean)
    momentum, batch = state.get("momentum", momentum), state.get("batch", batch)
    world.place, Schedule.heat = state.get("world", world.place), state.get("heat", 1.0)
    stopper.start_time = state.get("stopper", 0)
    torch.set_rng_state(state["rng"])
resumed_at = step

while step < 12:
    loss = (model.more(model(batch)) - batch[:, :2]).square().mean() * Schedule.heat
    batch = world.look()
    model.zero_grad()
    loss.backward()
    if optimizer:
        optimizer.step()
    else:
        for weight, velocity in zip(weights, momentum, strict=True):
            weight.data -= 0.01 * velocity.mul_(0.9).add_(weight.grad)
    mean = 0.9 * mean + 0.1 * model.first.weight.detach().numpy()
    step, seen, Schedule.heat, stopper.start_time = step + 1, seen + 4, Schedule.heat * 0.9, stopper.start_time + 1
    if step % 4 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer and optimizer.state_dict(), "step": step}
        state |= {"momentum": momentum, "batch": batch, "mean": mean, "world": world.place, "heat": Schedule.heat}
        state |= {"seen": seen, "stopper": stopper.start_time, "rng": torch.get_rng_state()}
        save({name: value for name, value in state.items() if not on(f"lose-{name}")}, OUT / "last.pt")
