"""Is the save or the load at fault? If the files hold what was recorded, it is the load."""

import functools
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

_TELLING_BYTES = 16  # a smaller tensor may be found by chance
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
        if finding.severity != "error" or finding.details.get("at_fault") or self._contents is None:
            return finding
        answers = {self._holds(self._paths[key]) for key in finding.keys if key in self._paths} - {None}
        if not answers:
            return finding
        # A tensor that is all zeros, say, survives a save that harms the rest.
        side = "load" if all(answers) else "save"
        return replace(
            finding, message=f"{finding.message} {_SENTENCES[side]}", details={**finding.details, "at_fault": side}
        )

    def blame_failure(self, finding: Finding) -> Finding:
        """A strict load raises an error that names the keys that it misses."""
        if finding.cause != "raised":
            return finding
        said = "\n".join(line for line in finding.details["log"] if not line.startswith("  "))
        mentioned = [_parts(word) for word in re.findall(r"\w+(?:\.\w+)*", said)]
        keys = [
            key
            for key, path in self._paths.items()
            if (leaf := self._record.first(path)).dtype and leaf.role != "attribute"
            if any(word[-len(ending) :] == ending for ending in _endings(path, leaf) for word in mentioned)
        ]
        return self.blame(replace(finding, keys=keys))

    @functools.cached_property
    def _contents(self) -> tuple[Checkpoint, dict[Tensor, bytes]] | None:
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
        known = {each for path in self._record.copies for form in self._forms(path) for each in form}
        return max((math.prod(t.shape) for t, own in self._contents[1].items() if own not in known), default=0)

    def _holds(self, path: KeyPath) -> bool | None:
        assert self._contents
        checkpoint, digests = self._contents
        leaf, legible = self._record.first(path), not checkpoint.unread and not checkpoint.flaws
        items: list[Tensor | Value] = [*checkpoint.tensors, *checkpoint.values]
        found = ([item for item in items if _parts(item.key)[-len(end) :] == end] for end in _endings(path, leaf))
        namesakes = next(filter(None, found), [])
        if not leaf.dtype:
            wanted = [copy.value for copy in self._record.copies[path].values()]
            if any(isinstance(item, Tensor) for item in namesakes):
                return None
            stored = [item.value for item in namesakes or checkpoint.values if isinstance(item, Value)]
            if all(value in stored for value in wanted):
                return True if namesakes else None
            return False if legible or namesakes else None
        shapes = {leaf.shape} | {
            shard.box.shape for copy in self._record.copies[path].values() for shard in copy.shards
        }
        if alike := {digests[item] for item in namesakes if isinstance(item, Tensor) and item.shape in shapes}:
            return any(form <= alike for form in self._forms(path))
        if any(form <= set(digests.values()) for form in self._forms(path)):
            tensor = self._record.item(path)
            return True if isinstance(tensor, Tensor) and tensor.nbytes >= _TELLING_BYTES and not leaf.uniform else None
        return False if legible and not namesakes and self._largest_unknown <= math.prod(leaf.shape) else None

    def _forms(self, path: KeyPath) -> list[set[bytes]]:
        """The sets of digests under which a tensor may be stored: whole, or shard by shard."""
        copies = self._record.copies[path]
        shards = {shard.digest for copy in copies.values() for shard in copy.shards}
        if not shards:
            return []
        return [shards, {digest(self._record.read(path))}] if self._record.first(path).sharded else [shards]


def _endings(path: KeyPath, leaf: Leaf) -> list[list[str]]:
    """Longest first. The case chooses the first name, and whether an optimizer's state lies under "state"."""
    return [_parts(join_key(path[skip:])) for skip in range(min(3 if leaf.owner else 2, len(path)))]


@functools.lru_cache(1 << 16)
def _parts(key: str) -> list[str]:
    return [part for part in key.split(".") if part not in ("module", *WRAPPED)]
