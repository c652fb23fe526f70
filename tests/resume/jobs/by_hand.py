"""NumPy alone, so that the probe sees no step."""

import os
import sys
import time
from pathlib import Path

import numpy as np

out, switches = Path(sys.argv[1]), set(sys.argv[2:])
inputs = np.random.default_rng(0).normal(size=(64, 40))
step, weights, velocity = 0, np.zeros(40), np.zeros(40)
found = sorted(out.glob("state*.npz"))
if found and "ignore-checkpoint" not in switches:
    with np.load(found[-1]) as saved:
        if "read-and-ignore" not in switches:
            step, weights = int(saved["step"]), saved["weights"]
            velocity = velocity if "lose-momentum" in switches else saved["velocity"]

while step < 24:
    batch = inputs[np.random.default_rng(None if "unseeded" in switches else step).integers(64, size=8)]
    velocity = 0.9 * velocity + batch.T @ (batch @ weights - batch[:, 0])
    weights, step = weights - 0.001 * velocity, step + 1
    if step % 4 == 0 and "never-save" not in switches:
        path = out / ("state.npz" if "one-file" in switches else f"state-{step:03}.npz")
        written = path if "not-atomic" in switches else out / "writing.tmp"
        with open(written, "wb") as file:
            idle = {"np.1": np.random.get_state()[1]} if "idle-generator" in switches else {}
            np.savez(file, step=step, weights=weights, velocity=velocity, saved_at=time.time(), **idle)
        os.replace(written, path)
        if "keep-one" in switches:
            (out / f"state-{step - 4:03}.npz").unlink(missing_ok=True)
        if "slow" in switches:
            time.sleep(0.3)
