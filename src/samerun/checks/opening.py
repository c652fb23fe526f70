"""Opening a checkpoint for `show`, `diff` and `match`."""

from typing import Any

from samerun.core.checkpoint import Checkpoint
from samerun.formats import open_checkpoint


def open_usable(what: Any) -> Checkpoint:
    """Open a checkpoint. Raises for a damaged file, whose keys cannot be trusted; a folder may have sound files."""
    checkpoint = open_checkpoint(what)
    if checkpoint.flaws and (getattr(checkpoint.source, "single", False) or not checkpoint.tensors):
        raise checkpoint.flaws[0]
    return checkpoint


def described(checkpoint: Checkpoint) -> dict[str, Any]:
    """One side of a comparison, as the report's JSON has it."""
    return {
        "location": checkpoint.location,
        "format": checkpoint.format,
        "tensors": len(checkpoint.tensors),
        "values": len(checkpoint.values),
        "bytes": checkpoint.nbytes,
        "unread": checkpoint.unread,
    }
