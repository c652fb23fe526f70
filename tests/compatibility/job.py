"""The job of the stored trace. Its arithmetic is exact, so any machine repeats it. It forgets to save its momentum."""

import sys
from pathlib import Path

import torch

model = torch.nn.Linear(2, 2, bias=False)
model.weight.data = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
checkpoint = Path(sys.argv[1], "last.pt") if sys.argv[1:] else None
start = 0
if checkpoint and checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    start = saved["step"]
for step in range(start, 6):
    model(torch.full((1, 2), step + 1.0)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if checkpoint and step % 2:
        torch.save({"model": model.state_dict(), "step": step + 1}, checkpoint.with_suffix(".tmp"))
        checkpoint.with_suffix(".tmp").rename(checkpoint)
