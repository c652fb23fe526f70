"""An optimizer for each weight, stepped inside the backward pass. A thread loads the batches ahead."""

import queue
import threading

import numpy as np
import torch
from common import OUT, Net, examples, load, on, save, seed

STEPS = 10


class Feeder:
    def __init__(self, start):
        self.batches, self.data = queue.Queue(2), examples(32)
        threading.Thread(target=self.fill, args=(start,), daemon=True).start()

    def fill(self, start):
        for place in range(start, STEPS + start):
            rows = np.random.default_rng(place).integers(32, size=4)
            self.batches.put([part[rows] for part in self.data])


def apply(weight):
    optimizers[weight].step()
    optimizers[weight].zero_grad()


seed(9)
model = Net()
optimizers = {weight: torch.optim.Adam([weight], 0.01) for weight in model.parameters()}
for weight in optimizers:
    weight.register_post_accumulate_grad_hook(apply)
start = 0
if (OUT / "state.pth").exists():
    state = load(OUT / "state.pth")
    model.load_state_dict(state["model"])
    for optimizer, saved in list(zip(optimizers.values(), state["optimizers"], strict=True))[on("lose-first") :]:
        optimizer.load_state_dict(saved)
    start = state["step"]
    if not on("lose-torch-rng"):
        torch.set_rng_state(state["rng"])

feeder = Feeder(0 if on("lose-position") else start + 2 * bool(start and on("count-fetched")))
for step in range(start + 1, STEPS + 1):
    inputs, targets = feeder.batches.get()
    (model(inputs) - targets).square().mean().backward()
    if step % 3 == 0:
        state = {"model": model.state_dict(), "optimizers": [each.state_dict() for each in optimizers.values()]}
        save(state | {"step": step, "rng": torch.get_rng_state()}, OUT / "state.pth")
