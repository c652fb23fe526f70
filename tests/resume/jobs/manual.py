"""No DataLoader: random batches, accumulation, a loss scale and a hand-written average. One file, overwritten."""

import math
import os
import random
import time

import numpy as np
import torch
from common import OUT, Net, examples, load, noisy, on, random_state, restore_random_state, save, seed

STEPS, EVERY, MICRO = 16, 5, 2


class Model(Net):
    def __init__(self):
        super().__init__(dropout=0 if on("no-dropout") else 0.2, norm=False)
        self.extra, self.twin = torch.nn.Linear(6, 2), torch.nn.Linear(6, 2)
        self.twin.weight = self.extra.weight
        self.register_buffer("gain", torch.ones(2), persistent=not on("lose-gain"))
        self.register_buffer("scratch", torch.zeros(6), persistent=False)

    def forward(self, inputs):
        self.gain *= 0.99
        remembered = self.scratch.clone() if on("read-scratch") else 0
        if on("scratch"):
            self.scratch.copy_(inputs[0])
        inputs = inputs + remembered
        return super().forward(inputs) * self.gain.clone() + self.extra(inputs) + self.twin(inputs.square())


class Counting(torch.optim.SGD):
    """Its warm-up counter is not in its state_dict."""

    count = 0

    def step(self):
        self.count += 1
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.grad *= min(self.count / 8, 1)
        super().step()


seed(1)
if on("unseeded-numpy"):
    np.random.seed()
inputs, targets = examples(64)
model = Model()
model.extra.bias.requires_grad_(False)
make = Counting if on("counting") else torch.optim.Adam
optimizer = make(model.parameters(), lr=0.01)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=2) if on("plateau") else None
scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=3, enabled=on("scaler"))
average = {name: weight.detach().clone() for name, weight in model.named_parameters()}
picker = torch.Generator().manual_seed(2)
jitter = np.random.default_rng(None if on("unseeded-jitter") else 3)
if on("unseeded-mixup"):
    mixup = np.random.default_rng()
micro, averaged, penalty, clip = 0, 0, 0.0, 1.0
path = OUT / "last.pt"

if path.exists():
    state = load(path)
    if on("untie"):
        model.twin.weight = torch.nn.Parameter(model.twin.weight.clone())
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    if plateau and not on("lose-plateau"):
        plateau.load_state_dict(state["plateau"])
    if not on("lose-scaler"):
        scaler.load_state_dict(state["scaler"])
    if not on("lose-picker"):
        picker.set_state(state["picker"])
    if not on("lose-jitter"):
        jitter.bit_generator.state = state["jitter"]
    micro, optimizer.count = state["micro"], 0 if on("lose-count") else state["count"]
    average = {k: v.detach().clone() for k, v in model.named_parameters()} if on("lose-average") else state["average"]
    averaged = 0 if on("lose-averaged") else state["averaged"]
    penalty, clip = 0.0 if on("lose-penalty") else state["penalty"], 1.0 if on("lose-clip") else state["clip"]
    if on("save-gradients"):
        for weight, gradient in zip(model.parameters(), state["gradients"], strict=True):
            weight.grad = gradient
    if not on("lose-unfreezing"):
        model.extra.bias.requires_grad_(micro > 2 * MICRO)
    if on("warm-up-pass"):
        copy = model.gain.clone()
        model(inputs[:4]).sum().backward()
        model.gain.copy_(copy)
    restore_random_state(state["rng"])
    if on("draw-after-restore"):
        Net()
begun = micro

while micro < STEPS * MICRO:
    step = micro // MICRO
    if micro == 2 * MICRO:
        model.extra.bias.requires_grad_(True)
    if on("late-freezing") and micro - begun == 12 * MICRO:
        model.last.bias.requires_grad_(False)
    if not plateau:
        clock = (micro - begun) // MICRO if on("lose-warm-up") else step
        optimizer.param_groups[0]["lr"] = 0.01 * min((clock + 1) / 4, 1) * math.cos(step / STEPS)
    chosen = torch.randint(64, (4,), generator=None if on("global-picker") else picker)
    batch = inputs[chosen] + 0.05 * torch.from_numpy(jitter.normal(size=(4, 6)) + np.random.normal(size=(4, 6))).float()
    batch = batch * (1 + 0.1 * random.random())
    with torch.autocast("cpu", enabled=on("autocast")):
        output = noisy(model(batch))
    if on("unseeded-mixup"):
        output = output * float(mixup.beta(2, 2))
    if on("racy-op"):
        output = output + (time.perf_counter_ns() * os.getpid() % 997) * 1e-4  # the racy line
    weight = penalty if step >= 12 or not on("late-penalty") else 0.0
    if on("lose-environment"):  # no variable leads to this
        weight = float(os.environ.setdefault("FIRST_STEP", str(step))) / 10
    loss = (output - targets[chosen]).square().mean() + weight * output.abs().mean()
    scaler.scale(loss * (math.inf if on("scaler") and step == 6 else 1) / MICRO).backward()
    micro += 1
    if micro % MICRO == 0:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip if step >= 12 or not on("late-clip") else 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if plateau:
            plateau.step(loss.item())
        averaged, penalty, clip = averaged + 1, penalty + (0.00002 if on("tiny-penalty") else 0.05), clip * 0.7
        for name, mean in average.items() if not on("sparse-average") or (micro - begun) % 6 == 0 else ():
            mean.lerp_(model.get_parameter(name).detach(), max(0.05, 1 / (averaged + 1)))
    if micro % (EVERY * MICRO) == (1 if on("save-mid-step") else 0) and micro > 1:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "scaler": scaler.state_dict()}
        state |= {"plateau": plateau and plateau.state_dict(), "count": getattr(optimizer, "count", 0)}
        state |= {"picker": picker.get_state(), "jitter": jitter.bit_generator.state, "rng": random_state()}
        state |= {"micro": micro, "average": average, "averaged": averaged, "penalty": penalty, "clip": clip}
        save(state | {"gradients": [weight.grad for weight in model.parameters()]}, path)
