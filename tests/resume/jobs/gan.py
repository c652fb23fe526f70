"""Two optimizers and an order shuffled by hand. A folder for each checkpoint, with the weights in safetensors."""

import json
import shutil

import torch
from common import OUT, Net, examples, load, on, seed
from safetensors.torch import load_file, save_file
from torch.nn.functional import softplus

STEPS, PER_EPOCH, EVERY = 15, 6, 3


class Trainer:
    def __init__(self):
        self.real = examples(4 * PER_EPOCH)[1].repeat(1, 3)
        self.maker, self.judge = Net(norm=False), Net(norm=False)
        self.optimizers = [torch.optim.Adam(net.parameters(), 0.01) for net in (self.judge, self.maker)]
        self.shuffler = torch.Generator().manual_seed(5)
        self.step, self.epoch, self.order = 0, 0, None

    def train(self):
        while self.step < STEPS:
            self.epoch, place = divmod(self.step, PER_EPOCH)
            if place == 0 or self.order is None:
                self.order = torch.randperm(len(self.real), generator=self.shuffler)
            real = self.real[self.order[4 * place : 4 * place + 4]]
            self.update(0, softplus(-self.judge(real)).mean() + softplus(self.judge(self.fake().detach())).mean())
            self.update(1, softplus(-self.judge(self.fake())).mean())
            self.step += 1
            if self.step % EVERY == 0:
                self.save()

    def fake(self):
        return self.maker(torch.randn(4, 6)).repeat(1, 3)

    def update(self, which, loss):
        self.optimizers[which].zero_grad()
        loss.backward()
        self.optimizers[which].step()

    def save(self):
        final = OUT / f"ckpt-{self.step:04}"
        folder = final if on("not-atomic") or on("marker") else OUT / "incomplete"
        if on("remove-first"):
            for old in OUT.glob("ckpt-*"):
                shutil.rmtree(old)
        folder.mkdir(exist_ok=True)
        (folder / "progress.json").write_text(json.dumps({"step": self.step}))
        save_file(self.maker.state_dict(), folder / "maker.safetensors")
        save_file(self.judge.state_dict(), folder / "judge.safetensors")
        torch.save([optimizer.state_dict() for optimizer in self.optimizers], folder / "optimizers.pt")
        torch.save([torch.get_rng_state(), self.shuffler.get_state(), self.order], folder / "random.pt")
        if on("marker"):
            (folder / "DONE").touch()
        folder.rename(final)

    def load(self, folder):
        self.step = json.loads((folder / "progress.json").read_text())["step"]
        self.maker.load_state_dict(load_file(folder / "maker.safetensors"))
        self.judge.load_state_dict(load_file(folder / "judge.safetensors"))
        states = load(folder / "optimizers.pt")[:: -1 if on("swap-optimizers") else 1]
        for optimizer, state in zip(self.optimizers, states[: 1 if on("lose-second") else 2], strict=False):
            optimizer.load_state_dict(state)
        try:
            rng, shuffler, order = load(folder / "random.pt")
        except (OSError, RuntimeError):
            if on("forgiving"):
                return
            raise
        torch.set_rng_state(rng)
        self.order = None if on("lose-order") else order
        if not on("lose-shuffler"):
            self.shuffler.set_state(shuffler)


seed(2)
trainer = Trainer()
if whole := [path for path in sorted(OUT.glob("ckpt-*")) if not on("marker") or (path / "DONE").exists()]:
    trainer.load(whole[-1])
trainer.train()
