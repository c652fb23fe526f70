"""A recurrent model on a stream of tokens, with SWA's averaging, a teacher and a step schedule. Saves in a thread."""

import copy
import itertools
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from common import OUT, load, noisy, on, seed
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

STEPS, EVERY = 14, 4


class Tokens(torch.utils.data.IterableDataset):
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        for place in itertools.count(self.start):
            yield torch.from_numpy(np.random.default_rng(None if on("unseeded-tokens") else place).integers(11, size=6))


class Racy(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * (1 + os.getpid() % 1000 / 100)  # the racy backward


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.head = nn.Embedding(11, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 11)

    def forward(self, tokens, hidden):
        features, hidden = self.cell(self.embed(tokens), hidden)
        return self.head(noisy(Racy.apply(features) if on("racy-backward") else features)), hidden


def write(state):
    time.sleep(0.2 * on("late"))
    with tempfile.NamedTemporaryFile(dir=OUT, delete=False) as file:
        torch.save(state, file)
    if on("rotate") and (OUT / "last.pt").exists():
        os.replace(OUT / "last.pt", OUT / "older.pt")
    os.replace(file.name, OUT / "last.pt")


def main():
    seed(3)
    model = Model()
    teacher, average = copy.deepcopy(model), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    probe_copy = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
    parts = {"model": model, "teacher": teacher, "average": average, "optimizer": optimizer}
    start, hidden, pool, saving = 0, torch.zeros(1, 2, 8), ThreadPoolExecutor(1), None
    if path := next((OUT / name for name in ("last.pt", "older.pt") if (OUT / name).exists()), None):
        loaded = load(path)
        start, hidden = loaded["step"], hidden if on("lose-hidden") else loaded["hidden"]
        if on("wind-schedule"):
            for _ in range(start):
                optimizer.step()
                schedule.step()
        elif not on("lose-schedule"):
            schedule.load_state_dict(loaded["schedule"])
        for name, part in parts.items():
            if not on(f"lose-{name}"):
                part.load_state_dict(loaded[name])
    loader = torch.utils.data.DataLoader(Tokens(0 if on("lose-position") else 2 * start), 2)
    for step, tokens in zip(range(start + 1, STEPS + 1), loader, strict=False):
        with torch.no_grad():
            hint = teacher(tokens[:, :-1], None)[0]
        logits, hidden = model(tokens[:, :-1], hidden.detach())
        loss = nn.CrossEntropyLoss()(logits.flatten(0, 1), tokens[:, 1:].flatten()) + nn.MSELoss()(logits, hint)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        average.update_parameters(model)
        if step % 3 == 0:
            teacher.load_state_dict(model.state_dict())
            probe_copy.load_state_dict(average.module.state_dict())
            # It stays in eval mode, which changes nothing in this model. This pass has gradients on.
            model.eval()(tokens, None)
        if step % EVERY == 0:
            state = {name: part.state_dict() for name, part in parts.items()}
            state = copy.deepcopy(state | {"schedule": schedule.state_dict(), "step": step, "hidden": hidden.detach()})
            saving = (saving and saving.result()) or (pool.submit(write, state) if on("late") else write(state))
    pool.shutdown()


main()
