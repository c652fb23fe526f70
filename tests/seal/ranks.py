"""Four gloo ranks save, damage and load a sharded state. Each writes what happened to `RANK.json` in a folder."""

import json
import multiprocessing
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from samerun import SamerunError
from samerun.torch import SealingWriter, VerifyingReader
from tests.seal.samples import find, flip, state

WORLD = 4
WEIGHTS = ["model.a", "model.b"]


def work(rank, folder):
    store = dist.FileStore(str(folder / "store"), WORLD)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD, timeout=timedelta(seconds=120))
    mesh, whole = init_device_mesh("cpu", (WORLD,)), state(10, 8)

    def sharded(tensors, axis=0):
        return {
            key: distribute_tensor(value, mesh, [Shard(axis)], src_data_rank=None) for key, value in tensors.items()
        }

    def load(path, keys=whole, axis=0):
        into = sharded({key: torch.zeros(10, 8) for key in keys}, axis)
        try:
            dcp.load(into, storage_reader=VerifyingReader(path))
        except dcp.CheckpointException as error:
            return {failed: str(failure[0]) for failed, failure in error.failures.items()}
        except SamerunError as error:
            return str(error)
        return all([torch.equal(into[key].full_tensor(), whole[key]) for key in keys])  # noqa: C419

    dcp.save(sharded(whole), storage_writer=SealingWriter(folder / "sealed"))
    dcp.save(sharded(whole), checkpoint_id=folder / "unsealed")
    dcp.save(sharded(whole), storage_writer=SealingWriter(folder / "rank-local"), use_collectives=False)
    dcp.async_save(sharded(whole), storage_writer=SealingWriter(folder / "async")).result()
    outcomes = {}
    for name in ("sealed", "unsealed", "rank-local"):
        path = folder / name
        outcome = outcomes[name] = {"healthy": load(path), "resharded": load(path, axis=1)}
        dist.barrier()
        if rank == 0:
            flip(*find(path, whole["optim.m"][7]))
        dist.barrier()
        outcome |= {"damaged": load(path), "weights": load(path, WEIGHTS)}
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=work, args=(rank, Path(sys.argv[1])), daemon=True) for rank in range(WORLD)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(200)
    sys.exit(any(process.exitcode != 0 for process in ranks))
