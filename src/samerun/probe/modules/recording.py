"""The format of a recording of modules, which docs/locate.md describes: its writer, and its reader.

Each process appends JSON records to `PID.jsonl`, and the bytes of tensors to `PID.bin`.
"""

import functools
import json
import math
import os
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from .values import Array, Shape, Value

Record = dict[str, Any]
Key = tuple[str, int]
"""A module's path, and how many calls of it came before in the same pass."""

_LARGEST_JOURNAL = 128 << 20
_SAMPLED = 16
_STORED_AS = {"bfloat16": "uint16"} | {
    name: name for name in ("float64", "float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")
}


class BudgetError(Exception):
    """The next tensor would not fit the disk budget."""


class Stored(NamedTuple):
    """A tensor in a `.bin` file. If it is a shard, it lies at `start` in a tensor of the shape `whole`."""

    file: str
    offset: int
    dtype: str
    shape: Shape
    start: Shape
    whole: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(_STORED_AS[self.dtype]).itemsize

    def raw(self) -> Array:
        """Its items as they are stored. Only those that are used get read."""
        if not self.nbytes:
            return np.empty(self.shape, _STORED_AS[self.dtype])
        items = np.memmap(self.file, _STORED_AS[self.dtype], "r", self.offset, math.prod(self.shape))
        return np.asarray(items).reshape(self.shape)

    def read(self) -> Array:
        return decoded(self.raw())


def decoded(raw: Array) -> Array:
    """The numbers that stored items stand for."""
    return np.asarray(np.left_shift(raw, 16, dtype="u4")).view("f4") if raw.dtype == "u2" else raw


