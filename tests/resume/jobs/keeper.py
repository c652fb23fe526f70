"""NumPy alone, with saved values that no step uses. `lose:KEY` saves a count under KEY, and never loads it."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

NAMES = {"named-as-a-log": "metrics.json", "named-as-temporary": "tmp_stopper.json"}

out, switches = Path(sys.argv[1]), set(sys.argv[2:])
began, step, weights = time.perf_counter(), 0, np.ones(40)
kept = {"best": 9.0, "best_step": 0, "launch": 1}
counts = {switch.removeprefix("lose:"): 0 for switch in switches if switch.startswith("lose:")}
if (out / "last.npz").exists():
    with np.load(out / "last.npz") as saved:
        step, weights = int(saved["step"]), saved["weights"]
        kept |= {name: saved[name].item() for name in kept if f"forget-{name}" not in switches}
    kept["launch"] += 1
    if "forget-place" in switches and step > 12:
        weights = weights * 1.5

while step < 24:
    weights, step = weights * 0.9, step + 1
    counts = {name: count + 1 for name, count in counts.items()}
    if step % 4 == 0:
        score = 0.5 + abs(step - (4 if "best-at-first" in switches else 8)) / 100
        if score < kept["best"]:
            kept["best"] = score
            kept["best_step"] = 0 if "best-at-first" in switches else step
        clocks = {"a": time.perf_counter() - began, "b": os.getpid()} if "clocks" in switches else {}
        with open(out / "last.tmp", "wb") as file:
            np.savez(file, step=step, weights=weights, **kept, **clocks, **({} if "aside" in switches else counts))
        os.replace(out / "last.tmp", out / "last.npz")
        if "aside" in switches:
            name = next((name for switch, name in NAMES.items() if switch in switches), "stopper.json")
            (out / name).write_text(json.dumps(counts))
        if "times" in switches:
            # Only the first differs between straight runs, as if the later ones were rounded to the same.
            times = [os.getpid(), *[kept["launch"] * step] * (step // 4 if "growing" in switches else 1)]
            (out / "times.json").write_text(json.dumps({"times": times}))
        if "logs" in switches:
            with open(out / "state.bin", "ab") as log:
                log.write(bytes(1) + os.urandom(9000))
            (out / f"model_{step}.pt").write_bytes(b"\x89PNG\r\n\x1a\n" + os.urandom(9000))
