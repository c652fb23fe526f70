"""The same global batch on any number of ranks, which it forks. The last `ranks=N` gives their number."""

import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import OUT, Net, examples, on, seed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

SIZE = int([word for word in sys.argv if word.startswith("ranks=")][-1].removeprefix("ranks="))


def build():
    model = Net(dropout=0.2 * on("dropout"), norm=False)
    if on("fsdp"):
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (SIZE,)))
    return torch.nn.parallel.DistributedDataParallel(model)


def train(rank):
    seed(0)
    model, (inputs, targets) = build(), examples(200)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    step = max((int(path.name) for path in OUT.iterdir()), default=0)
    if step:
        weights, moments = get_state_dict(model, optimizer)
        wanted = {"weights": weights, "optimizer": moments}
        dcp.load({name: part for name, part in wanted.items() if not on(f"lose-{name}")}, checkpoint_id=OUT / str(step))
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    first = step
    while step < 8:
        batch = 6 * SIZE if on("batch-per-rank") else 12
        start = (step - first * on("lose-position")) * batch
        rows = torch.arange(start, start + batch).chunk(SIZE)[rank]
        optimizer.param_groups[0]["lr"] = 0.02 / (1 + step - first * on("lose-schedule"))
        optimizer.zero_grad()
        (model(inputs[rows]) - targets[rows]).square().mean().backward()
        optimizer.step()
        step += 1
        if step % 4 == 0:
            weights, moments = get_state_dict(model, optimizer)
            dcp.save({"weights": weights, "optimizer": moments}, checkpoint_id=OUT / str(step))
    dist.barrier()


def main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=SIZE)
    train(rank)
    dist.destroy_process_group()


torch.multiprocessing.start_processes(main, (tempfile.mktemp(dir=OUT.parent),), SIZE, start_method="fork")
