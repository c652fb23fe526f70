"""A roundtrip case that holds its device, and an average that only `step` makes."""

import os

import torch
from torch import nn


def build(mesh):
    device = torch.empty(0, device=mesh.device_type).device
    model = nn.Linear(4, 4).to(device)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "device": device, "average": None}


def step(state):
    output = state["model"](torch.randn(2, 4, device=state["device"]))
    output.square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    previous = 0 if state["average"] is None else state["average"]
    state["average"] = 0.9 * previous + 0.1 * output.detach()


if os.environ.get("FAULT"):

    def save(state, path):
        torch.save(state["model"].state_dict(), path / "model.pt")

    def load(state, path):
        state["model"].load_state_dict(torch.load(path / "model.pt"))
