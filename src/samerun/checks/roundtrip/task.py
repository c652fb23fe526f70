"""What the ranks of one save or load are told."""

from dataclasses import dataclass
from pathlib import Path

from samerun.checks.roundtrip.layouts import Layout


@dataclass(frozen=True, kw_only=True)
class Task:
    case: Path
    layout: Layout
    steps: int
    ignore: tuple[str, ...]
    folder: Path
    """For the snapshots."""
    path: Path | str
    """What `save` and `load` are given."""
