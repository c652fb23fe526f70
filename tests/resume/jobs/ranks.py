"""DDP or FSDP2 over gloo. Under torchrun it is one rank; alone, it forks them."""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import OUT, Net, examples, load, on, save, seed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from samerun.torch import get_rng_state, set_rng_state

EPOCHS, PER_EPOCH, EVERY = 3, 4, 2
SHARDED = on("fsdp") or on("dcp")
SAVING, GROUPS = [], []


def build():
    seed(0)
    model = Net(norm=not SHARDED)
    if on("fsdp"):
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=on("keep-buckets"))


def finish_saving():
    while SAVING:
        SAVING.pop().result()


def write(model, optimizer, step):
    rng = get_rng_state()
    if SHARDED:
        weights, moments = get_state_dict(model, optimizer)
        state, folder = {"model": weights, "optimizer": moments}, OUT / f"step-{step}"
        folder.mkdir(exist_ok=True)
        if on("async"):
            finish_saving()
            SAVING.append(dcp.async_save(state, checkpoint_id=folder, process_group=GROUPS[0]))
        else:
            dcp.save(state, checkpoint_id=folder)
        save({"step": step, "rng": rng}, OUT / f"step-{step}" / f"rank{dist.get_rank()}.pt")
    elif dist.get_rank() == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step, "rng": rng}
        save(state, OUT / "last.pt")


def read(model, optimizer):
    if folders := sorted(OUT.glob("step-*"), key=lambda path: int(path.name[5:])):
        weights, moments = get_state_dict(model, optimizer)
        dcp.load(
            {"model": weights} | ({} if on("lose-optimizer") else {"optimizer": moments}), checkpoint_id=folders[-1]
        )
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        state = load(folders[-1] / f"rank{dist.get_rank()}.pt")
    elif (OUT / "last.pt").exists():
        state = load(OUT / "last.pt")
        model.load_state_dict(state["model"])
        if not on("lose-optimizer"):
            optimizer.load_state_dict(state["optimizer"])
    else:
        return 0
    set_rng_state(dict.fromkeys(state["rng"], state["rng"]["rank0"]) if on("rank-0-rng") else state["rng"])
    return state["step"]


def train():
    model = build()
    GROUPS.append(dist.new_group())
    seed(1 + dist.get_rank())
    if on("unseeded-rank") and dist.get_rank():
        torch.seed()
    data = TensorDataset(*examples(4 * PER_EPOCH * dist.get_world_size()))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, 4, sampler=sampler, generator=torch.Generator())
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    step = read(model, optimizer)
    first = step // PER_EPOCH
    for epoch in range(first, EPOCHS):
        sampler.set_epoch(epoch - first if on("lose-epoch") else epoch)
        for place, (inputs, targets) in enumerate(loader):
            if place < step - epoch * PER_EPOCH:
                continue
            optimizer.zero_grad()
            ((model.module if on("unreduced") else model)(inputs) - targets).square().mean().backward()
            optimizer.step()
            step += 1
            if step % EVERY == 0:
                write(model, optimizer, step)
    finish_saving()
    dist.barrier()


def main():
    train()
    # Only now that the model is gone: if DDP holds the group's last reference, PyTorch can deadlock in freeing it.
    dist.destroy_process_group()


def forked(rank, size, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    main()


if "RANK" in os.environ:
    dist.init_process_group("gloo")
    main()
else:
    size, store = 3 if on("three") else 2, tempfile.mktemp(dir=OUT.parent)
    torch.multiprocessing.start_processes(forked, (size, store), size, start_method="fork")
