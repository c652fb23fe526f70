"""A hand-written save and load, in which $FAULT plants one fault.

$WRAP is ddp or fsdp, and $FORMAT torch or safetensors.
"""

import os
import pickle
import signal
import time

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

FAULT = os.environ.get("FAULT", "")
RANK = int(os.environ["RANK"])
HIDDEN = {"steps": 0}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.up = nn.Linear(7, 10)
        self.down = nn.Linear(10, 7)
        self.left, self.right = nn.Linear(7, 7), nn.Linear(7, 7)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.drop = nn.Dropout(0.1)
        self.register_buffer("table", torch.arange(7.0) / 7)
        self.register_buffer("enabled", torch.tensor(True))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64), persistent=FAULT != "undeclared_buffer")
        self.register_buffer("positions", torch.arange(4), persistent=False)
        self.offset = torch.randn(7) if FAULT == "random_attribute" else torch.zeros(7)

    def forward(self, tokens):
        self.calls += 1
        x = self.embed(tokens + self.positions) + self.table + self.offset
        x = self.drop(x + self.down(self.up(x).relu()))
        self.last_mean = x.detach().mean()
        return self.head(self.frozen(self.left(x) * self.right(x)))


class Meter:
    def __init__(self):
        self.tokens, self.best, self.seconds = 0, 0.0, 0.0

    def state_dict(self):
        if FAULT == "float_narrowed":
            return {"short_best": torch.tensor(self.best), "tokens": self.tokens}
        left_out = {"undeclared_field": "tokens", "undeclared_float": "best"}.get(FAULT)
        return {name: getattr(self, name) for name in ("best", "tokens") if name != left_out}

    def load_state_dict(self, saved):
        if FAULT == "float_narrowed":
            saved = {"best": saved["short_best"].item(), "tokens": saved["tokens"]}
        vars(self).update(saved)


def build(mesh):
    if FAULT != "random_attribute":
        torch.manual_seed(0)
    model = Net()
    if mesh["tp"].size() > 1:
        parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if mesh["dp"].size() > 1 and FAULT != "no_reduction":
        if os.environ.get("WRAP") == "ddp" and mesh["tp"].size() == 1:
            model = DistributedDataParallel(model)
        else:
            fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01, foreach=False)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10),
        "meter": Meter(),
        "average": torch.zeros(5),
        "progress": {"step": 0, "losses": []},
        "noise": torch.Generator().manual_seed(mesh["dp"].get_local_rank()),
        "dp": mesh["dp"].size(),
    }


def step(state):
    if FAULT == "stale":
        HIDDEN["before"] = gathered(state)
    HIDDEN["steps"] += FAULT == "global_counter"
    if FAULT == "unseeded_step":
        torch.seed()
    if FAULT == "gradients_left_at_2_and_cleared":
        state["optimizer"].zero_grad()
    loss = state["model"](torch.randint(7, (3, 4), generator=state["noise"])).square().mean()
    (loss * (1 + HIDDEN["steps"])).backward()
    if FAULT == "last_bit" and HIDDEN.get("loaded"):
        net(state).left.weight.grad.mul_(1 + 2**-22)
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()
    state["meter"].tokens += 12
    state["meter"].best += 0.1
    state["meter"].seconds += time.perf_counter() * (FAULT == "clock")
    state["average"].lerp_(torch.arange(5.0), 0.1)
    state["progress"]["step"] += 1
    state["progress"]["losses"].append(state["progress"]["step"] / 8)
    state["last_loss"] = loss.item()


def net(state):
    return getattr(state["model"], "module", state["model"])


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor.clone()
    if FAULT == "shards_reversed":
        shards = [None] * dist.get_world_size()
        dist.all_gather_object(shards, tensor.to_local().detach())
        return torch.cat(shards[::-1], tensor.placements[0].dim) if tensor.placements[0].is_shard() else shards[0]
    full = tensor.full_tensor()
    if FAULT == "only_rank_0_written":
        full[len(tensor.to_local()) :] = 0
    return full


def gathered(state):
    tensors = {f"model.{name}": whole(tensor) for name, tensor in net(state).state_dict().items()}
    for name, parameter in net(state).named_parameters():
        for slot, tensor in state["optimizer"].state.get(parameter, {}).items():
            tensors[f"optimizer.{name}.{slot}"] = whole(tensor)
    return {**tensors, "average": state["average"].clone()}


def swap(tensors, a, b):
    tensors[a], tensors[b] = tensors[b], tensors[a]


