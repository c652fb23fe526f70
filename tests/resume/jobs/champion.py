"""It overfits, and keeps its best model in a file of its own."""

import threading
import time

import torch
from common import OUT, Net, examples, load, on, save, seed

seed(0)
inputs, targets = examples(8)
model = Net(dropout=0, norm=False)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
step, record = 0, 9.0
if (OUT / "last.pt").exists():
    state = load(OUT / "last.pt")
    model.load_state_dict(state["model"])
    step, record = state["step"], state.get("record", record)

while step < 12:
    optimizer.zero_grad()
    (model(inputs) - targets).square().mean().backward()
    optimizer.step()
    step += 1
    if on("logger"):
        logger = threading.Thread(target=(OUT / "progress").write_text, args=[f"{step} at {time.time()}"])
        logger.start()
        logger.join()
    if step % 3 == 0:
        if step / 10 < record:
            record = step / 10
            save(model.state_dict(), OUT / "best.pt")
        kept = {} if on("lose-record") else {"record": record}
        save({"model": model.state_dict(), "step": step, **kept}, OUT / "last.pt")
