"""Each rank's sums over its own shards, and the one all-reduce that joins them and notices copies that differ."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samerun.checkpoints.fingerprint import hashed, key_factor, layout_term
from samerun.core.boxes import Box, Shape, slab_shape, tiles
from samerun.core.checkpoint import KeyPath, join_key
from samerun.core.errors import UsageError
from samerun.core.globs import Patterns, as_tuple, matcher
from samerun.kernels.fingerprint import MODULUS, run_starts, sum_runs
from samerun.roundtrip.ranks.shards import LocalPart, is_distributed, is_tensor, local_part, raw_bytes

_COPY_BYTES = 32 << 20  # the most that is copied at once from a device, or out of a strided view


class BoxSum(NamedTuple):
    """The sum over one box of one tensor."""

    key: str
    path: str
    """Tells apart keys that collide when joined."""
    dtype: str
    shape: Shape
    box: Box
    total: int

    @property
    def term(self) -> int:
        """What it adds to the fingerprint. The box at the origin also brings the dtype and the shape."""
        layout = 0 if any(self.box.start) else layout_term(self.dtype, self.shape)
        return key_factor(self.key) * (self.total + layout)


class Sums(NamedTuple):
    whole: int
    tensors: int
    replicated: int
    """How many tensors have more than one copy."""
    drifted: dict[str, list[int]]
    """For each tensor whose copies differ, the ranks that disagree with most, or in a tie with the first."""
    unmatched: list[str]
    """The patterns of `only` that match no tensor on any rank."""


def sum_state(state: Any, group: Any, only: Patterns, ignore: Patterns) -> Sums:
    """The sums of the whole state. With a process group this is a collective, and each rank gets the same."""
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD) if is_distributed() else [0]
    parts: list[BoxSum] = []
    whole = drift = tensors = replicated = 0
    patterns, unwanted = as_tuple(only), matcher(ignore)
    found = [(path, join_key(path), tensor) for path, tensor in _tensors(state, ())]
    keys = [key for _, key, _ in found]
    matches = [int(any(map(matcher(pattern), keys))) for pattern in patterns]
    wanted = matcher(patterns or "*")
    for path, key, tensor in found:
        if not wanted(key) or unwanted(key):
            continue
        local = _local(path, tensor)
        own = _parts(path, local)
        parts += own
        holders = local.mesh_ranks or [dist.get_rank() if is_distributed() else 0]
        if not set(holders) <= set(ranks):
            raise UsageError(f"{key} is spread over ranks that are not in the group")
        copies = len(ranks) // local.ways
        tensors += 1
        if copies > 1:
            replicated += 1
        # Of each set of copies, one counts toward the fingerprint and weighs against all the others in `drift`.
        # So `drift` sums to zero over the ranks if all copies agree.
        checksum = sum(hashed(repr(part)) for part in own)
        if local.first_copy and ranks[0] in holders:
            whole += sum(part.term for part in own)
            drift -= (copies - 1) * checksum
        else:
            drift += checksum
    device = _collective_device(group, [tensor for _, _, tensor in found]) if len(ranks) > 1 else None
    if device:
        whole, drift, *matches = _all_reduce([whole, drift, *matches], group, device)
    unmatched = [pattern for pattern, count in zip(patterns, matches, strict=True) if not count]
    if device and drift:
        with _as_current(device):  # where torch puts the objects that it gathers
            return _by_part(parts, ranks, group, unmatched)
    return Sums(whole, tensors, replicated, {}, unmatched)


def _tensors(thing: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if is_tensor(thing):
        yield path, thing
    elif callable(getattr(thing, "state_dict", None)) and not isinstance(thing, type):
        yield from _tensors(thing.state_dict(), path)
    elif isinstance(thing, Mapping | list | tuple):
        for name, item in thing.items() if isinstance(thing, Mapping) else enumerate(thing):
            yield from _tensors(item, (*path, name))
    elif dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        fields = {field.name: getattr(thing, field.name, None) for field in dataclasses.fields(thing)}
        yield from _tensors(fields | getattr(thing, "__dict__", {}), path)


def _local(path: KeyPath, tensor: Any) -> LocalPart:
    try:
        local = local_part(tensor)
    except ValueError as error:
        raise UsageError(f"{join_key(path)}: {error}") from None
    # However a tensor with no elements is cut, every rank has all of it.
    return local if all(local.shape) else LocalPart(local.shape, local.dtype, [])


def _parts(path: KeyPath, local: LocalPart) -> list[BoxSum]:
    sums = [(box, _sum_shard(box, shard, local.shape)) for box, shard in local.shards]
    if not all(local.shape):
        sums = [(Box.whole(local.shape), 0)]
    return [BoxSum(join_key(path), repr(path), local.dtype, local.shape, box, total) for box, total in sums]


def _sum_shard(box: Box, shard: torch.Tensor, shape: Shape) -> int:
    itemsize = shard.element_size()
    slabs = [slab for slab, _ in tiles(box, slab_shape(box.shape, _COPY_BYTES // itemsize), [box])]
    return sum(sum_runs(raw_bytes(shard[slab.slices(box.start)]), run_starts(slab, shape, itemsize)) for slab in slabs)


def _collective_device(group: Any, tensors: list[Any]) -> torch.device:
    """Where this rank's collectives run. Without `set_device`, the current GPU would be the first on every rank."""
    device_types = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in device_types:
        return torch.device("cpu")
    process_group: Any = group or dist.group.WORLD
    bound: torch.device | None = process_group.bound_device_id
    if bound:
        return bound
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and tensor.device.type in device_types:
            return tensor.device
    return torch.device(device_types[0])


def _as_current(device: torch.device) -> Any:
    return contextlib.nullcontext() if device.index is None else torch.get_device_module(device).device(device)


def _all_reduce(numbers: list[int], group: Any, device: torch.device) -> list[int]:
    """Sums modulo 2**64, sent in halves so that no backend has to overflow."""
    halves = torch.tensor([divmod(number % MODULUS, 1 << 32) for number in numbers], dtype=torch.int64, device=device)
    dist.all_reduce(halves, group=group)
    return [((high << 32) + low) % MODULUS for high, low in halves.tolist()]


def _by_part(own: list[BoxSum], ranks: list[int], group: Any, unmatched: list[str]) -> Sums:
    """Gather every rank's parts, to tell copies that differ from ranks that hold different tensors."""
    gathered: list[Any] = [None] * len(ranks)
    dist.all_gather_object(gathered, own, group=group)
    holders: dict[tuple[str, Shape], dict[BoxSum, list[int]]] = {}
    for rank, parts in zip(ranks, gathered, strict=True):
        for part in parts:
            holders.setdefault((part.path, part.box.start), {}).setdefault(part, []).append(rank)
    whole, replicated = 0, set()
    drifted: dict[str, list[int]] = {}
    for (path, _), versions in holders.items():
        usual = max(versions, key=lambda part: len(versions[part]))
        whole += sum(part.term for part in versions)
        odd = []
        for part, its_ranks in versions.items():
            if part != usual:
                odd += its_ranks
        if odd:
            drifted[usual.key] = sorted({*drifted.get(usual.key, ()), *odd})
        if odd or len(versions[usual]) > 1:
            replicated.add(path)
    return Sums(whole, len({path for path, _ in holders}), len(replicated), drifted, unmatched)