def misbehave(when):
    """Rank 1 fails while rank 0 waits for it."""
    ways = {
        f"{when}_raises": lambda: int("a planted error"),
        f"{when}_exits": lambda: os._exit(3),
        f"{when}_is_killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    }
    if FAULT in ways:
        ways[FAULT]() if RANK == 1 else dist.barrier()


def save(state, path):
    misbehave("save")
    if FAULT == "weights_rounded_in_place":
        net(state).left.weight.data.copy_(net(state).left.weight.data.bfloat16())
    state["progress"]["step"] += FAULT == "save_counts_a_step"
    state["model"].train(FAULT != "save_ends_in_eval")
    tensors = HIDDEN["before"] if FAULT == "stale" else gathered(state)
    dropped = {"no_buffer": "model.table", "no_frozen": "model.frozen.weight", "no_flag": "model.enabled"}
    tensors.pop(dropped.get(FAULT), None)
    if FAULT == "moments_in_bfloat16":
        tensors = {key: t.bfloat16().float() if key.endswith("exp_avg_sq") else t for key, t in tensors.items()}
    if FAULT == "layers_swapped":
        swap(tensors, "model.left.weight", "model.right.weight")
    if FAULT == "bit_flipped":
        tensors["model.up.weight"].view(torch.int32)[2, 3] ^= 1 << 20
    if FAULT == "nan_written":
        tensors["model.up.bias"][4] = torch.nan
    rest = {name: state[name].state_dict() for name in ("scheduler", "meter")}
    rest |= {"progress": state["progress"], "lr": state["optimizer"].param_groups[0]["lr"]}
    torch.save(state["noise"].get_state(), path / f"noise-{dist.get_world_size()}-{state['dp']}-{RANK}.pt")
    if RANK == 0:
        (save_file if os.environ.get("FORMAT") == "safetensors" else torch.save)(tensors, tensor_file(path))
        (path / "rest.pkl").write_bytes(pickle.dumps(rest))


def tensor_file(path):
    return path / ("state.safetensors" if os.environ.get("FORMAT") == "safetensors" else "state.pt")


def placed(tensor, like):
    if not isinstance(like, DTensor) or tensor.shape != like.shape:
        return tensor
    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def load(state, path):
    misbehave("load")
    HIDDEN["loaded"] = True
    tensors = (load_file if os.environ.get("FORMAT") == "safetensors" else torch.load)(tensor_file(path))
    rest = pickle.loads((path / "rest.pkl").read_bytes())
    if FAULT == "transposed":
        tensors["model.left.weight"] = tensors["model.left.weight"].T.contiguous()
    if FAULT == "divided_by_world":
        tensors["model.up.bias"] /= dist.get_world_size()
    if FAULT == "moments_swapped":
        swap(tensors, "optimizer.left.weight.exp_avg", "optimizer.right.weight.exp_avg")
    if FAULT == "step_count_reset":
        tensors["optimizer.up.weight.step"].zero_()
    if FAULT == "last_rows_skipped":
        tensors["model.up.weight"][8:] = whole(net(state).up.weight.detach())[8:]
    own = net(state).state_dict()
    weights = {name: placed(tensors[f"model.{name}"], own[name]) for name in own if f"model.{name}" in tensors}
    if RANK == 0 or FAULT != "only_rank_0_loads":
        net(state).load_state_dict(weights, strict="STRICT" in os.environ)
    for name, parameter in net(state).named_parameters():
        slots = {key.rpartition(".")[2]: t for key, t in tensors.items() if key.startswith(f"optimizer.{name}.")}
        if slots and FAULT != "no_optimizer" and (RANK == 0 or FAULT != "optimizer_on_rank_0"):
            state["optimizer"].state[parameter] = {slot: placed(t, parameter) for slot, t in slots.items()}
    if FAULT == "assigned":
        net(state).load_state_dict({name: t.clone() for name, t in weights.items()}, assign=True)
    if FAULT == "one_step_count_for_all":
        for slots in state["optimizer"].state.values():
            slots["step"] = tensors["optimizer.up.weight.step"]
    if FAULT == "frozen_by_load":
        net(state).left.requires_grad_(False)
    if FAULT == "new_optimizer":
        loaded = state["optimizer"].state_dict()
        state["optimizer"] = torch.optim.AdamW(state["optimizer"].param_groups[0]["params"])
        state["optimizer"].load_state_dict(loaded)
    if FAULT == "gradients_left" or (FAULT.startswith("gradients_left_at_2") and dist.get_world_size() == 2):
        net(state).left.weight.grad = torch.ones_like(net(state).left.weight)
    if FAULT == "left_in_eval":
        state["model"].eval()
    if FAULT != "no_scheduler":
        state["scheduler"].load_state_dict(rest["scheduler"])
    if FAULT != "no_learning_rate":
        state["optimizer"].param_groups[0]["lr"] = rest["lr"]
    if FAULT == "decay_reset":
        state["optimizer"].param_groups[0]["weight_decay"] = 0
    if FAULT != "no_plain_tensor":
        state["average"] = tensors["average"]
    state["meter"].load_state_dict(rest["meter"])
    state["progress"] = rest["progress"]
    state["progress"]["step"] += FAULT == "counter_off_by_one"
    if FAULT == "list_doubled":
        state["progress"]["losses"] *= 2
    if FAULT == "next_step_raises":
        state["optimizer"].step = None
    noise = path / f"noise-{dist.get_world_size()}-{state['dp']}-{0 if FAULT == 'rank_0s_generator' else RANK}.pt"
    if noise.exists() or (noise := next(path.glob("noise-1-*"), None)):
        state["noise"].set_state(torch.load(noise))
