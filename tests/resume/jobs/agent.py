"""Reinforcement learning: a replay buffer, a target network, and bare tensors with optimizers of their own.

It writes larger files than its checkpoints, and more often. A checkpoint's name holds a score of either sign.
"""

import collections
import copy
import sys
from pathlib import Path

import numpy as np
import torch
from common import OUT, Net, load, on, save, seed

seed(6)
actor = Net(dropout=0, norm=False)
target = copy.deepcopy(actor)
log_alpha, offset = torch.zeros((), requires_grad=True), torch.zeros(2, requires_grad=True)
optimizers = [torch.optim.Adam(weights, 0.01) for weights in (actor.parameters(), [log_alpha], [offset])]
world, replay = np.random.default_rng(1), collections.deque(maxlen=12)
counts = {"update": 0, "total_time_steps": 0, "next_episode_id": 0, "preemptions": 0}
saved = sorted(OUT.glob("agent_*" if on("any-file") else "agent_*.pt"))
if sys.argv[-2] == "--resume" or (saved and not on("needs-flag")):
    state = load(Path(sys.argv[-1]) if on("needs-flag") else saved[-1])
    actor.load_state_dict(state["actor"])
    target.load_state_dict(state["actor" if on("lose-target") else "target"])
    log_alpha.data, offset.data = state["log_alpha"].data, state["offset"].data
    for optimizer, own in zip(optimizers[: 2 if on("lose-third") else 3], state["optimizers"], strict=False):
        optimizer.load_state_dict(own)
    world.bit_generator.state = state["world"]
    replay.extend([] if on("lose-replay") else state["replay"])
    counts |= {name: value for name, value in state["counts"].items() if not on(f"lose-{name}")}
    counts["preemptions"] += 1

while counts["update"] < 14:
    replay.extend(torch.from_numpy(world.normal(size=(4, 6))).float())
    batch = torch.stack([replay[place] for place in world.integers(len(replay), size=4)])
    with torch.no_grad():
        goal = batch[:, :2] + 0.5 * target(batch)
    loss = ((actor(batch) + offset - goal).square().mean() * log_alpha.exp()) - 0.1 * log_alpha
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        for slow, fast in zip(target.parameters(), actor.parameters(), strict=True):
            slow.lerp_(fast, 0.05)
    for name, more in (("update", 1), ("total_time_steps", 4), ("next_episode_id", 1)):
        counts[name] += more
    update = counts["update"]
    if on("rollouts"):
        np.save(OUT / f"rollout_{update}.npy", np.full(9000, loss.item()))
    if on("diary"):
        with open(OUT / "train.txt", "a") as diary:
            print(update, *[loss.item()] * 400, file=diary)
    if update % 6 == 0:
        state = {"actor": actor.state_dict(), "target": target.state_dict(), "log_alpha": log_alpha, "offset": offset}
        state |= {"optimizers": [optimizer.state_dict() for optimizer in optimizers], "counts": counts}
        state |= {"world": world.bit_generator.state, "replay": list(replay)}
        save(state, OUT / f"agent_{update:03}_reward={update - 9.5:.1f}.pt")
