"""Trains one of three small models, with any of the changes in changes.py. It runs as a command, or as `main`."""

import argparse
import contextlib
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

BATCH, LENGTH, WORDS, WIDTH = 8, 12, 64, 32


def decoder():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    # Weights this large give attention something to choose between, as trained ones do.
    config = LlamaConfig(vocab_size=WORDS, num_hidden_layers=3, initializer_range=0.2, use_cache=False, **sizes)
    config._attn_implementation = "eager"
    return LlamaForCausalLM(config)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)

    def forward(self, x):
        return F.relu(x + self.act(self.norm(self.conv(x))))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Conv2d(3, 8, 3, padding=1), nn.Sequential(Residual(), Residual(), Residual())
        self.pool, self.drop, self.head = nn.MaxPool2d(2), nn.Dropout(0.0), nn.Linear(8 * 16, 10)

    def forward(self, x):
        return self.head(self.drop(self.pool(self.blocks(self.stem(x))).flatten(1)))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.normalised = 2, True
        self.norm, self.gate = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH)) for _ in range(4)
        )

    def route(self, tokens):
        weights, chosen = self.gate(tokens).softmax(-1).topk(self.top)
        return weights / weights.sum(-1, keepdim=True) if self.normalised else weights, chosen

    def forward(self, x):
        tokens = self.norm(x).flatten(0, 1)
        weights, chosen = self.route(tokens)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, places = self.tokens_of(chosen, number)
            if len(rows):
                mixed = mixed.index_add(0, rows, (expert(tokens[rows]) * weights[rows, places, None]).to(mixed))
        return x / 4 + mixed.view_as(x)

    def tokens_of(self, chosen, number):
        return torch.where(chosen == number)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.Sequential(Mixture(), Mixture(), Mixture())

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens) + self.positions))


MODELS = {"decoder": decoder, "convnet": ConvNet, "experts": Experts}


class Job:
    """What a change may replace."""

    def __init__(self, kind, dtype, steps, device):
        self.rank, self.world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        torch.manual_seed(0)
        self.net = self.model = MODELS[kind]().to(device, dtype)
        if kind == "convnet":
            self.inputs, self.targets = torch.randn(steps, BATCH, 3, 8, 8).to(dtype), torch.randint(10, (steps, BATCH))
        else:
            tokens = torch.randint(WORDS, (steps, BATCH, LENGTH + 1))
            self.inputs, self.targets = tokens[..., :-1], tokens[..., 1:]
        self.inputs, self.targets = self.inputs.to(device), self.targets.to(device)
        self.settings = {"lr": 0.01, "weight_decay": 0.1}
        self.micro_batches = 1
        self.context = contextlib.nullcontext

    def optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), **self.settings)

    def rows(self, step):
        return torch.arange(BATCH).chunk(self.world)[self.rank].chunk(self.micro_batches)

    def loss(self, logits, targets):
        return F.cross_entropy(logits.float().flatten(0, -2), targets.flatten()) / self.micro_batches

    def before_update(self, step):
        pass

    def after_update(self, step):
        self.updater.zero_grad()

    def train(self):
        self.updater = self.optimizer()
        for step, (inputs, targets) in enumerate(zip(self.inputs, self.targets, strict=True), 1):
            for rows in self.rows(step):
                with self.context():
                    output = self.net(inputs[rows])
                self.loss(getattr(output, "logits", output), targets[rows]).backward()
            self.before_update(step)
            self.updater.step()
            self.after_update(step)


def main(*arguments):
    from tests.locate import changes

    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("changes", nargs="*")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args(arguments)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    job = Job(options.model, getattr(torch, options.dtype), options.steps, options.device)
    for name in options.changes:
        getattr(changes, name)(job)
    job.train()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
