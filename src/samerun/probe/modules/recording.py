"""The format of a recording of modules, which docs/locate.md describes: its writer, and its reader.

Each process appends JSON records to `PID.jsonl`, and the bytes of tensors to `PID.bin`.
"""

import functools
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from .values import DTYPES, Array, HostTensor, Shape

Record = dict[str, Any]
CallKey = tuple[str, int]
"""A module's path, and how many calls of it came before in the same pass."""
Unwatched = Literal["evaluation", "later_pass", "thread", "traced", "many_tensors"]
"""Why a call, or some of its tensors, went unwatched."""

_SAMPLED = 16
_MOST_AXES = 32
_MOST_ELEMENTS = 1 << 48
_STORED_AS = {name: name for name in DTYPES} | {"bfloat16": "uint16"}


class BudgetError(Exception):
    """The next tensor would not fit the disk budget."""


class StoredTensor(NamedTuple):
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
        self._earlier: dict[tuple[str, int, bytes], StoredTensor] = {}

    def write(self, kind: str, **fields: Any) -> None:
        self._tensors.flush()
        self._journal.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def store(self, value: HostTensor, start: Shape | None = None, whole: Shape | None = None) -> list[Any]:
        """What stands for the tensor in a record. One module's output is the next one's input, and is stored once."""
        shape = value.array.shape
        items = value.array.reshape(-1)
        if value.dtype == "bfloat16":
            items = (np.ascontiguousarray(items, "f4").view("u4") >> 16).astype("u2")
        items = np.ascontiguousarray(items, _STORED_AS[value.dtype])
        sample = (value.dtype, items.size, _sample(items))
        stored = self._earlier.get(sample)
        self._tensors.flush()
        if stored is None or not np.array_equal(stored.raw(), items):
            stored = StoredTensor(self._tensors.name, self._tensors.tell(), value.dtype, items.shape, (), ())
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
    key: CallKey
    epsilon: float
    draws: bool
    """Whether it drew random numbers, in its own code or below."""
    random: list[StoredTensor]
    """The generators' state as it began and as it ended."""
    values: dict[str, dict[str, StoredTensor]]
    """By side, which is `inputs`, `outputs` or `choices`, and then by role."""
    gradients: dict[tuple[str, str], list[StoredTensor]]
    """By side and role: one for each backward pass that reached the value."""

    @property
    def main_input(self) -> StoredTensor | None:
        return next(iter(self.values["inputs"].values()), None)


class RecordedPass:
    """The calls that one rank made for one batch."""

    def __init__(self, rank: int, record: Record) -> None:
        self.rank = rank
        self.number = int(record["number"])
        self.step = int(record["step"])
        self.trains = bool(record["trains"])
        self.calls: dict[CallKey, RecordedCall] = {}
        """In the order in which they began."""
        self.siblings = [self]
        """The passes of all ranks that got this same batch, as under tensor parallelism."""

    @functools.cached_property
    def draws(self) -> bool:
        return any(call.draws for call in self.calls.values())

    @property
    def batch(self) -> StoredTensor | None:
        """The first tensor that any module got."""
        return next((call.main_input for call in self.calls.values() if call.main_input), None)


class RecordedRank:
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
        self.tensors: dict[tuple[str, int], dict[str, StoredTensor]] = defaultdict(dict)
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

    def _by_role(self, tensors: Record) -> dict[str, StoredTensor]:
        return {role: self._stored(tensor) for role, tensor in tensors.items()}

    def _stored(self, tensor: list[Any]) -> StoredTensor:
        offset, dtype, shape, start, whole = tensor
        if any(type(number) is not int or number < 0 for number in (offset, *shape, *start, *whole)):
            raise ValueError("a size or an offset is not a whole number from 0 up")
        if len(whole) > _MOST_AXES or math.prod(filter(None, whole)) > _MOST_ELEMENTS:
            raise ValueError("a tensor has an impossible shape")
        if any(first + size > end for first, size, end in zip(start, shape, whole, strict=True)):
            raise ValueError("a shard lies outside its tensor")
        stored = StoredTensor(self._tensors, offset, dtype, tuple(shape), tuple(start), tuple(whole))
        if offset + stored.nbytes > self._size:
            raise ValueError(f"{os.path.basename(self._tensors)} is cut short")
        return stored


class Recording:
    """Raises ValueError, TypeError or LookupError for one that is malformed."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        processes = map(RecordedRank, journals_in(folder))
        # A helper process may call a model too. The one that did most is the rank.
        by_number = {rank.number: rank for rank in sorted(processes, key=lambda rank: len(rank.records["pass"]))}
        self.ranks = [by_number[number] for number in sorted(by_number)]

    @property
    def trains(self) -> bool:
        return any(rank.records["loss"] for rank in self.ranks)

    def records(self, kind: str) -> list[Record]:
        """Of all ranks, each with its `rank`."""
        records = []
        for rank in self.ranks:
            records += [record | {"rank": rank.number} for record in rank.records[kind]]
        return records

    def called_modules(self) -> set[str]:
        modules: set[str] = set()
        for recorded in self._passes():
            modules.update(module for module, _ in recorded.calls)
        return modules

    @functools.cached_property
    def batches(self) -> list[RecordedPass]:
        """The passes, rank by rank. Of those that got one batch on several ranks, the first stands for all."""
        lookalikes: dict[object, list[RecordedPass]] = defaultdict(list)
        batches = []
        for recorded in self._passes():
            earlier = lookalikes[recorded.number, _sample(recorded.batch.raw())] if recorded.batch else []
            first = next((other for other in earlier if _are_equal(other.batch, recorded.batch)), None)
            if first is None:
                earlier.append(recorded)
                batches.append(recorded)
            else:
                first.siblings.append(recorded)
                recorded.siblings = first.siblings
        return batches

    def shards(self, what: str, step: int, name: str, rank: int = 0) -> list[StoredTensor]:
        """The distinct shards of a weight, a gradient or a tensor of optimizer state. Those of `rank` win."""
        by_start: dict[Shape, StoredTensor] = {}
        for each in sorted(self.ranks, key=lambda each: each.number != rank):
            stored = each.tensors.get((what, step), {}).get(name)
            if stored and stored.nbytes:
                by_start.setdefault(stored.start, stored)
        return list(by_start.values())

    def _passes(self) -> Iterator[RecordedPass]:
        for rank in self.ranks:
            yield from rank.passes


def journals_in(folder: str) -> list[str]:
    """The paths of the files of records, but for empty ones."""
    paths = [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if name.endswith(".jsonl")]
    return [path for path in paths if os.path.getsize(path)]


def assembled(shards: list[StoredTensor], start: Shape, shape: Shape) -> Array:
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


def _sample(items: Array) -> bytes:
    """A few of the items, which tell most tensors apart."""
    return items.reshape(-1)[:: items.size // _SAMPLED + 1].tobytes()


def _are_equal(a: StoredTensor | None, b: StoredTensor | None) -> bool:
    return a is not None and b is not None and np.array_equal(a.raw(), b.raw())


def _records(path: str) -> list[Record]:
    """A last line with no end, as a kill leaves it, is skipped."""
    with open(path, "rb") as journal:
        return [json.loads(line) for line in journal if line.endswith(b"\n")]
