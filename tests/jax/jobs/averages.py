"""Keeps an average of the weights in one of several forms, and saves it only with `saved`."""

import os
import pickle
import sys

import jax
import numpy as np

out, form, *flags = sys.argv[1:]
PATH = os.path.join(out, "last.pkl")
INPUTS, TARGETS = (np.random.default_rng(size).normal(size=(12, 8, size)).astype("f4") for size in (4, 2))


@jax.jit
def train_step(weight, inputs, targets):
    return weight - 0.05 * jax.grad(lambda weight: ((inputs @ weight - targets) ** 2).mean())(weight)


def main():
    weight, start = jax.numpy.ones((4, 2)), 0
    kept = {"bare": weight, "numpy": {"weight": np.ones((4, 2), "f4")}, "snapshots": []}.get(form)
    if os.path.exists(PATH):
        with open(PATH, "rb") as file:
            state = pickle.load(file)
        weight, start, kept = state["weight"], state["step"], state.get("kept", kept)
    for step in range(start, len(INPUTS)):
        weight = train_step(weight, INPUTS[step], TARGETS[step])
        if form == "bare":
            kept = 0.9 * kept + 0.1 * weight
        elif form == "numpy":
            kept = {"weight": 0.9 * kept["weight"] + 0.1 * np.asarray(weight)}
        elif form == "late":
            kept = weight if kept is None else 0.9 * kept + 0.1 * weight
        elif form == "best":
            kept = {"weight": weight} if step % 4 == 3 else kept
        elif step % 2:
            kept.append({"weight": weight})
        if step % 4 == 3:
            state = {"weight": weight, "step": step + 1} | ({"kept": kept} if "saved" in flags else {})
            with open(f"{PATH}.tmp", "wb") as file:
                pickle.dump(jax.device_get(state), file)
            os.replace(f"{PATH}.tmp", PATH)


main()
