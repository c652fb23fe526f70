"""Opening a checkpoint for `show` and `diff`."""

from typing import Any

from samerun.core.checkpoint import Checkpoint
from samerun.formats import open_checkpoint


def open_usable(what: Any) -> Checkpoint:
    """A damaged folder may still have sound files. A damaged file's list of keys cannot be trusted, so that raises."""
    checkpoint = open_checkpoint(what)
    if checkpoint.flaws and (getattr(checkpoint.source, "single", False) or not checkpoint.tensors):
        raise checkpoint.flaws[0]
    return checkpoint
