"""Federated rounds: models and optimizers come and go. Whole objects are pickled, into a folder with a random name."""

import copy
import random
import uuid

import torch
from common import OUT, Net, examples, load, on, save, seed


def chooser(state=None):
    chance = random.Random(5)
    if state:
        chance.setstate(state)
    return lambda: chance.sample(range(32), 4), chance.getstate


seed(5)
inputs, targets = examples(32)
fresh = Net(norm=False)
server, champion, done, (choose, choosers_state) = fresh, None, 0, chooser()
momentum = [torch.zeros_like(weight) for weight in server.parameters()]
folder = next(OUT.glob("run-*"), OUT / f"run-{uuid.uuid4() if on('random-folder') else 0}")
folder.mkdir(exist_ok=True)
if resumed := (folder / "server.pt").exists():
    state = load(folder / "server.pt")
    if on("pickle"):
        server = fresh if on("lose-server") else state["server"]
    elif not on("lose-server"):
        server.load_state_dict(state["server"])
    done, momentum = state["done"], momentum if on("lose-momentum") else state["momentum"]
    champion = None if on("lose-champion") else state["champion"]
    choose, choosers_state = chooser(None if on("lose-chooser") else state["chooser"])
    torch.set_rng_state(state["rng"])

while done < 6:
    client = copy.deepcopy(server)
    optimizer = torch.optim.SGD(client.parameters(), 0.1, momentum=0.5)
    for _ in range(2):
        rows = choose()
        optimizer.zero_grad()
        (client(inputs[rows]) - targets[rows]).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        for velocity, old, new in zip(momentum, server.parameters(), client.parameters(), strict=True):
            old += velocity.mul_(0.9).add_(new - old)
    done += 1
    if on("champion") and done % 2:  # only to show at the end
        champion = copy.deepcopy(server)
    state = {"server": server if on("pickle") else server.state_dict(), "momentum": momentum, "done": done}
    state |= {} if on("lose-champion") else {"champion": champion}
    state |= {} if on("drop-spread") and resumed else {"spread": inputs.std(0)}
    save(state | {"chooser": choosers_state(), "rng": torch.get_rng_state()}, folder / "server.pt")
