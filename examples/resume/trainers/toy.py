"""The model and data that the trainer examples share: 3 epochs of 6 steps, with dropout and shuffling."""

import argparse

import torch
from torch import nn

EPOCHS, STEPS_PER_EPOCH, BATCH, SAVE_EVERY = 3, 6, 4, 4


def arguments(*flags):
    parser = argparse.ArgumentParser()
    parser.add_argument("out")
    for flag in ("--fixed", *flags):
        parser.add_argument(flag, action="store_true")
    return parser.parse_args()


class Points(torch.utils.data.Dataset):
    def __init__(self):
        self.points = torch.randn(STEPS_PER_EPOCH * BATCH, 8, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return {"inputs": self.points[index], "labels": self.points[index].sum().sin()}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 1))

    def forward(self, inputs, labels):
        return {"loss": nn.functional.mse_loss(self.layers(inputs).squeeze(1), labels)}
