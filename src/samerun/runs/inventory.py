"""What a checkpoint holds, by the probe's digests: this tells "never saved" from "saved wrong" and "not loaded"."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from samerun.core.boxes import Box
from samerun.core.checkpoint import Checkpoint, Tensor
from samerun.core.numbers import Array
from samerun.core.reader import Reader
from samerun.probe.array_digest import in_numpy
from samerun.traces import summaries
from samerun.traces.records import Summaries

NEVER_SAVED, SAVED_WRONG, NOT_LOADED = "never saved", "saved wrong", "not loaded"
_LARGEST_BYTES = 256 << 20


@dataclass
class Inventory:
    digests: dict[str, list[str]] = field(default_factory=dict)
    """Each with the keys of the tensors that have it."""
    keys: list[str] = field(default_factory=list)
    numbers: dict[str, object] = field(default_factory=dict)
    entries: list[set[str]] = field(default_factory=list)
    """The outermost keys of each file that holds both tensors and plain values, and so is more than weights."""
    complete: bool = False

    def add(self, checkpoint: Checkpoint) -> None:
        keys = [item.key for items in (checkpoint.tensors, checkpoint.values) for item in items]
        self.keys += keys
        if checkpoint.tensors and checkpoint.values:
            self.entries.append({key.partition(".")[0] for key in keys})
        if checkpoint.tensors:  # a file of numbers alone may be a report, which no restart is meant to load
            self.numbers |= {item.key: item.value for item in checkpoint.values if isinstance(item.value, int | float)}
        for tensor in checkpoint.tensors:
            for box in _boxes(tensor):
                if math.prod(box.shape) * tensor.dtype.itemsize > _LARGEST_BYTES:
                    self.complete = False
                else:
                    items = Reader(checkpoint.source).read(tensor.window(box))
                    self.digests.setdefault(digest(items), []).append(tensor.key)

    def holds(self, wanted: Iterable[str]) -> bool:
        """True if it holds most of these. Scalars and zeros turn up by chance, so they count only by themselves."""
        every = list(wanted)
        telling = [summary for summary in every if len(set(summaries.parse(summary).samples)) > 1] or every
        return 2 * sum(summaries.digest(summary) in self.digests for summary in telling) > len(telling)

    def holds_number(self, number: object, name: str) -> bool:
        """A round number turns up by chance, so it counts only under a key that ends as `name` does."""
        keys = [key for key, value in self.numbers.items() if value == number]
        return _is_no_accident(number, name, keys)

    def holds_array(self, summary: str, name: str) -> bool:
        """Zeros turn up by chance, and an array of one number counts as that number does."""
        if summaries.is_zero({name: summary}):
            return False
        keys, number = self.digests.get(summaries.digest(summary), []), summaries.scalar(summary)
        return bool(keys) if number is None else _is_no_accident(number, name, keys)

    def fate(self, lost: Summaries, found: Summaries, *, comparable: bool) -> str | None:
        """`comparable` says that the tensors have the same layout in the process as in the files."""
        if not all(summaries.parse(summary).digest for summary in lost.values()):
            return None
        if self.holds(lost.values()):
            return NOT_LOADED
        if not summaries.is_zero(found) and self.holds(found.values()):
            return SAVED_WRONG
        if not (self.complete and comparable):
            return None
        return SAVED_WRONG if lost.keys() == found.keys() and summaries.cast_through(lost, found) else NEVER_SAVED

    def fate_of_key(self, word: str) -> str | None:
        if any(word in key for key in self.keys):
            return NOT_LOADED
        return NEVER_SAVED if self.complete else None


def _is_no_accident(number: object, name: str, keys: list[str]) -> bool:
    is_round = not isinstance(number, float) or number == round(number, 4)
    return any(not is_round or key.rpartition(".")[2] == name.rpartition(".")[2] for key in keys)


def digest(items: Array) -> str:
    return f"{in_numpy(items):016x}"


def _boxes(tensor: Tensor) -> Iterator[Box]:
    """The whole tensor, and each shard, which is all that one rank sees of it."""
    yield Box.whole(tensor.grid)
    if len(tensor.pieces) > 1:
        yield from (Box(piece.start, piece.shape) for piece in tensor.pieces)
