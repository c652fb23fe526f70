"""What layouts with one file for each rank share."""

from collections.abc import Iterator
from typing import Any

from samerun.core.checkpoint import KeyPath, Tensor, Value, join_key
from samerun.formats.base.fetching import side_by_side
from samerun.formats.base.files import File, Folder
from samerun.formats.base.nodes import Spelled
from samerun.formats.base.part import Part
from samerun.formats.base.tree import describe_tree
from samerun.formats.pytorch.archive import load_saved

_MOST_LISTED = 100

Loaded = tuple[int, File, Any]
"""A rank, its file, and the object that it saved."""


def take_ranks(folder: Folder, pattern: str) -> dict[int, File]:
    """The files whose names match, by the rank in the pattern's group."""
    return dict(sorted((int(match[1]), folder.take(match[0])) for match in folder.matching(pattern)))


def require_ranks(part: Part, folder: Folder, files: dict[int, File], world: int, name: str) -> None:
    """Each of `world` ranks must have a file, and no other. `name` has `{}` for the rank."""
    absent = [rank for rank in range(min(world, len(files) + _MOST_LISTED)) if rank not in files]
    part.flaws += [folder.missing(name.format(rank)) for rank in absent]
    if files and max(files) >= world:
        part.flaws.append(folder.unfinished(f"{name.format(max(files))} is from a save at another world size"))


def load_ranks(part: Part, files: dict[int, File]) -> Iterator[Loaded]:
    """Each rank's saved object. A file that cannot be loaded is a flaw."""

    def load(file: File, rank: int) -> tuple[Part, Any]:
        own, state = Part(""), None
        with own.surviving():
            state = load_saved(file, own)
        return own, state

    steps = SameStep(part)
    for rank, file, (own, state) in side_by_side(files, load):
        part.include(own)
        if not own.flaws:
            if isinstance(state, dict):
                steps.add(file, {name: state.get(name) for name in ("global_step", "global_steps")})
            yield rank, file, state


class SameStep:
    """Finds ranks whose step counters disagree, as after a save over an older one that stopped between two ranks."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self._first: dict[Any, tuple[int, File]] = {}

    def add(self, file: File, counters: dict[Any, Any]) -> None:
        """Counters that are tensors are left out here, since they are compared as replicas."""
        for key, step in counters.items():
            if type(step) is int:
                first, other = self._first.setdefault(key, (step, file))
                if step != first:
                    reason = (
                        f"the files are from two saves: this one is at step {step:,}, and {other.name} at {first:,}"
                    )
                    self._part.flaws.append(file.damaged(reason, kind="incomplete"))
                    return


class Replicated:
    """A state that every rank saves, described once.

    Each rank's copy of a tensor is a piece, so shared code compares them. A value that is not as in the first rank is
    listed again under `rank<r>`.
    """

    def __init__(self, part: Part) -> None:
        self._part = part
        self._tensors: dict[KeyPath, Tensor] = {}
        self._values: dict[KeyPath, dict[KeyPath, str]] = {}

    def add(self, rank: int, file: File, state: Any, path: KeyPath) -> None:
        found = Part("")
        describe_tree(found, state, file.name, path)
        for tensor in found.tensors:
            self.add_tensor(tensor)
        self.add_values(rank, found.values, path)

    def add_values(self, rank: int, values: list[Value], path: KeyPath) -> None:
        """All of a rank's values under this path."""
        texts = {value.path: repr(value.value) for value in values}
        first = self._values.setdefault(path, texts)
        if first is texts:
            self._part.values += values
        elif first != texts:
            differing = [value for value in values if first.get(value.path) != texts[value.path]]
            differing += [Value(lost, Spelled("<absent>")) for lost in first if lost not in texts]
            self._part.values += [value._replace(path=(f"rank{rank}", *value.path)) for value in differing]

    def add_tensor(self, tensor: Tensor) -> None:
        """A rank's pieces of a tensor: all of it, or a shard."""
        first = self._tensors.setdefault(tensor.path, tensor)
        if first is tensor:
            tensor.pieces = list(tensor.pieces)
            self._part.tensors.append(tensor)
        elif (first.dtype, first.shape) != (tensor.dtype, tensor.shape):
            raise ValueError(f"the ranks disagree on the shape or dtype of {join_key(tensor.path)}")
        else:
            first.pieces += tensor.pieces  # type: ignore[operator]
