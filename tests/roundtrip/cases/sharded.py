"""What four ranks find out about fingerprints and replicas."""

import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from samerun import SamerunError
from samerun.torch import check_replicas, fingerprint


def with_collectives(state):
    spy = mock.Mock()
    with mock.patch.multiple(dist, all_reduce=spy.all_reduce, all_gather_object=spy.all_gather_object):
        spy.all_reduce.side_effect = dist.distributed_c10d.all_reduce
        spy.all_gather_object.side_effect = dist.distributed_c10d.all_gather_object
        return fingerprint(state), tuple(call[0] for call in spy.mock_calls)


def told(report):
    return report.verdict, [(finding.keys, finding.details["ranks"]) for finding in report.findings]


def run(rank, folder):
    torch.manual_seed(0)
    square, line = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), init_device_mesh("cpu", (4,))
    state = {
        "a": torch.randn(5, 7).bfloat16(),
        "b": torch.randint(9, (3, 1, 2), dtype=torch.int8),
        "c": torch.ones(0, 2),
    }
    choices = [Replicate(), Shard(0), Shard(1)]
    layouts = [(square, pair) for pair in itertools.product(choices, repeat=2)]
    layouts += [(mesh, [choice]) for mesh in (line, square["dp"], square["tp"]) for choice in choices]
    layouts += [(line, [_StridedShard(0, split_factor=2)]), (square, [_StridedShard(1, split_factor=2), Shard(1)])]
    found = {"whole": fingerprint(state), "placed": {}}
    for number, (mesh, placements) in enumerate(layouts):
        placed = {key: distribute_tensor(t, mesh, placements, src_data_rank=None) for key, t in state.items()}
        found["placed"][number] = with_collectives(placed)
    partial = DTensor.from_local(state["a"] * (rank.number == 2), line, [Partial()])
    found["placed"]["partial"] = with_collectives({**state, "a": partial})
    pair = DeviceMesh("cpu", [2, 3])
    assert fingerprint({**state, "a": distribute_tensor(state["a"], pair, [Shard(0)])}) == found["whole"]

    model = nn.Sequential(nn.Linear(5, 10), nn.Linear(10, 3), nn.LayerNorm(3))
    fully_shard(
        parallelize_module(model, square["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()}), mesh=square["dp"]
    )
    dcp.save({"model": model}, checkpoint_id=folder)
    found["model"] = fingerprint({"model": model})
    found["stages"] = fingerprint({f"stage{rank.number // 2}": torch.full((3,), rank.number // 2)})

    copies = {"plain": torch.ones(3), "half": distribute_tensor(torch.ones(4), square, [Shard(0), Replicate()])}
    copies |= {"cancelling": torch.full((3,), 5), "right": torch.ones(2)}
    found["healthy"] = told(check_replicas(copies))
    found["mistyped"] = check_replicas(copies, only=["plain", "hlaf"]).verdict
    found["one_copy"] = [
        check_replicas({"w": distribute_tensor(torch.ones(6), DeviceMesh("cpu", ranks), [Shard(0)])}).verdict
        for ranks in ([0, 1, 2], [0, 1, 2, 3])
    ]
    found["left_out"] = check_replicas({**copies, f"own{rank.number}": torch.ones(1)}, ignore="half").not_covered
    found["staged"] = told(check_replicas({f"stage{rank.number // 2}": torch.ones(1)}, only="stage1"))
    copies["plain"][1] += 2**-23 * (rank.number == 0)
    copies["half"].to_local()[0] += rank.number == 3
    copies["cancelling"][0] += [0, 1, -1, 0][rank.number]
    assert not check_replicas(copies, only="cancelling")
    verdict, findings = told(check_replicas(copies))
    found["drifted"] = verdict, sorted(findings, key=lambda finding: list(copies).index(finding[0][0]))
    found["tied"] = told(check_replicas(dict.fromkeys("vw", torch.tensor(rank.number % 2))))
    halves = DTensor.from_local(torch.tensor([rank.number]), square, [Shard(0), Replicate()])
    found["both_halves"] = told(check_replicas({"w": halves}))
    found["reshaped"] = told(check_replicas({"w": torch.zeros((2, 3) if rank.number else (3, 2))}))
    with pytest.raises(SamerunError, match="not in the group"):
        check_replicas(copies, group=square["dp"].get_group())
    by_hand = {"w": torch.full((2,), square["tp"].get_local_rank())}
    found["in_groups"] = told(check_replicas(by_hand, group=square["dp"].get_group()))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        prints = [fingerprint({"w": torch.tensor([1.0, drift * (rank.number == 3)])}) for drift in (0, 1)]
    found["spoilt"] = *prints, " ".join(str(warning.message) for warning in caught)
    return found
