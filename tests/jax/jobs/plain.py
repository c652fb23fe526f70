"""JAX with no library, and pickled checkpoints. usage: plain.py OUT [FAULT or STYLE]..."""

import os
import pickle
import signal
import sys

out, flags = sys.argv[1], set(sys.argv[2:])
if flags & {"sharded", "pmap"}:
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from jax.sharding import Mesh, NamedSharding, PartitionSpec  # noqa: E402

STEPS = 12
source = np.random.default_rng(0)
X = source.normal(size=(32, 4)).astype("f4")
Y = X.sum(1)


def loss_of(params, key, x, y):
    hidden = jnp.tanh(x @ params["w1"]) * (jax.random.uniform(key, (8,)) > 0.2)
    return ((hidden @ params["w2"] - y) ** 2).mean()


def descend(params, momentum, grads, lr):
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, grads)
    return jax.tree.map(lambda p, m: p - lr * m, params, momentum), momentum


def train_step(params, momentum, key, x, y, lr):
    loss, grads = jax.value_and_grad(loss_of)(params, key, x, y)
    if "pmap" in flags:
        grads = jax.lax.pmean(grads, "devices")
    return *descend(params, momentum, grads, lr), loss


def several_steps(params, momentum, key, x, y, lr):
    def body(carry, batch):
        *carry, loss = train_step(*carry, key, *batch, lr)
        return tuple(carry), loss

    carry, losses = jax.lax.scan(body, (params, momentum), (x.reshape(2, 4, 4), y.reshape(2, 4)))
    return *carry, losses[-1]


def in_two_calls(params, momentum, key, x, y, lr):
    loss, grads = gradients(params, key, x, y)
    return *apply(params, momentum, grads, lr), loss


def on_each_device(params, momentum, key, x, y, lr):
    params, momentum, losses = mapped(params, momentum, key, x.reshape(2, 4, 4), y.reshape(2, 4), lr)
    return params, momentum, losses[0]


def place(tree):
    if "pmap" in flags:
        return jax.tree.map(lambda leaf: leaf if "loaded" in flags else np.stack([leaf] * 2), tree)
    if "sharded" not in flags:
        return jax.device_put(tree)
    return jax.device_put(tree, NamedSharding(Mesh(jax.devices(), "devices"), PartitionSpec("devices")))


def main():
    params = {"w1": source.normal(size=(4, 8)).astype("f4"), "w2": source.normal(size=8).astype("f4")}
    params, momentum, average = place(params), place(jax.tree.map(np.zeros_like, params)), place(params)
    seed = int.from_bytes(os.urandom(2)) if "unseeded" in flags else 1
    key, sampler, done = jax.random.key(seed), np.random.default_rng(2), 0
    step = jax.jit(
        several_steps if "scan" in flags else train_step, donate_argnums=() if "warm-up" in flags else (0, 1)
    )
    if "ahead" in flags:
        step = step.lower(params, momentum, key, X[:8], Y[:8], 0.1).compile()
    step = in_two_calls if flags & {"split", "eager"} else on_each_device if "pmap" in flags else step

    if os.path.exists(f"{out}/last.pkl"):
        with open(f"{out}/last.pkl", "rb") as file:
            saved = pickle.load(file)
        flags.add("loaded")
        done, params = saved["step"], place(saved["params"])
        if "weights-rounded" in flags:
            params = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16).astype(jnp.float32), params)
        if "momentum-lost" not in flags:
            momentum = place(saved["momentum"])
        average = place(saved["params" if "average-lost" in flags else "average"])
        if "key-lost" not in flags:
            key = jax.random.wrap_key_data(saved["key"])
        if "sampler-lost" not in flags:
            sampler.bit_generator.state = saved["sampler"]
    if "warm-up" in flags:
        step(params, momentum, key, X[:8], Y[:8], 0.1)

    for count, number in enumerate(range(done + 1, STEPS + 1), 1):
        key, subkey = jax.random.split(key)
        rows = sampler.integers(32, size=8)
        lr = 0.05 / (count if "schedule-lost" in flags else number)
        given = params["w1"]
        params, momentum, _ = step(params, momentum, subkey, X[rows], Y[rows], lr)
        assert flags & {"split", "eager", "warm-up", "pmap"} or count == 1 or given.is_deleted(), "it was not donated"
        average = follow(average, params)
        if number % 4 == 0 or stopping:
            state = jax.tree.map(np.array, {"params": params, "momentum": momentum, "average": average})
            state |= {"step": number, "key": np.array(jax.random.key_data(key)), "sampler": sampler.bit_generator.state}
            with open(f"{out}/last.pkl" if "in-place" in flags else f"{out}/last.tmp", "wb") as file:
                pickle.dump(state, file)
            os.replace(file.name, f"{out}/last.pkl")
        if stopping:
            return


gradients, apply = jax.value_and_grad(loss_of), descend
if "split" in flags:
    gradients, apply = jax.jit(gradients), jax.jit(apply)
mapped = jax.pmap(train_step, "devices", in_axes=(0, 0, None, 0, 0, None))
follow = jax.jit(lambda average, params: jax.tree.map(lambda a, p: 0.9 * a + 0.1 * p, average, params))
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
main()
