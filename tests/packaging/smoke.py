"""Use an installed samerun as someone with no torch would: `python smoke.py KERNEL [TORCH]`.

`--version` must name KERNEL. TORCH is a folder of packages with torch, which only the jobs of `locate` get.
"""

import importlib.resources
import importlib.util
import json
import math
import os
import random
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

SMALL_JOB = Path(__file__).resolve().parent.parent / "locate" / "small.py"


def run(status, *arguments):
    done = subprocess.run([Path(sys.executable).with_name("samerun"), *arguments], capture_output=True, text=True)
    assert done.returncode == status, (arguments, done.returncode, done.stdout, done.stderr)
    return done.stdout


def causes(status, *arguments):
    reports = ["--json", "--html", "report.html", "--junit", "report.xml", "--markdown", "report.md"]
    return [finding["cause"] for finding in json.loads(run(status, *arguments, *reports))["findings"]]


def save(path, weight):
    save_all(path, {"weight": weight})


def save_all(path, tensors):
    entries, data = {}, b""
    for key, tensor in tensors.items():
        entries[key] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [len(data), len(data) + tensor.nbytes]}
        data += tensor.tobytes()
    header = json.dumps(entries).encode()
    Path(path).write_bytes(len(header).to_bytes(8, "little") + header + data)


def match_by_a_convention():
    """Only litgpt's convention can tell that every layer has its keys and values in the wrong order."""
    noise = np.random.default_rng(1)
    original, good, bad = {}, {}, {}
    for layer in range(2):
        q, k, v, o = noise.standard_normal((4, 16, 16), "f4")
        for name, weight in zip("qkvo", (q, k, v, o), strict=True):
            original[f"model.layers.{layer}.self_attn.{name}_proj.weight"] = weight
        for state, order in ((good, [q, k, v]), (bad, [q, v, k])):
            state[f"transformer.h.{layer}.attn.qkv.weight"] = np.concatenate(order)
            state[f"transformer.h.{layer}.attn.proj.weight"] = o
    for name, state in (("original", original), ("good", good), ("bad", bad)):
        save_all(f"{name}.safetensors", state)
    assert json.loads(run(0, "match", "--json", "original.safetensors", "good.safetensors"))["convention"] == "litgpt"
    assert "layout" in causes(1, "match", "original.safetensors", "bad.safetensors")


def locate(torch_folder):
    job = f"PYTHONPATH={shlex.quote(torch_folder)} {shlex.join([sys.executable, str(SMALL_JOB)])}"
    assert causes(0, "locate", job, job) == []
    assert causes(1, "locate", job, f"{job} relu") == ["forward"]


def log(seed, factor=1.0):
    noise = random.Random(seed)
    losses = (factor * (2 + 4 * math.exp(-step / 40) + noise.gauss(0, 0.01)) for step in range(200))
    Path(f"{seed}.jsonl").write_text("".join(json.dumps({"step": i, "loss": x}) + "\n" for i, x in enumerate(losses)))
    return f"{seed}.jsonl"


def main(kernel, torch_folder=None):
    assert importlib.util.find_spec("torch") is None
    package = importlib.resources.files("samerun")
    assert "site-packages" in str(package)
    assert all(package.joinpath(name).is_file() for name in ("py.typed", "report.schema.json"))
    assert kernel in run(0, "--version")
    assert subprocess.run([sys.executable, "-m", "samerun", "--help"], capture_output=True).returncode == 0

    weight = np.random.default_rng(0).standard_normal((64, 64), "f4")
    save("a.safetensors", weight)
    save("b.safetensors", weight)
    save("c.safetensors", 2 * weight)
    assert "weight" in run(0, "show", "a.safetensors")
    assert causes(0, "diff", "a.safetensors", "b.safetensors") == []
    assert causes(1, "diff", "a.safetensors", "c.safetensors") == ["scaled"]
    assert "<svg" in Path("report.html").read_text()
    assert causes(0, "match", "a.safetensors", "c.safetensors") == []
    match_by_a_convention()
    if torch_folder:
        locate(torch_folder)

    run(0, "seal", "b.safetensors")
    assert causes(0, "verify", "b.safetensors") == []
    save("b.safetensors", -weight)
    assert "corrupt" in causes(1, "verify", "b.safetensors")

    run(0, "baseline", *map(log, range(5)), "-o", "baseline.json")
    run(0, "gate", "baseline.json", log(5))
    assert "loss" in causes(1, "gate", "baseline.json", log(6, 1.2))

    assert importlib.util.find_spec("s3fs") is None
    assert "'s3' extra" in run(2, "show", "--json", "s3://bucket/a.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(*sys.argv[1:])
