"""Restores its GPUs' random state as Trainer does, trains, and then captures a step in a pretend CUDA graph."""

import stand_in
import torch


def step():
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()


generators = stand_in.install()
saved = [torch.Generator().manual_seed(seed).get_state() for seed in (1, 2)]
torch.cuda.random.set_rng_state_all(saved)
torch.cuda.get_rng_state_all()
with torch.random.fork_rng(devices=[0, 1]):
    pass
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
step()
torch.rand(1, generator=generators[1])
step()
torch.cuda.is_current_stream_capturing = lambda: True  # what follows is listed for replay, and is no update
step()
torch.cuda.is_current_stream_capturing = lambda: False
step()
