"""Flax NNX with Optax, and pickled checkpoints. usage: with_nnx.py OUT [FAULT or STYLE]..."""

import os
import pickle
import sys

import jax
import numpy as np
import optax
from flax import nnx

out, flags = sys.argv[1], set(sys.argv[2:])
X = np.random.default_rng(0).normal(size=(48, 4)).astype("f4")
Y = X.sum(1, keepdims=True)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(4, 8, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.last = nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(self.norm(self.first(x))))


@nnx.jit(graph="tree-mode" not in flags)
def train_step(model, optimizer, metrics, x, y):
    loss, grads = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
    optimizer.update(model, grads)
    metrics.update(loss=loss)
    return loss


@nnx.jit
def eval_step(model, metrics):
    metrics.update(loss=((model(X) - Y) ** 2).mean())


model = Net(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
PARTS = {
    "params": (model, nnx.Param),
    "statistics": (model, nnx.BatchStat),
    "count": (model, nnx.RngCount),
    "optimizer": (optimizer, ...),
}
done = 0
if os.path.exists(f"{out}/last.pkl"):
    with open(f"{out}/last.pkl", "rb") as file:
        saved = pickle.load(file)
    done = saved["step"]
    for name in PARTS.keys() - flags:
        state = nnx.state(*PARTS[name])
        nnx.replace_by_pure_dict(state, jax.device_put(saved[name]))
        nnx.update(PARTS[name][0], state)

for step in range(done, 12):
    model.train()
    train_step(model, optimizer, metrics, X[4 * step :][:4], Y[4 * step :][:4])
    if step % 6 == 5:
        model.eval()
        eval_step(model, metrics)
        metrics.reset()
    if step % 4 == 3:
        with open(f"{out}/last.tmp", "wb") as file:
            parts = {name: jax.device_get(nnx.to_pure_dict(nnx.state(*part))) for name, part in PARTS.items()}
            pickle.dump({"step": step + 1, **parts}, file)
        os.replace(file.name, f"{out}/last.pkl")
