"""It saves at the top of the loop, with the next batch already drawn, and links `latest` to the new folder."""

import json
import os

import torch
from common import OUT, Net, examples, load, on, seed

seed(8)
inputs, targets = examples(64)
model = Net()
optimizer = torch.optim.AdamW(model.parameters(), 0.3)
root = OUT / ("tmp" if on("odd-folder") else "saves")
stopper, shown, step, resumed_at = {"lowest_loss": 9.0, "wait": 0}, [], 0, None


def draw():
    rows = torch.randint(64, (8,))
    return inputs[rows], targets[rows]


batch = draw()
if on("lock"):
    if (lock := OUT.parent / "lock").is_symlink():
        os.unlink(lock)
        raise SystemExit("another run holds the lock")
    lock.symlink_to("held")
if (root / "latest").exists():
    model.load_state_dict(load(root / "latest/model.pt"))
    optimizer.load_state_dict(load(root / "latest/optimizer.pt"))
    rng, drawn = load(root / "latest/ahead.pt")
    if not on("lose-torch-rng"):
        torch.set_rng_state(rng)
    batch = draw() if on("draw-again") else drawn
    notes = json.loads((root / "latest/trainer.json").read_text())
    step = resumed_at = notes["step"]
    stopper |= {name: value for name, value in notes["callbacks"]["stopper"].items() if not on(f"lose-{name}")}
    shown = [] if on("lose-history") else notes["history"]

while step < 14:
    if step % 4 == 0 and step != resumed_at:
        score = 0.5 + abs(step - 4) / 10
        stopper["wait"] = 0 if score < stopper["lowest_loss"] else stopper["wait"] + 1
        stopper["lowest_loss"] = min(score, stopper["lowest_loss"])
        shown.append(score)
        folder = root / f"iter{step}"
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), folder / "model.pt")
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")
        torch.save([torch.get_rng_state(), batch], folder / "ahead.pt")
        torch.save({"best_k": {str(root / "iter4"): torch.tensor(0.5)}}, folder / "kept.pt")
        notes = {"step": step, "callbacks": {"stopper": stopper}, "history": shown}
        (folder / "trainer.json").write_text(json.dumps(notes))
        if not (on("stale-link") and step > 4):
            (root / "next").symlink_to(folder.name)
            os.replace(root / "next", root / "latest")
    if on("preview") and (step - (resumed_at or 0)) % 5 == 2:
        torch.randn(4)
    loss = (model(batch[0]) - batch[1]).square().mean()
    batch = draw()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    step += 1
