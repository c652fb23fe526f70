"""A program written against the first release. `python program.py FOLDER` stores there what that release makes."""

import json
import math
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import samerun

JOB = [sys.executable, str(Path(__file__).with_name("job.py"))]
ALGORITHMS = ("xxh3", "blake3", "sha256")


def state(scale=1):
    return {f"layers.{i}.weight": np.arange(i, i + 24, dtype="f4").reshape(4, 6) * scale for i in range(2)}


def log(seed, factor=1):
    noise = random.Random(seed)
    loss = [round(factor * (2 + 4 * math.exp(-step / 8)) + noise.gauss(0, 0.01), 4) for step in range(40)]
    step_time = [round(factor * noise.gauss(0.5, 0.001), 4) for _ in range(40)]
    return {"loss": loss, "step_time": step_time}


def record(folder):
    command = [sys.executable, "-m", "samerun", "run", "--record", folder, "--", *JOB]
    subprocess.run(command, check=True)


def reports(stored, scratch):
    """A report of each check that starts no job, made from the stored files."""
    checkpoint = stored / "run" / "step-1"
    np.savez(scratch / "model.npz", **state(2))
    (scratch / "log.csv").write_text("step,loss\n1,2.5\n2,2.25\n")
    return {
        "show": samerun.show(checkpoint, sha256=True, fingerprint=True, stats=True),
        "diff": samerun.diff({**state(), "step": 1, "gone": 1}, {**state(2), "step": 2}),
        "diff of traces": samerun.diff(stored / "trace", stored / "trace"),
        "seal": samerun.seal(scratch / "model.npz"),
        "verify": samerun.verify(checkpoint),
        "verify of other bytes": samerun.verify(scratch / "model.npz", seal=stored / "xxh3.samerun-seal"),
        "latest": samerun.latest(stored / "run"),
        "metrics": samerun.metrics(scratch / "log.csv"),
        "baseline": samerun.baseline([log(0), log(1), log(2)], output=scratch / "baseline.json"),
        "gate": samerun.gate(stored / "baseline.json", log(7), e2e_time=20),
        "gate of a worse run": samerun.gate(stored / "baseline.json", log(7, 1.5), e2e_time=30),
        "unreadable": samerun.show(scratch / "absent"),
    }


def reports_of_jobs():
    return {"repeat": samerun.repeat(JOB), "resume": samerun.resume([*JOB, "{out}"])}


def outline(report):
    """What a script may count on: the verdict, the causes, and the path of each JSON field."""
    causes = sorted({finding.cause for finding in report.findings})
    return [report.verdict, *causes, *sorted(set(_paths(report.to_dict(), "")))]


def _paths(value, path):
    if isinstance(value, dict):
        for name, item in value.items():
            yield f"{path}.{name}"
            yield from _paths(item, f"{path}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{path}[]")


def store(folder, scratch):
    checkpoint = folder / "run" / "step-1"
    checkpoint.mkdir(parents=True)
    np.savez(checkpoint / "model.npz", **state())
    (checkpoint / "config.json").write_text('{"step": 1}\n')
    samerun.seal(checkpoint)
    roots = {}
    for algorithm in ALGORITHMS:
        output = folder / f"{algorithm}.samerun-seal"
        roots[algorithm] = samerun.seal(checkpoint / "model.npz", algorithm=algorithm, output=output).root
    times = [20, 20.1, 19.9, 20.05, 19.95]
    samerun.baseline([log(seed) for seed in range(5)], output=folder / "baseline.json", e2e_time=times)
    record(folder / "trace")
    made = reports(folder, scratch) | reports_of_jobs()
    facts = {
        "roots": roots,
        "fingerprint": made["show"].fingerprint,
        "tensors": made["show"].tensors,
        "reports": {name: outline(report) for name, report in made.items()},
    }
    (folder / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        store(Path(sys.argv[1]), Path(temporary))
