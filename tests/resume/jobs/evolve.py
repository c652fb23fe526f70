"""An evolution strategy in plain Python, which saves JSON and keeps a diary."""

import json
import os
import random
import sys
from pathlib import Path

out, switches = Path(sys.argv[1]), set(sys.argv[2:])
state = {"generation": 0, "mean": [1.0] * 30, "log_sigma": -1.0, "next_id": 0, "parent": None}
if found := sorted(out.glob("gen_*.json")):
    saved = json.loads(found[-1].read_text())
    state |= {name: value for name, value in saved.items() if f"lose-{name}" not in switches}
    state["parent"] = str(found[-1])

if "dataset" in switches:
    (out / "points.bin").write_bytes(bytes(9000))

with open(out / "evolution.txt", "a", buffering=1) as diary:
    print("starting at", state["generation"], file=diary)
    while state["generation"] < 12:
        chance = random.Random(state["generation"])
        children = [[value + chance.gauss(0, 0.1) for value in state["mean"]] for _ in range(5)]
        state["mean"] = min(children, key=lambda child: sum(value * value for value in child))
        state |= {"generation": state["generation"] + 1, "next_id": state["next_id"] + 5}
        state["log_sigma"] -= 0.1
        if "diary" in switches:
            print(state["generation"], children, file=diary)
        if state["generation"] % 3 == 0:
            (out / "gen.tmp").write_text(json.dumps(state))
            os.replace(out / "gen.tmp", out / f"gen_{state['generation']:03}.json")
