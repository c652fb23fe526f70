"""Lightning."""

import itertools
import os

import lightning
import torch
from torch.utils.data import DataLoader
from toy import BATCH, EPOCHS, SAVE_EVERY, STEPS_PER_EPOCH, Model, Points, arguments

from samerun.torch import get_rng_state, set_rng_state

args = arguments()


class Stock(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)

    def train_dataloader(self):
        return DataLoader(Points(), BATCH, shuffle=True)


class Fixed(Stock):
    """It saves the random state, and takes its batches from one endless order, from the restored step on."""

    rng = None

    def on_save_checkpoint(self, checkpoint):
        checkpoint["rng"] = get_rng_state()

    def on_load_checkpoint(self, checkpoint):
        self.rng = checkpoint["rng"]

    def on_train_batch_start(self, batch, batch_index):
        if self.rng:
            set_rng_state(self.rng)
            self.rng = None

    def train_dataloader(self):
        data = Points()
        return DataLoader(data, batch_sampler=self.batches(len(data)), generator=torch.Generator())

    def batches(self, size):
        orders = (torch.randperm(size, generator=torch.Generator().manual_seed(epoch)) for epoch in itertools.count())
        every = (batch.tolist() for order in orders for batch in order.split(BATCH))
        yield from itertools.islice(every, self.global_step, None)


lightning.seed_everything(0)
saving = lightning.pytorch.callbacks.ModelCheckpoint(
    args.out, "last", every_n_train_steps=SAVE_EVERY, enable_version_counter=False
)
trainer = lightning.Trainer(
    accelerator="cpu", max_steps=EPOCHS * STEPS_PER_EPOCH, callbacks=[saving], logger=False, enable_progress_bar=False
)
path = os.path.join(args.out, "last.ckpt")
trainer.fit(Fixed() if args.fixed else Stock(), ckpt_path=path if os.path.exists(path) else None)
