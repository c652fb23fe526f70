"""Flax Linen with Optax, and Orbax's asynchronous saves. usage: with_linen.py OUT [FAULT or STYLE]..."""

import functools
import signal
import sys
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training import train_state

out, flags = sys.argv[1], set(sys.argv[2:])
X = np.random.default_rng(0).normal(size=(32, 4)).astype("f4")
Y = X.sum(1, keepdims=True)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(8, use_bias=False)(x))
        return nn.Dense(1)(nn.Dropout(0.2, deterministic=not train)(x))


class State(train_state.TrainState):
    batch_stats: Any
    average: Any
    key: Any


def gradients(state, x, y):
    key, subkey = jax.random.split(state.key)

    def loss_of(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        predicted, changed = state.apply_fn(variables, x, rngs={"dropout": subkey}, mutable="batch_stats")
        return ((predicted - y) ** 2).mean(), changed

    (loss, changed), grads = jax.value_and_grad(loss_of, has_aux=True)(state.params)
    return grads, loss, changed | {"key": key}


def apply(state, grads, changed):
    state = state.apply_gradients(grads=grads, **changed)
    return state.replace(average=optax.incremental_update(state.params, state.average, 0.1))


@functools.partial(jax.jit, static_argnames="verbose", donate_argnums=0)
def train_step(state, x, y, verbose=False):
    grads, loss, changed = gradients(state, x, y)
    return apply(state, grads, changed), loss


@jax.jit
def evaluate(state):
    return state.apply_fn({"params": state.average, "batch_stats": state.batch_stats}, X, train=False).mean()


def main():
    variables = jax.jit(Net().init)(jax.random.PRNGKey(0), X[:1])
    tx = optax.adamw(optax.cosine_decay_schedule(1e-2, 12))
    average = jax.tree.map(np.array, variables["params"])
    state = State.create(apply_fn=Net().apply, tx=tx, average=average, key=jax.random.PRNGKey(1), **variables)
    jitted = jax.jit(gradients)
    with ocp.CheckpointManager(out, options=ocp.CheckpointManagerOptions(max_to_keep=2)) as manager:
        done = manager.latest_step() or 0
        if done:
            lost = {name: getattr(state, name) for name in flags & {"opt_state", "batch_stats", "average", "key"}}
            state = manager.restore(done, args=ocp.args.StandardRestore(state)).replace(**lost)
        evaluate(state)
        for count, step in enumerate(range(done, 12)):
            epoch, position = divmod(count if "position" in flags else step, 8)
            rows = np.random.default_rng(epoch).permutation(32)[4 * position :][:4]
            if "eager-optax" in flags:
                grads, _, changed = jitted(state, X[rows], Y[rows])
                state = apply(state, grads, changed)
            else:
                state, _ = train_step(state, X[rows], Y[rows], verbose=False)
            if (step + 1) % 3 == 0 or stopping:
                evaluate(state)
                manager.save(step + 1, args=ocp.args.StandardSave(state))
            if stopping:
                return


stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
main()
