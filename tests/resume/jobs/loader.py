"""Epochs over a DataLoader, with a schedule, an averaged model and evaluation. A file for each checkpoint."""

import copy
import json
import os
import signal
import sys
import threading
import time

import numpy as np
import torch
from common import OUT, Net, examples, load, on, random_state, restore_random_state, save, seed
from torch.utils.data import DataLoader, Dataset, DistributedSampler

EPOCHS, PER_EPOCH, EVERY = 3, 6, 4


class Examples(Dataset):
    def __init__(self):
        self.inputs, self.targets = examples(4 * PER_EPOCH)
        self.epoch = 0

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        source = np.random if on("global-augmentation") else np.random.default_rng([self.epoch, index])
        if on("unseeded-augmentation"):
            source = np.random.default_rng()
        return self.inputs[index] + 0.1 * torch.tensor(source.normal(size=6), dtype=torch.float32), self.targets[index]


def evaluate(model, data):
    model.eval()
    with torch.no_grad():
        return (model(data.inputs) - data.targets).square().mean().item()


def write(state, step):
    if on("background") or on("background-live"):
        state = state if on("background-live") else copy.deepcopy(state)
        # The save lands a step later, whatever the machine's load.
        return threading.Thread(target=save, args=(state, OUT / f"step_{step}.pt"))
    save(state, OUT / f"step_{step}.pt")
    return None


def newest():
    if on("ignore-checkpoint"):
        return None
    if on("needs-flag"):
        return sys.argv[-1] if sys.argv[-2] == "--resume" else None
    by_number = None if on("newest-by-name") else lambda path: int(path.stem.split("_")[1])
    return max(OUT.glob("step_*.pt"), key=by_number, default=None)


def main():
    if not on("no-seeds"):
        seed(0)
    data, model = Examples(), Net(dropout=0 if on("no-dropout") else 0.2)
    sampler = None if on("global-shuffle") else DistributedSampler(data, 1, 0)
    generator = None if on("global-shuffle") or on("loader-draws") else torch.Generator()
    workers = 2 if on("workers") else 0
    options = {"num_workers": workers, "persistent_workers": on("persistent"), "generator": generator}
    loader = DataLoader(data, 4, sampler is None, sampler, **options)
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * PER_EPOCH + 2)
    step, tokens, best, rng, stale, pending = 0, 0, float("inf"), None, None, None
    model.train()

    if path := newest():
        state = load(path)
        if on("crash"):
            state["scheduler"]
        if on("lose-buffers"):
            state["model"] = {k: v for k, v in state["model"].items() if k in dict(model.named_parameters())}
        if not on("lose-weights"):
            model.load_state_dict(state["model"], strict=False, assign=on("assign"))
        if not on("lose-average"):
            average.load_state_dict(state["average"])
        if on("lose-adam-step"):
            for entry in state["optimizer"]["state"].values():
                entry["step"].zero_()
        if "optimizer" in state and not on("optimizer-not-loaded"):
            optimizer.load_state_dict(state["optimizer"])
        else:
            optimizer.param_groups[0]["lr"] = state["schedule"]["_last_lr"][0]
        if not on("lose-schedule"):
            schedule.load_state_dict(state["schedule"])
        if on("schedule-ahead"):
            schedule.step()
        if on("other-decay"):
            optimizer.param_groups[0]["weight_decay"] = 0.1
        step, rng = state["step"] - on("repeat-a-step"), state["rng"]
        tokens, best = 0 if on("lose-tokens") else state["tokens"], state["best"]
        if on("validate-on-load") or on("stay-in-eval"):
            evaluate(model, data)
            model.train(not on("stay-in-eval"))

    stopping = []
    if on("save-on-sigterm"):
        signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    first_epoch, skip = divmod(step, PER_EPOCH)
    last = EPOCHS * PER_EPOCH - bool(path and on("stop-early"))
    forward = torch.compile(model, backend="aot_eager", fullgraph=True) if on("compile") else model
    if on("compile-function"):
        forward = torch.compile(lambda inputs: model(inputs), backend="eager", fullgraph=True)
    if on("compile-in-place"):
        model.compile(backend="aot_eager")
    for epoch in range(first_epoch, EPOCHS + on("lose-position")):
        data.epoch = epoch - (first_epoch if on("lose-epoch") or on("lose-dataset-epoch") else 0)
        if sampler:
            sampler.set_epoch(epoch - (first_epoch if on("lose-epoch") else 0))
        if rng and (on("loader-draws") or not skip):
            rng = restore_random_state(rng)
        batches = iter(loader)
        for _ in range(0 if on("lose-position") else skip):
            next(batches)
        rng, skip = rng and restore_random_state(rng), 0
        for inputs, targets in batches:
            if step == last:
                break
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(forward(inputs), targets)
            loss.backward()
            optimizer.step()
            schedule.step()
            with torch.no_grad():
                for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                    mean.lerp_(weight, 0.1)
            step, tokens = step + 1, tokens + len(inputs)
            with open(OUT / "metrics.jsonl", "a") as log:
                print(json.dumps({"step": step, "loss": loss.item()}), file=log)
            if pending and on("same-thread"):
                pending = pending.run()
            elif pending:
                pending.start()
                pending = pending.join()
            if step % 3 == 0:
                if (score := evaluate(model, data)) < best:
                    best = score
                    save(model.state_dict(), OUT / "best.pt")
                model.train()
            if (step % EVERY == 0 and not on("only-on-sigterm")) or stopping:
                weights = stale if on("stale-weights") else model.state_dict()
                if on("half-weights"):
                    weights = {k: v.bfloat16() if k.endswith("weight") else v for k, v in weights.items()}
                state = {"model": weights, "average": average.state_dict(), "schedule": schedule.state_dict()}
                state |= {} if on("optimizer-not-saved") else {"optimizer": optimizer.state_dict()}
                state |= {"step": step, "tokens": tokens, "best": best, "rng": random_state()}
                state |= {"saved_at": time.time(), "folder": str(OUT), "owner": os.getpid()}
                pending = write(state, step)
            if stopping:
                sys.exit(143)
            if on("stale-weights"):
                stale = model.state_dict() | {k: v.detach().clone() for k, v in model.named_parameters()}
    if path and on("abort-at-exit"):
        os.kill(os.getpid(), signal.SIGKILL)
    (OUT / "summary.json").write_text(json.dumps({"epochs_here": EPOCHS - first_epoch}))


main()
