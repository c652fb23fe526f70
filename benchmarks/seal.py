"""`seal` and `verify` against only reading, and sealed DCP saves and verified loads against plain ones.

Set MODEL_SIGNING_PATH to a folder made by `pip install --target FOLDER model-signing pyopenssl` to time that too.
"""

import os
import shutil
import statistics
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from benchmarks.common import SAMERUN, evict, files_under, heading, in_turn, measure, read_only, row, scratch
from samerun.torch import SealingWriter, VerifyingReader

_MODEL_SIGNING = """
import sys
sys.path.insert(0, sys.argv[1])
from model_signing import hashing
hashing.Config().use_file_serialization(hashing_algorithm="blake3").hash(sys.argv[2])
"""


def model(gigabytes):
    """Layers of a 7B model's shapes, in bfloat16."""
    noise = torch.randint(-(1 << 15), 1 << 15, (11008 * 4096,), dtype=torch.int16).view(torch.bfloat16)
    shapes = [(4096, 4096)] * 4 + [(11008, 4096)] * 3 + [(4096,)] * 2
    layers = round(gigabytes * 1e9 / (2 * sum(torch.Size(shape).numel() for shape in shapes)))
    return {
        f"layers.{layer}.{i}.weight": noise[: torch.Size(shape).numel()].view(shape).clone()
        for layer in range(layers)
        for i, shape in enumerate(shapes)
    }


def read_seal_and_verify(path):
    return (read_only(path), 0), ([*SAMERUN, "seal", "--force", path], 0), ([*SAMERUN, "verify", path], 0)


def whole_process(name, path, *, has_crcs):
    os.sync()
    costs = {"verify, no seal": measure([*SAMERUN, "verify", path], repeats=3)} if has_crcs else {}
    (floor, _), costs["seal"], costs["verify"] = in_turn(*read_seal_and_verify(path))
    row(f"{name}: only reading", f"{floor:.2f} s")
    for label, cost in costs.items():
        figure = f"{cost.seconds:.2f} s, {cost.seconds / floor:.2f}x reading, {cost.megabytes:.0f} MB"
        row(f"{name}: {label}", figure, "at most 2x, 150 MB" if label in ("seal", "verify") else "")
    return costs


def from_disk(name, path):
    floor, *costs = (
        cost.seconds for cost in in_turn(*read_seal_and_verify(path), repeats=3, before=lambda: evict(path))
    )
    row(f"{name}, cold cache", f"reading {floor:.2f} s, seal {costs[0] / floor:.2f}x, verify {costs[1] / floor:.2f}x")


def against_model_signing(path, costs):
    if not (home := os.environ.get("MODEL_SIGNING_PATH")):
        row("model-signing, BLAKE3", "not run: set MODEL_SIGNING_PATH")
        return
    theirs = measure([sys.executable, "-c", _MODEL_SIGNING, home, path], repeats=3).seconds
    ratios = ", ".join(f"{label} {theirs / cost.seconds:.1f}x as fast" for label, cost in costs.items())
    row("model-signing, BLAKE3, hashing alone", f"{theirs:.2f} s: {ratios}", "at least 2x")


def sizes(path):
    total = sum(file.stat().st_size for file in files_under(path))
    for algorithm in ("blake3", "sha256", "xxh3"):
        seconds = measure([*SAMERUN, "seal", "--force", "--algorithm", algorithm, path], repeats=1).seconds
        share = (path / ".samerun-seal").stat().st_size / total
        row(f"seal with {algorithm}", f"{seconds:.2f} s, {share:.4%} of the checkpoint", "under 0.02%")


def timed(actions, before=None, repeats=3):
    """The median seconds of each, taken in turns so that a busy moment hits all alike."""
    times = [[] for _ in actions]
    for _ in range(repeats):
        for its, action in zip(times, actions, strict=True):
            if before:
                before()
            started = time.perf_counter()
            action()
            its.append(time.perf_counter() - started)
    return map(statistics.median, times)


def in_training(name, state, path):
    def over(label, seconds, plain):
        row(f"{name}: {label}", f"{seconds:.2f} s, {seconds / plain - 1:+.0%} on {plain:.2f} s", "at most +10%")

    def save(writer):
        return lambda: dcp.save(state, storage_writer=writer(path))

    def load(reader):
        return lambda: dcp.load(state, storage_reader=reader(path))

    plain, sealed = timed([save(dcp.FileSystemWriter), save(SealingWriter)], lambda: shutil.rmtree(path, True))
    over("sealed save", sealed, plain)
    for label in ("verified load", "verified load, no seal"):
        plain, verified = timed([load(dcp.FileSystemReader), load(VerifyingReader)])
        over(label, verified, plain)
        (path / ".samerun-seal").unlink(missing_ok=True)
    shutil.rmtree(path)


def many_tensors(folder):
    costs = []
    for count in (10_000, 100_000):
        path = folder / f"{count}.safetensors"
        save_file({f"experts.{i}.weight": torch.full((16,), float(i)) for i in range(count)}, path)
        costs.append([measure([*SAMERUN, *command, path], repeats=1) for command in (["seal", "--force"], ["verify"])])
    for label, tenth, whole in zip(("seal", "verify"), *costs, strict=True):
        figure = f"{whole.seconds:.2f} s, {whole.megabytes:.0f} MB; {whole.seconds / tenth.seconds:.1f}x a tenth's time"
        row(f"100,000 tensors: {label}", figure, "at most 10x")


def main():
    warnings.simplefilter("ignore")
    with scratch() as name:
        folder, state = Path(name), model(4)
        heading(f"seal and verify: {sum(t.nbytes for t in state.values()) / 1e9:.1f} GB, warm cache, whole process")
        (path := folder / "checkpoint").mkdir()
        save_file(state, path / "model.safetensors")
        against_model_signing(path, whole_process("safetensors", path, has_crcs=False))
        sizes(path)
        shutil.rmtree(path)
        dcp.save(state, checkpoint_id=path)
        whole_process("DCP", path, has_crcs=True)
        from_disk("DCP", path)
        shutil.rmtree(path)
        torch.save(state, file := folder / "model.pt")
        whole_process("torch.save", file, has_crcs=True)
        file.unlink()
        many_tensors(folder)
        heading("DCP in one process, warm cache")
        in_training("0.8 GB in 18 tensors", dict(list(state.items())[:18]), path)
        in_training("1,000 tensors of 64 kB", {f"t{i}": torch.randn(16384) for i in range(1000)}, path)


if __name__ == "__main__":
    main()
