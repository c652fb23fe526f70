"""torch.func, with no backward() at all. The state is in slots, and saves take turns between two files."""

import dataclasses

import torch
from common import OUT, Net, examples, load, on, save, seed
from torch.func import functional_call, grad


@dataclasses.dataclass(slots=True)
class State:
    picker: torch.Generator
    average: dict
    step: int = 0


def loss(weights, inputs, targets):
    return (functional_call(model, weights, (inputs,)) - targets).square().mean()


seed(7)
inputs, targets = examples(32)
model = Net(dropout=0, norm=False)
weights = dict(model.named_parameters())
optimizer = torch.optim.RMSprop(weights.values())
run = State(torch.Generator().manual_seed(1), {name: weight.detach().clone() for name, weight in weights.items()})
if slots := [load(path) for path in sorted(OUT.glob("slot_?.pt"))]:
    state = slots[0] if on("first-slot") else max(slots, key=lambda slot: slot["step"])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    run.step, run.average = state["step"], state.get("average", run.average)
    if not on("lose-picker"):
        run.picker.set_state(state["picker"])
begun = run.step if on("lose-warm-up") else 0

while run.step < 14:
    optimizer.param_groups[0]["lr"] = 0.01 * min((run.step - begun) / 4, 1)
    rows = torch.randint(32, (4,), generator=run.picker)
    for name, gradient in grad(loss)(weights, inputs[rows], targets[rows]).items():
        weights[name].grad = gradient.detach()
    optimizer.step()
    for name, mean in run.average.items():
        mean.lerp_(weights[name].detach(), 0.1)
    run.step += 1
    if run.step % 3 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": run.step}
        state |= {"picker": run.picker.get_state()} | ({} if on("lose-average") else {"average": run.average})
        save(state, OUT / f"slot_{'ba'[run.step // 3 % 2]}.pt")
