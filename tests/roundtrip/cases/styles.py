"""Healthy cases as people write them. $MODEL, $OPTIMIZER and $EXTRA choose the state, and $STYLE the save and load."""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed._composable import replicate
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from samerun.torch import get_rng_state, set_rng_state

MODEL, OPTIMIZER, EXTRA = (os.environ.get(name, "") for name in ("MODEL", "OPTIMIZER", "EXTRA"))
STYLE, WRAP = (os.environ.get(name, "") for name in ("STYLE", "WRAP"))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 6, sparse=MODEL == "sparse")
        self.up, self.down = nn.LazyLinear(10) if MODEL == "lazy" else nn.Linear(6, 10), nn.Linear(10, 6)
        self.lstm = nn.LSTM(6, 6) if MODEL == "lstm" else None
        if MODEL == "normed":
            nn.utils.parametrizations.spectral_norm(self.up)
            nn.utils.spectral_norm(self.down)
        self.register_buffer("cache", torch.zeros(6), persistent=False)

    def forward(self, tokens):
        if not self.cache.any():
            self.cache = torch.arange(6.0).cos()
        x = self.embed(tokens)
        x = x * self.cache.to(x.dtype)
        return self.down(self.up(self.lstm(x)[0] if self.lstm else x).relu())


class RandomState:
    def state_dict(self):
        return get_rng_state()

    def load_state_dict(self, saved):
        set_rng_state(saved)


def build(mesh):
    model = Net()
    if mesh["tp"].size() > 1:
        parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if mesh["dp"].size() > 1:
        model = {
            "ddp": lambda: DistributedDataParallel(model),
            "replicate": lambda: replicate(model),
            "fsdp1": lambda: FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True),
            "hsdp": lambda: fully_shard(model, mesh=dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("r", "s"))),
            "": lambda: fully_shard(model, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
        }[WRAP]()
    weights, biases = (
        [p for name, p in model.named_parameters() if ("bias" in name) == bias] for bias in (False, True)
    )
    optimizer = {
        "lbfgs": lambda: optim.LBFGS(weights + biases, lr=0.1, max_iter=2),
        "sparse": lambda: optim.SparseAdam([model.embed.weight]),
        "tensor_lr": lambda: optim.Adam(weights + biases, lr=torch.tensor(0.01), amsgrad=True),
        "": lambda: optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0}], lr=0.01, foreach=False),
    }[OPTIMIZER]()
    state = {"model": model, "optimizer": optimizer, "scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.9)}
    if EXTRA == "many":
        from torchdata.stateful_dataloader import StatefulDataLoader

        state["scheduler"] = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        state["plateau"] = optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        state["average"] = optim.swa_utils.AveragedModel(getattr(model, "module", model))
        state["loader"] = StatefulDataLoader(list(range(9)), batch_size=1)
        state["random"] = RandomState()
    return state


def step(state):
    tokens = torch.randint(9, (dist.get_world_size(), 4, 3))[0 if WRAP == "" else dist.get_rank()]
    if "loader" in state:
        if "batches" not in state:
            state["batches"] = iter(state["loader"])
        tokens[0, 0] = next(state["batches"])

    def closure():
        state["optimizer"].zero_grad()
        (loss := state["model"](tokens).square().mean()).backward()
        return loss

    state["optimizer"].step(closure)
    state["scheduler"].step()
    if "average" in state:
        state["average"].update_parameters(state["model"])
        state["plateau"].step(1.0)
    if EXTRA == "evaluates":
        with torch.no_grad():
            state["model"](tokens)


def parts(state, **options):
    model, optimizer = get_state_dict(state["model"], state["optimizer"], options=StateDictOptions(**options))
    return {"model": model, "optim": optimizer, "scheduler": state["scheduler"].state_dict()}


def save(state, path):
    if STYLE == "per_rank":
        own = {name: thing.state_dict() for name, thing in state.items() if name != "batches"}
        torch.save(own, path / f"rank{dist.get_rank()}.pt")
    elif STYLE == "full":
        whole = parts(state, full_state_dict=True, cpu_offload=True)
        if dist.get_rank() == 0:
            torch.save(whole, path / "all.pt")
    else:
        dcp.save(parts(state), checkpoint_id=path)


def load(state, path):
    if STYLE == "per_rank":
        for name, saved in torch.load(path / f"rank{dist.get_rank()}.pt", weights_only=False).items():
            state[name].load_state_dict(saved)
        return
    if STYLE == "full":
        saved, options = torch.load(path / "all.pt"), StateDictOptions(full_state_dict=True)
    else:
        saved, options = parts(state), None
        dcp.load(saved, checkpoint_id=path)
    both = {"model_state_dict": saved["model"], "optim_state_dict": saved["optim"]}
    set_state_dict(state["model"], state["optimizer"], **both, options=options)
    state["scheduler"].load_state_dict(saved["scheduler"])


if STYLE == "default":
    del save, load
