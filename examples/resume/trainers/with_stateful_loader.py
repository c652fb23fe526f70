"""torchdata's StatefulDataLoader, with the random state saved by hand."""

from pathlib import Path

import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler
from toy import BATCH, EPOCHS, SAVE_EVERY, Model, Points, arguments

from samerun.torch import get_rng_state, set_rng_state

args = arguments()
torch.manual_seed(0)
data, model = Points(), Model()
sampler = StatefulDistributedSampler(data, num_replicas=1, rank=0)
loader = StatefulDataLoader(data, BATCH, sampler=sampler)
parts = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.01), "loader": loader}

state, path = {"step": 0, "epoch": 0}, Path(args.out, "last.pt")
if path.exists():
    state = torch.load(path)
    for name, part in parts.items():
        part.load_state_dict(state[name])
step, rng = state["step"], state.get("rng")
for epoch in range(state["epoch"], EPOCHS):
    sampler.set_epoch(epoch)
    if rng and not args.fixed:
        set_rng_state(rng)
    batches = iter(loader)
    if rng and args.fixed:  # The fix: iter() draws from the global generator, so restore after it.
        set_rng_state(rng)
    rng = None
    for batch in batches:
        parts["optimizer"].zero_grad()
        model(**batch)["loss"].backward()
        parts["optimizer"].step()
        step += 1
        if step % SAVE_EVERY == 0:
            saved = {name: part.state_dict() for name, part in parts.items()}
            torch.save(saved | {"step": step, "epoch": epoch, "rng": get_rng_state()}, path)
