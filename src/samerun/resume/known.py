"""Saved state that may differ after a correct restart, known by its writer's own layout."""

import math
from typing import NamedTuple

from samerun.core.checkpoint import Checkpoint, KeyPath, Value
from samerun.resume import contents


class TrainersKey(NamedTuple):
    """In a file that has the key `signature`, `key` and all beneath it may differ."""

    signature: str
    key: str
    reason: str


_HF, _MMENGINE = "total_flos", "message_hub.runtime_info.iter"
TRAINERS = (
    TrainersKey(_HF, "log_history", "Trainer's log, whose next loss is a mean over the steps since the restart"),
    TrainersKey(_MMENGINE, "message_hub.log_scalars", "MMEngine's log, which lacks the validation after the save"),
)

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_TORCH_STATE_BYTES = (5056, 16)
_TWISTER_WORDS = 624
_MOST_FIELDS = 5


def trainers_keys(checkpoint: Checkpoint) -> dict[str, str]:
    """The keys that the table lists, each with its reason."""
    keys = [item.key for item in contents.items(checkpoint)]
    rows = [row for row in TRAINERS if row.signature in keys]
    return {key: row.reason for row in rows for key in keys if f"{key}.".startswith(f"{row.key}.")}


def generator_keys(checkpoint: Checkpoint) -> set[str]:
    """The keys that hold the state of one of torch's, NumPy's or Python's random generators."""
    items = contents.items(checkpoint)
    roots: set[KeyPath] = set()
    for item in items:
        if isinstance(item, Value):
            if item.path[-2:] == (1, _TWISTER_WORDS):  # Python's is (version, 624 words and a position, spare)
                roots.add(item.path[:-2])
            elif isinstance(item.value, str) and item.value in _BIT_GENERATORS and len(item.path) > 1:
                roots.add(item.path[:-1])
        elif item.dtype.name == "uint8" and len(item.shape) == 1 and item.shape[0] in _TORCH_STATE_BYTES:
            roots.add(item.path)
        elif "int" in item.dtype.name and math.prod(item.shape) in (_TWISTER_WORDS, _TWISTER_WORDS + 1):
            # Its position lies beside it, if the generator has a place of its own.
            fields = sum(other.path[: len(item.path) - 1] == item.path[:-1] for other in items)
            roots.add(item.path[:-1] if len(item.path) > 1 and fields <= _MOST_FIELDS else item.path)
    return {item.key for item in items if any(item.path[: len(root)] == root for root in roots)}
