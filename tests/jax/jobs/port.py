"""One small model in three frameworks, with the same weights. usage: port.py torch|linen|nnx [FAULT or STYLE]..."""

import sys

import numpy as np

framework, flags = sys.argv[1], set(sys.argv[2:])
source = np.random.default_rng(0)
SHAPES = {"up": (6, 16), "up_bias": (16,), "scale": (16,), "shift": (16,), "down": (16, 3), "down_bias": (3,)}
W = {name: source.normal(size=shape).astype("f4") for name, shape in SHAPES.items()}
BATCHES = source.normal(size=(2, 4, 6)).astype("f4")
EPSILON, IS_TANH = 1e-2 if "epsilon" in flags else 1e-5, "tanh-gelu" in flags
if "weight" in flags:
    W["down"][2, 1] += 1


def in_torch():
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 3))
    for parameter, weight in zip(model.parameters(), W.values(), strict=True):
        parameter.data = torch.from_numpy(weight.T.copy())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in BATCHES:
        with torch.set_grad_enabled("train" in flags):
            loss = model(torch.from_numpy(batch)).sum()
        if "train" in flags:
            loss.backward()
            optimizer.step()


def in_linen():
    import flax.linen as nn
    import jax

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.LayerNorm(EPSILON, name="norm")(nn.Dense(16, name="up")(x))
            return nn.Dense(3, name="down")(nn.gelu(x, approximate=IS_TANH))

    jax.eval_shape(Net().init, jax.random.key(0), BATCHES[0])
    params = {name: {"kernel": W[name], "bias": W[f"{name}_bias"]} for name in ("up", "down")}
    params["norm"] = {"scale": W["scale"], "bias": W["shift"]}

    def loss_of(params, batch):
        return Net().apply({"params": params}, batch).sum()

    step = jax.jit(jax.grad(loss_of) if "train" in flags else loss_of)
    for batch in BATCHES:
        step(params, batch)


def in_nnx():
    from flax import nnx

    def initial(name):
        return lambda *_: W[name]

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.up = nnx.Linear(6, 16, kernel_init=initial("up"), bias_init=initial("up_bias"), rngs=rngs)
            self.norm = nnx.LayerNorm(
                16, epsilon=EPSILON, scale_init=initial("scale"), bias_init=initial("shift"), rngs=rngs
            )
            self.down = nnx.Linear(16, 3, kernel_init=initial("down"), bias_init=initial("down_bias"), rngs=rngs)

        def __call__(self, x):
            return self.down(nnx.gelu(self.norm(self.up(x)), approximate=IS_TANH))

    def loss_of(model, batch):
        return model(batch).sum()

    model, step = Net(nnx.Rngs(0)), nnx.jit(nnx.grad(loss_of) if "train" in flags else loss_of)
    for batch in BATCHES:
        step(model, batch)


{"torch": in_torch, "linen": in_linen, "nnx": in_nnx}[framework]()
