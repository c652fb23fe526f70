"""Hugging Face Trainer. With --augment, loading a sample draws random numbers."""

import torch
from toy import BATCH, EPOCHS, SAVE_EVERY, Model, Points, arguments
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

args = arguments("--augment")


class Augmented(Points, TrainerCallback):
    epoch = 0

    def on_epoch_begin(self, args, state, control, **kwargs):
        self.epoch = int(state.epoch)

    def __getitem__(self, index):
        # The fix: the noise follows from the epoch and the sample, and not from the global generator.
        generator = torch.Generator().manual_seed(self.epoch * len(self) + index) if args.fixed else None
        sample = super().__getitem__(index)
        return sample | {"inputs": sample["inputs"] + 0.1 * torch.randn(8, generator=generator)}


set_seed(0)
data = Augmented() if args.augment else Points()
settings = TrainingArguments(
    args.out,
    num_train_epochs=EPOCHS,
    per_device_train_batch_size=BATCH,
    save_steps=SAVE_EVERY,
    logging_steps=5,
    learning_rate=0.01,
    use_cpu=True,
    report_to="none",
)
trainer = Trainer(Model(), settings, train_dataset=data, callbacks=[data] if args.augment else None)
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.out))
