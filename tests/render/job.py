"""A training job whose checkpoint leaves out the optimizer: `python job.py FOLDER`."""

import sys
from pathlib import Path

import torch

out = Path(sys.argv[1])
torch.manual_seed(0)
model, data, start = torch.nn.Linear(4, 1), torch.randn(12, 8, 4), 0
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
if saved := sorted(out.glob("*.pt")):
    state = torch.load(saved[-1])
    model.load_state_dict(state["model"])
    start = state["step"]
for step in range(start + 1, 13):
    model(data[step - 1]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        torch.save({"model": model.state_dict(), "step": step}, out / f"step-{step:02}.pt")
