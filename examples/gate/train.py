"""Train a small T5 to reverse sequences, and log to TensorBoard. Nothing here knows of samerun."""

import argparse
import time

import torch
from torch.utils.tensorboard import SummaryWriter
from transformers import T5Config, T5ForConditionalGeneration

VOCABULARY = 24


def batches(seed, delay):
    generator = torch.Generator().manual_seed(seed)
    while True:
        time.sleep(delay)
        tokens = torch.randint(2, VOCABULARY, (32, 6), generator=generator)
        yield {"input_ids": tokens, "labels": tokens.flip(1)}


def train(folder, *, seed=0, lr=3e-3, loader_delay=0.0, steps=120):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    config = T5Config(
        vocab_size=VOCABULARY,
        d_model=48,
        d_kv=12,
        d_ff=96,
        num_layers=1,
        num_heads=4,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    )
    model = T5ForConditionalGeneration(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    loader = batches(seed, loader_delay)
    with SummaryWriter(folder) as writer:
        for step in range(1, steps + 1):
            started = time.perf_counter()
            loss = model(**next(loader)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            writer.add_scalar("loss", loss.item(), step)
            writer.add_scalar("step_time", time.perf_counter() - started, step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--loader-delay", type=float, default=0.0, help="seconds to wait for each batch")
    train(**vars(parser.parse_args()))
