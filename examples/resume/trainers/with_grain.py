"""Grain's iterator, saved with Orbax. One batch is put on the device ahead of its step, and a restart skips that one.

usage: with_grain.py OUT [--fixed]
"""

import sys

import grain
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

out, fixed = sys.argv[1], "--fixed" in sys.argv
X = np.random.default_rng(0).normal(size=(48, 4)).astype("f4")
batches = iter(grain.MapDataset.source(X).shuffle(seed=0).repeat().batch(8).to_iter_dataset())
tx = optax.adamw(1e-2)
params = {"w": np.ones((4, 1), "f4")}
state = {"params": params, "opt_state": tx.init(params)}


@jax.jit
def train_step(state, x):
    grads = jax.grad(lambda params: ((x @ params["w"] - x[:, :1]) ** 2).mean())(state["params"])
    updates, opt_state = tx.update(grads, state["opt_state"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}


with ocp.CheckpointManager(out) as manager:
    if done := manager.latest_step() or 0:
        items = ocp.args.Composite(state=ocp.args.StandardRestore(state), data=ocp.args.JsonRestore())
        restored = manager.restore(done, args=items)
        state = restored.state
        batches.set_state(restored.data)
    following = jax.device_put(next(batches))
    for step in range(done + 1, 19):
        position = batches.get_state()
        batch, following = following, jax.device_put(next(batches))
        state = train_step(state, batch)
        if step % 4 == 0:
            data = ocp.args.JsonSave(position if fixed else batches.get_state())
            manager.save(step, args=ocp.args.Composite(state=ocp.args.StandardSave(state), data=data))
