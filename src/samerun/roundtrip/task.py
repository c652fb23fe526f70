"""What the ranks of one save or load are told."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from samerun.core.checkpoint import KeyPath
from samerun.roundtrip.layouts import ParallelLayout


@dataclass(frozen=True, kw_only=True)
class Task:
    case: Path
    layout: ParallelLayout
    steps: int
    ignore: tuple[str, ...]
    folder: Path
    """For the snapshots."""
    path: Path | str
    """What `save` and `load` are given."""
    record_next_step: bool = True
    zero_gradients: Collection[KeyPath] = ()
    """Of these tensors, between the load and the next step."""
