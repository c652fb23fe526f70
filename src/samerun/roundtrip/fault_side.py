"""Is the save or the load at fault? If the files hold what was recorded, it is the load."""

import functools
import itertools
import math
import re
from dataclasses import replace
from pathlib import Path

from samerun.core.checkpoint import Checkpoint, KeyPath, Tensor, Value, join_key
from samerun.core.errors import SamerunError
from samerun.core.reader import Reader
from samerun.core.report import Finding
from samerun.formats import open_checkpoint
from samerun.roundtrip.results import Saver
from samerun.roundtrip.snapshot import WRAPPED, Leaf, digest

_DISTINCTIVE_BYTES = 16  # a smaller tensor may be found by chance
_SENTENCES = {
    "save": "The checkpoint does not hold what was recorded, so the save is at fault.",
    "load": "The checkpoint holds what was recorded, so the load is at fault.",
}


class SavedFiles:
    """One checkpoint, read without the case's code. Keys may be anything, so tensors are also sought by content."""

    def __init__(self, saver: Saver) -> None:
        self._record = saver.trained
        self._path = Path(saver.task.path)
        self._paths = {join_key(path): path for path in saver.trained.copies}

    def blame(self, finding: Finding) -> Finding:
        """The finding, with the side that is at fault if the files show it."""
        if finding.severity != "error" or finding.details.get("at_fault") or self._contents is None:
            return finding
        paths = [self._paths[key] for key in finding.keys if key in self._paths]
        answers = set(map(self._holds, paths)) - {None}
        if not answers:
            return finding
        # A tensor that is all zeros, say, survives a save that harms the rest.
        side = "load" if all(answers) else "save"
        return replace(
            finding, message=f"{finding.message} {_SENTENCES[side]}", details={**finding.details, "at_fault": side}
        )

    def blame_failure(self, finding: Finding) -> Finding:
        """`blame` for a load that raised, by the keys that its error names, as a strict load's does."""
        if finding.cause != "raised":
            return finding
        message = "\n".join(line for line in finding.details["log"] if not line.startswith("  "))
        mentioned = [_parts(word) for word in re.findall(r"\w+(?:\.\w+)*", message)]
        keys = []
        for key, path in self._paths.items():
            leaf = self._record.first(path)
            if not leaf.dtype or leaf.role == "attribute":
                continue
            pairs = itertools.product(mentioned, _endings(path, leaf))
            if any(_ends_with(word, ending) for word, ending in pairs):
                keys.append(key)
        return self.blame(replace(finding, keys=keys))

    @functools.cached_property
    def _contents(self) -> tuple[Checkpoint, dict[Tensor, bytes]] | None:
        """The checkpoint, and the digest of each of its tensors. None if it cannot be read."""
        # A save may also have written beside its path, as `f"{path}.pt"` does.
        beside = any(entry != self._path for entry in self._path.parent.iterdir())
        if not any(entry.is_file() for entry in self._path.parent.rglob("*")):
            return Checkpoint(location=str(self._path), format="nothing", source=self._record.store), {}
        try:
            checkpoint = open_checkpoint(self._path.parent if beside else self._path)
            reader = Reader(checkpoint.source)
            return checkpoint, {tensor: digest(reader.read(tensor.window())) for tensor in checkpoint.tensors}
        except (SamerunError, OSError):
            return None

    @functools.cached_property
    def _largest_unknown(self) -> int:
        """The size of the largest stored tensor that is none of the recorded ones. It may be several, packed."""
        assert self._contents
        recorded: set[bytes] = set()
        for path in self._record.copies:
            recorded.update(*self._forms(path))
        unknown = [tensor for tensor, stored in self._contents[1].items() if stored not in recorded]
        return max((math.prod(tensor.shape) for tensor in unknown), default=0)

    def _holds(self, path: KeyPath) -> bool | None:
        """Whether the files hold what was recorded under this key. None if that cannot be told."""
        assert self._contents
        checkpoint, leaf = self._contents[0], self._record.first(path)
        same_name = _stored_under(checkpoint, _endings(path, leaf))
        all_read = not checkpoint.unread and not checkpoint.flaws
        if leaf.dtype:
            return self._holds_tensor(path, same_name, all_read)
        if any(isinstance(item, Tensor) for item in same_name):
            return None
        stored = [item.value for item in same_name or checkpoint.values if isinstance(item, Value)]
        if all(copy.value in stored for copy in self._record.copies[path].values()):
            return True if same_name else None
        return False if all_read or same_name else None

    def _holds_tensor(self, path: KeyPath, same_name: list[Tensor | Value], all_read: bool) -> bool | None:
        assert self._contents
        digests, leaf = self._contents[1], self._record.first(path)
        shapes = {leaf.shape}
        for copy in self._record.copies[path].values():
            shapes.update(shard.box.shape for shard in copy.shards)
        candidates = {digests[item] for item in same_name if isinstance(item, Tensor) and item.shape in shapes}
        if candidates:
            return any(form <= candidates for form in self._forms(path))
        if any(form <= set(digests.values()) for form in self._forms(path)):
            tensor = self._record.item(path)
            distinctive = isinstance(tensor, Tensor) and tensor.nbytes >= _DISTINCTIVE_BYTES and not leaf.uniform
            return True if distinctive else None
        if all_read and not same_name and self._largest_unknown <= math.prod(leaf.shape):
            return False
        return None

    def _forms(self, path: KeyPath) -> list[set[bytes]]:
        """The sets of digests under which a tensor may be stored: whole, or shard by shard."""
        shards: set[bytes] = set()
        for copy in self._record.copies[path].values():
            shards.update(shard.digest for shard in copy.shards)
        if not shards:
            return []
        if not self._record.first(path).sharded:
            return [shards]
        return [shards, {digest(self._record.read(path))}]


def _stored_under(checkpoint: Checkpoint, endings: list[list[str]]) -> list[Tensor | Value]:
    """The items whose keys have the first of these endings that any key has."""
    items: list[Tensor | Value] = [*checkpoint.tensors, *checkpoint.values]
    for ending in endings:
        matching = [item for item in items if _ends_with(_parts(item.key), ending)]
        if matching:
            return matching
    return []


def _ends_with(parts: list[str], ending: list[str]) -> bool:
    return parts[-len(ending) :] == ending


def _endings(path: KeyPath, leaf: Leaf) -> list[list[str]]:
    """How the stored key may end, longest first. A save may rename the first step of a path, and drop "state"."""
    most_skipped = min(2 if leaf.owner else 1, len(path) - 1)
    return [_parts(join_key(path[skip:])) for skip in range(most_skipped + 1)]


@functools.lru_cache(1 << 16)
def _parts(key: str) -> list[str]:
    return [part for part in key.split(".") if part not in ("module", *WRAPPED)]
