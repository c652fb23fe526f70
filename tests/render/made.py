"""Real reports, from real checks of small files with planted faults."""

import json
import random
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import samerun
from samerun import Finding, Report

HERE = Path(__file__).parent
COMPONENTS = {
    "attn.qkv.weight": (96, 32),
    "attn.out.weight": (32, 32),
    "mlp.up.weight": (128, 32),
    "norm.weight": (32,),
}


def _model(name):
    rng = np.random.default_rng(0)
    shapes = {f"model.layers.{i}.{part}": shape for i in range(12) for part, shape in COMPONENTS.items()}
    return {key: rng.standard_normal(shape, "f4") for key, shape in {name: (2000, 32), **shapes}.items()}


def checkpoints(folder, name="model.embed.weight"):
    """B's layer 3 lost the second of four shards, and its layer 7 differs in the last bits."""
    a, b = _model(name), _model(name)
    b["model.layers.3.mlp.up.weight"][32:64] = 0
    b["model.layers.7.attn.out.weight"] = np.nextafter(b["model.layers.7.attn.out.weight"], np.float32(9))
    b["model.layers.9.norm.weight"][5] = np.nan
    b[name][:, 16:] *= 1.01
    del b["model.layers.10.attn.qkv.weight"]
    return a | {"step": 100}, b | {"step": name}


def diff(folder, name="model.embed.weight"):
    return samerun.diff(*checkpoints(folder, name), maps=True, norm=3)


def show(folder, name="model.embed.weight"):
    return samerun.show(checkpoints(folder, name)[1], stats=True, sha256=True, fingerprint=True)


def seal(folder, name="model.embed.weight"):
    (folder / "step-1").mkdir()
    save_file(_model(name), folder / "step-1/model.safetensors")
    for file in ("notes.txt", "vocab.txt", name.replace("/", "").replace("\0", "")):
        (folder / "step-1" / file).write_text("words\n" * 1000)
    return samerun.seal(folder / "step-1")


def verify(folder, name="model.embed.weight"):
    assert seal(folder, name)
    with open(folder / "step-1/model.safetensors", "r+b") as file:
        file.seek(100_000)
        file.write(bytes(64))
    (folder / "step-1/notes.txt").write_text("words\n" * 500)
    return samerun.verify(folder / "step-1")


def latest(folder, name="model.embed.weight"):
    verify(folder, name)
    save_file(_model(name), folder / "step-0.safetensors")
    return samerun.latest(folder)


def _log(folder, seed, name, worse_from=1000):
    noise, path = random.Random(seed), folder / f"{seed}.jsonl"
    with open(path, "w") as file:
        for step in range(1, 301):
            loss = (2 + 200 / (step + 25)) * (1 + noise.gauss(0, 0.002) + max(step - worse_from, 0) / 3000)
            print(
                json.dumps({"step": step, "loss": loss, "step_time": noise.gauss(1, 0.01), name: 1 / step}), file=file
            )
    return path


def metrics(folder, name="lr"):
    return samerun.metrics(_log(folder, 0, name))


def baseline(folder, name="lr"):
    return samerun.baseline(*(_log(folder, seed, name) for seed in range(5)), output=folder / "baseline.json")


def gate(folder, name="lr"):
    assert baseline(folder, name)
    return samerun.gate(folder / "baseline.json", _log(folder, 5, name, worse_from=180))


def resume(folder):
    return samerun.resume([sys.executable, str(HERE / "job.py"), "{out}"], after=[4])


def repeat(folder):
    return samerun.repeat([sys.executable, str(HERE / "job.py"), "{out}"])


def roundtrip(folder):
    return samerun.roundtrip(HERE / "case.py", save=["dp=1", "dp=2"], load=["dp=1", "dp=2", "tp=2"])


def stored(check, name=None):
    """What `resume` or `roundtrip` above once gave, since they take many seconds. `name` replaces a few strings."""
    text = (HERE / "stored" / f"{check}.json").read_text()
    for old in ("dp=2", "model.bias", "step-04.pt", "hyperparameters") if name else ():
        text = text.replace(old, json.dumps(name)[1:-1])
    data = json.loads(text)
    del data["version"], data["verdict"]
    findings = [Finding(**_split(finding, Finding)) for finding in data.pop("findings")]
    return Report(findings=findings, **_split(data, Report))


def _split(data, record):
    own = {name: data.pop(name) for name in record.__dataclass_fields__ if name in data}
    return {**own, "details": data}


QUICK = [show, diff, seal, verify, latest, metrics, baseline, gate]
