"""Work that lies elsewhere: the bytes fetched from an object store, the cost of 50 ms a request, and a dask cluster."""

import os
import shutil
import time
from pathlib import Path

from benchmarks.bucket import Bucket
from benchmarks.common import SAMERUN, files_under, heading, measure, row, scratch
from samerun.core.cluster import executor_for
from samerun.core.reader import UNIT_BYTES
from samerun.core.work import run_units

LAYERS, WIDTH = 24, 896
DELAY = 0.05


def write_checkpoints(root):
    """A transformer's weights, 0.5 GB, in each format; and once more as after a step of training."""
    import torch
    from safetensors.torch import save_file

    from tests.sharding import evenly, save_sharded

    torch.manual_seed(0)
    shapes = dict.fromkeys("qkvo", (WIDTH, WIDTH)) | {"up": (4 * WIDTH, WIDTH), "down": (WIDTH, 4 * WIDTH)}
    shapes |= {"norm1": (WIDTH,), "norm2": (WIDTH,)}
    shapes = {"embed": (32_000, WIDTH)} | {f"layers.{i}.{k}": v for i in range(LAYERS) for k, v in shapes.items()}
    state = {key: torch.rand(shape).bfloat16() for key, shape in shapes.items()}
    (root / "a").mkdir()
    save_file(state, root / "a/model.safetensors")
    torch.save(state, root / "a/model.pt")
    save_sharded(state, root / "a/dcp", evenly(0, 8))
    shutil.copytree(root / "a", root / "b", copy_function=os.link)
    save_sharded(state, root / "columns", evenly(1, 16))
    trained = {key: tensor + (torch.rand(tensor.shape[-1]) / 20).bfloat16() for key, tensor in state.items()}
    save_file(trained, root / "trained.safetensors")
    weight = torch.rand(8000, 4096).bfloat16()
    torch.save({"weight": weight}, root / "row-major.pt")
    torch.save({"weight": weight.T.contiguous().T}, root / "column-major.pt")


def run(bucket, command, *names, status=0, delay=0.0):
    """The cost, the share of the stored bytes that was fetched, and the number of requests."""
    bucket.delay, bucket.sent = delay, []
    cost = measure([*SAMERUN, command, *(f"s3://bucket/{name}" for name in names)], repeats=1, status=status)
    stored = sum(file.stat().st_size for file in files_under(*(bucket.root / name for name in names)))
    return cost, sum(bucket.sent) / stored, len(bucket.sent)


def with_and_without_delay(bucket, label, command, *names, status=0):
    quick, share, requests = run(bucket, command, *names, status=status)
    slow, _, _ = run(bucket, command, *names, status=status, delay=DELAY)
    row(f"{label}: bytes fetched", f"{share:.3f} x the size, in {requests} requests", "about 1")
    times = f"{slow.seconds:.2f} s against {quick.seconds:.2f} s, {max(slow.megabytes, quick.megabytes):.0f} MB"
    row(f"{label}: with 50 ms a request", f"{slow.seconds / quick.seconds:.2f} x ({times})", "2 x or less")


def on_a_cluster(root):
    from distributed import LocalCluster

    heading("Many machines: a dask cluster of two worker processes on this machine")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        diff = [*SAMERUN, "diff", root / "a/model.safetensors", root / "trained.safetensors"]
        here, there = (
            measure(diff + more, repeats=3, status=1) for more in ([], ["--dask", cluster.scheduler_address])
        )
        row("diff, every tensor differs", f"{there.seconds:.2f} s against {here.seconds:.2f} s without it")
        with executor_for(cluster.scheduler_address, None) as executor:
            started = time.perf_counter()
            done = list(run_units(abs, range(16_000), threads=1, executor=executor))
            rate = len(done) / (time.perf_counter() - started)
        row("empty units through one scheduler", f"{rate:.0f} a second")
        row("ceiling that follows, projected", f"{rate * UNIT_BYTES / 1e9:.1f} GB/s of each checkpoint")


def main():
    with scratch() as folder, Bucket(folder) as bucket:
        write_checkpoints(Path(folder))
        os.environ.update(bucket.environment)
        os.environ.pop("AWS_PROFILE", None)
        heading("Remote storage: 0.5 GB checkpoints on an S3 server on loopback")
        for label, name in (("safetensors", "model.safetensors"), ("torch.save", "model.pt"), ("DCP", "dcp")):
            _, share, requests = run(bucket, "show", f"a/{name}")
            row(f"show, {label}: bytes fetched", f"{share:.3%}, in {requests} requests", "under 1%")
            with_and_without_delay(bucket, f"diff, {label}", "diff", f"a/{name}", f"b/{name}")
            if label != "safetensors":
                with_and_without_delay(bucket, f"verify by CRCs, {label}", "verify", f"a/{name}")
            measure([*SAMERUN, "seal", Path(folder, "a", name)], repeats=1)
            with_and_without_delay(bucket, f"verify by seal, {label}", "verify", f"a/{name}")
        with_and_without_delay(bucket, "diff, DCP by 8 rows against 16 columns", "diff", "a/dcp", "columns")
        _, share, requests = run(bucket, "diff", "row-major.pt", "column-major.pt")
        row("diff, 66 MB column-major: bytes fetched", f"{share:.3f} x the size, in {requests} requests", "under 1.2")
        pair = "a/model.safetensors", "trained.safetensors"
        with_and_without_delay(bucket, "diff, every tensor differs", "diff", *pair, status=1)
        on_a_cluster(bucket.root)


if __name__ == "__main__":
    main()
