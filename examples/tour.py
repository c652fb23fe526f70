"""Makes the files for the README's tour, in the folder given: checkpoints, a faulty export, and training logs."""

import sys
from pathlib import Path

import torch
from torch import nn


def train(seed, rate, log, checkpoints=None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    rows = ["step,loss"]
    for step in range(1, 201):
        inputs = torch.randn(256, 16)
        loss = nn.functional.mse_loss(model(inputs), inputs[:, :1].sin() + 0.3 * torch.randn(256, 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        rows.append(f"{step},{loss.item()}")
        if checkpoints and step % 100 == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, checkpoints / f"step-{step}.pt")
    log.write_text("\n".join(rows) + "\n")
    return model.state_dict()


torch.set_num_threads(1)
folder = Path(sys.argv[1])
(folder / "run").mkdir(parents=True, exist_ok=True)
weights = train(0, 1e-2, folder / "good-0.csv", folder / "run")
for seed in range(1, 5):
    train(seed, 1e-2, folder / f"good-{seed}.csv")
train(5, 1e-3, folder / "new.csv")

# Three slips of a conversion script.
weights["0.weight"] = torch.cat([weights["0.weight"].chunk(4)[block] for block in (0, 2, 1, 3)])
weights["2.weight"][32:] = 0
weights["4.weight"] = weights["4.weight"].bfloat16()
torch.save(weights, folder / "export.pt")
