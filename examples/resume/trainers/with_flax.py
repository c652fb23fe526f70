"""Flax NNX with Orbax's asynchronous saves. It saves the parameters and the optimizer, and so loses dropout's key.

usage: with_flax.py OUT [--fixed]
"""

import sys

import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

out, fixed = sys.argv[1], "--fixed" in sys.argv
X = np.random.default_rng(0).normal(size=(64, 4)).astype("f4")
Y = X.sum(1, keepdims=True)

rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs), nnx.Linear(8, 1, rngs=rngs))
optimizer = nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer, x, y):
    loss, grads = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


def state():
    return {"model": nnx.state(model) if fixed else nnx.state(model, nnx.Param), "optimizer": nnx.state(optimizer)}


with ocp.CheckpointManager(out, options=ocp.CheckpointManagerOptions(max_to_keep=2)) as manager:
    if done := manager.latest_step() or 0:
        restored = manager.restore(done, args=ocp.args.StandardRestore(state()))
        nnx.update(model, restored["model"])
        nnx.update(optimizer, restored["optimizer"])
    for step in range(done, 18):
        epoch, position = divmod(step, 6)
        rows = np.random.default_rng(epoch).permutation(64)[8 * position :][:8]
        print(step + 1, train_step(model, optimizer, X[rows], Y[rows]))
        if (step + 1) % 4 == 0:
            manager.save(step + 1, args=ocp.args.StandardSave(state()))
