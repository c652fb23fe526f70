"""accelerate, with save_state, load_state and skip_first_batches."""

from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from toy import BATCH, EPOCHS, SAVE_EVERY, STEPS_PER_EPOCH, Model, Points, arguments

args = arguments()
set_seed(0)
# The fix: the order follows from the seed and the epoch, and the loader leaves the global generator alone.
accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=args.fixed))
loader = DataLoader(Points(), BATCH, shuffle=True, generator=torch.Generator() if args.fixed else None)
model = Model()
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01), loader)

step = max((int(folder.name) for folder in Path(args.out).iterdir()), default=0)
if step:
    accelerator.load_state(f"{args.out}/{step}")
for epoch in range(step // STEPS_PER_EPOCH, EPOCHS):
    loader.set_epoch(epoch)
    done = step % STEPS_PER_EPOCH
    for batch in accelerator.skip_first_batches(loader, done) if done else loader:
        optimizer.zero_grad()
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        step += 1
        if step % SAVE_EVERY == 0:
            accelerator.save_state(f"{args.out}/{step}")
