"""The program of recording-v1. Its numbers come from arithmetic, and so are the same in any version."""

import sys

import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 6), nn.ReLU() if "relu" in sys.argv else nn.Tanh(), nn.Linear(6, 2))
for number, weight in enumerate(model.parameters()):
    weight.data = (torch.arange(weight.numel()) * 7 % 11 - 5 + number).view(weight.shape) / 16
optimizer = torch.optim.SGD((model[0] if "frozen" in sys.argv else model).parameters(), 0.1, momentum=0.9)
for step in range(5):
    model((torch.arange(12).view(3, 4) * (step + 3) % 7) / 4).square().mean().backward()
    optimizer.step()
    model.zero_grad()
print("finished")