class Writer:
    def __init__(self, folder: str, budget: float = math.inf) -> None:
        os.makedirs(folder, exist_ok=True)
        stem = os.path.join(folder, str(os.getpid()))
        self._journal = open(f"{stem}.jsonl", "xb", buffering=0)  # noqa: SIM115
        self._tensors = open(f"{stem}.bin", "xb")  # noqa: SIM115
        self._budget = budget
        self._earlier: dict[tuple[str, int, bytes], Stored] = {}

    def write(self, kind: str, **fields: Any) -> None:
        self._tensors.flush()
        self._journal.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def store(self, value: Value, start: Shape | None = None, whole: Shape | None = None) -> list[Any]:
        """What stands for the tensor in a record. One module's output is the next one's input, and is stored once."""
        shape = value.array.shape
        items = value.array.reshape(-1)
        if value.dtype == "bfloat16":
            items = (np.ascontiguousarray(items, "f4").view("u4") >> 16).astype("u2")
        items = np.ascontiguousarray(items, _STORED_AS[value.dtype])
        sample = (value.dtype, items.size, items[:: items.size // _SAMPLED + 1].tobytes())
        stored = self._earlier.get(sample)
        self._tensors.flush()
        if stored is None or not np.array_equal(stored.raw(), items):
            stored = Stored(self._tensors.name, self._tensors.tell(), value.dtype, items.shape, (), ())
            if stored.offset + items.nbytes > self._budget:
                raise BudgetError
            self._tensors.write(items.data)
            self._tensors.write(bytes(-items.nbytes % 8))
            self._earlier[sample] = stored
        return [stored.offset, value.dtype, shape, start or (0,) * len(shape), whole or shape]

    def close(self) -> None:
        self._tensors.close()
        self._journal.close()


class RecordedCall(NamedTuple):
    key: Key
    epsilon: float
    draws: bool
    """Whether it drew random numbers, in its own code or below."""
    random: list[Stored]
    """The generators' state as it began and as it ended."""
    values: dict[str, dict[str, Stored]]
    """By side, which is `inputs`, `outputs` or `choices`, and then by role."""
    gradients: dict[tuple[str, str], list[Stored]]
    """By side and role: one for each backward pass that reached the value."""


class RecordedPass:
    """The calls that one rank made for one batch."""

    def __init__(self, rank: int, record: Record) -> None:
        self.rank = rank
        self.number = int(record["number"])
        self.step = int(record["step"])
        self.trains = bool(record["trains"])
        self.calls: dict[Key, RecordedCall] = {}
        """In the order in which they began."""
        self.siblings = [self]
        """The passes of all ranks that got this same batch, as under tensor parallelism."""

    @functools.cached_property
    def draws(self) -> bool:
        return any(call.draws for call in self.calls.values())

    @property
    def batch(self) -> Stored | None:
        """The first tensor that any module got."""
        return next((value for call in self.calls.values() for value in call.values["inputs"].values()), None)


class Rank:
    """One process's records."""

    def __init__(self, path: str) -> None:
        self._tensors = path.removesuffix(".jsonl") + ".bin"
        self._size = os.path.getsize(self._tensors)
        self.records: dict[str, list[Record]] = defaultdict(list)
        """By kind."""
        for record in _records(path):
            self.records[record["kind"]].append(record)
        self.process: Record = self.records["process"][0]
        self.number = int(self.process["rank"])
        self.passes = self._passes()
        self.tensors: dict[tuple[str, int], dict[str, Stored]] = defaultdict(dict)
        """By kind, which is `weights`, `gradients` or `state`, and step; and then by name."""
        for record in self.records["tensors"]:
            named = {str(name): self._stored(tensor) for name, tensor in record["tensors"].items()}
            self.tensors[record["what"], record["step"]].update(named)

    def _passes(self) -> list[RecordedPass]:
        passes = {record["number"]: RecordedPass(self.number, record) for record in self.records["pass"]}
        calls = {}
        for record in sorted(self.records["call"], key=lambda record: int(record["id"])):
            values = {side: self._by_role(record[side]) for side in ("inputs", "outputs", "choices")}
            key = str(record["module"]), int(record["ordinal"])
            random = [self._stored(state) for state in record["random"]]
            call = RecordedCall(key, float(record["epsilon"]), bool(record["draws"]), random, values, {})
            calls[record["id"]] = passes[record["pass"]].calls[key] = call
        for record in self.records["gradient"]:
            gradients = calls[record["call"]].gradients.setdefault((record["side"], record["role"]), [])
            gradients.append(self._stored(record["tensor"]))
        return list(passes.values())

    def _by_role(self, tensors: Record) -> dict[str, Stored]:
        return {role: self._stored(tensor) for role, tensor in tensors.items()}

    def _stored(self, tensor: list[Any]) -> Stored:
        offset, dtype, shape, start, whole = tensor
        if any(type(number) is not int or number < 0 for number in (offset, *shape, *start, *whole)):
            raise ValueError("a size or an offset is not a whole number from 0 up")
        if any(first + size > end for first, size, end in zip(start, shape, whole, strict=True)):
            raise ValueError("a shard lies outside its tensor")
        stored = Stored(self._tensors, offset, dtype, tuple(shape), tuple(start), tuple(whole))
        if offset + stored.nbytes > self._size:
            raise ValueError(f"{os.path.basename(self._tensors)} is cut short")
        return stored


class Recording:
    """Raises ValueError, TypeError or LookupError for one that is malformed."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        names = sorted(name for name in os.listdir(folder) if name.endswith(".jsonl"))
        paths = [os.path.join(folder, name) for name in names]
        if sum(map(os.path.getsize, paths)) > _LARGEST_JOURNAL:
            raise ValueError("its records are past the limit of 128 MiB")
        processes = [Rank(path) for path in paths if os.path.getsize(path)]
        # A helper process may call a model too. The one that did most is the rank.
        by_number = {rank.number: rank for rank in sorted(processes, key=lambda rank: len(rank.records["pass"]))}
        self.ranks = [by_number[number] for number in sorted(by_number)]

    @property
    def trains(self) -> bool:
        return any(rank.records["loss"] for rank in self.ranks)

    def records(self, kind: str) -> list[Record]:
        """Of all ranks, each with its `rank`."""
        return [record | {"rank": rank.number} for rank in self.ranks for record in rank.records[kind]]

    def called_modules(self) -> set[str]:
        passes = [each for rank in self.ranks for each in rank.passes]
        return {module for each in passes for module, _ in each.calls}

    def batches(self) -> list[RecordedPass]:
        """The passes, rank by rank. Of those that got one batch on several ranks, the first stands for all."""
        firsts: dict[int, list[RecordedPass]] = defaultdict(list)
        batches = []
        for each in (each for rank in self.ranks for each in rank.passes):
            first = next((other for other in firsts[each.number] if _are_equal(other.batch, each.batch)), None)
            if first is None:
                each.siblings = [each]
                firsts[each.number].append(each)
                batches.append(each)
            else:
                first.siblings.append(each)
                each.siblings = first.siblings
        return batches

    def shards(self, what: str, step: int, name: str, rank: int = 0) -> list[Stored]:
        """The distinct shards of a weight, a gradient or a tensor of optimizer state. Those of `rank` win."""
        by_start: dict[Shape, Stored] = {}
        for each in sorted(self.ranks, key=lambda each: each.number != rank):
            stored = each.tensors.get((what, step), {}).get(name)
            if stored and stored.nbytes:
                by_start.setdefault(stored.start, stored)
        return list(by_start.values())


def assembled(shards: list[Stored], start: Shape, shape: Shape) -> Array:
    """A box of a tensor, from its shards."""
    for shard in shards:
        if (shard.start, shard.shape) == (start, shape):
            return shard.read()
    box = np.zeros(shape, _STORED_AS[shards[0].dtype])
    for shard in shards:
        low = np.maximum(start, shard.start)
        high = np.minimum(np.add(start, shape), np.add(shard.start, shard.shape))
        if (low < high).all():
            inside = tuple(map(slice, low - shard.start, high - shard.start))
            box[tuple(map(slice, low - start, high - start))] = shard.raw()[inside]
    return decoded(box)


def _are_equal(a: Stored | None, b: Stored | None) -> bool:
    return a is not None and b is not None and np.array_equal(a.raw(), b.raw())


def _records(path: str) -> list[Record]:
    """A last line with no end is what a kill leaves."""
    with open(path, "rb") as journal:
        return [json.loads(line) for line in journal if line.endswith(b"\n")]
