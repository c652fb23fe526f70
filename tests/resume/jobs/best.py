"""The best weights stay in memory, in one of several forms, and only `saved` saves them. Other copies are no state."""

import copy
import io
import types

import torch
from common import OUT, Net, examples, load, on, save, seed

SCORES = (0.9, 0.7, 0.6, 0.5, 0.4) if on("improving") else (0.9, 0.7, 0.8, 0.85, 0.95)


def copied():
    if on("model"):
        return copy.deepcopy(model)
    if on("flat"):
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if on("with-step"):
        return {"model": weights, "step": step}
    if on("bytes"):
        buffer = io.BytesIO()
        torch.save(weights, buffer)
        return buffer.getvalue()
    return [*kept, weights] if on("list") else weights


seed(0)
inputs, targets = examples(16)
model = Net(dropout=0, norm=False)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
step, record, checkpoint, previous, shown = 0, 9.0, None, None, None
stopper = types.SimpleNamespace()
if on("scratch"):
    exported = None
if not on("unbound") and not on("attribute"):
    kept = [] if on("list") else None
if (OUT / "last.pt").exists():
    checkpoint = load(OUT / "last.pt")
    model.load_state_dict(checkpoint["model"])
    step, record = checkpoint["step"], checkpoint.get("record", record)
    if on("saved") or on("guess"):
        kept = checkpoint["kept"] if on("saved") else copied()
    if on("attribute") and on("saved"):
        stopper.kept = kept
        del kept
    checkpoint = None

while step < 16:
    optimizer.zero_grad()
    (model(inputs) - targets).square().mean().backward()
    previous = model.first.weight.detach().clone()
    optimizer.step()
    step += 1
    if step % 2 == 0:
        evaluated = copy.deepcopy(model).eval()
    if step % 3 == 0:
        shown = inputs.clone()  # only by chance in the shape of a weight
        score = SCORES[step // 3 - 1]
        if score < record and on("attribute"):
            stopper.kept = copied()
        elif score < record:
            kept = copied()
        record = min(record, score)
        if on("scratch"):
            exported = copied()
        if on("own-file"):
            save(model.state_dict(), OUT / "model.pt")
        checkpoint = {"model": copy.deepcopy(model.state_dict()), "step": step}
        checkpoint |= {} if on("lose-record") else {"record": record}
        if on("saved"):
            checkpoint["kept"] = stopper.kept if on("attribute") else kept
        save(checkpoint, OUT / "last.pt")
