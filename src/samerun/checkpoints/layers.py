"""How far each layer moved: the figures of its tensors, added up."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from samerun.checkpoints.figures import relative_to
from samerun.core import words

Record = dict[str, Any]

_MOST_LAYERS_OF_ONE_TENSOR = 1000  # More would only repeat the list of tensors.


def layer_totals(differing: Sequence[Record], equal: Sequence[str]) -> list[Record]:
    """A record for each layer in which a tensor differs. `differing` has the tensors' records, and `equal` keys."""
    if not differing:
        return []
    members = defaultdict(list)
    for tensor in differing:
        members[_layer(tensor["key"])].append(tensor)
    if len(members) == len(differing) > _MOST_LAYERS_OF_ONE_TENSOR:
        return []
    equal_counts = Counter(map(_layer, equal))
    layers = sorted(members, key=words.natural)
    return [{"layer": layer, **total(members[layer], equal_counts[layer])} for layer in layers]


def total(differing: Sequence[Record], equal: int) -> Record:
    """The norms are over the tensors that differ, taken as one vector. None if no such tensor has norms."""
    measured = [tensor for tensor in differing if tensor["l2"] is not None]
    # A scalar, such as an optimizer's count of steps, would outweigh the tensors beside it.
    measured = [tensor for tensor in measured if tensor["shape"]] or measured
    record: Record = {"tensors": len(differing) + equal, "differing": len(differing)}
    if not measured:
        return record | {"max_abs": None, "l2": None, "rel_l2": None}
    l2 = math.hypot(*(tensor["l2"] for tensor in measured))
    if not math.isfinite(l2):
        return record | {"max_abs": l2, "l2": l2, "rel_l2": l2}
    norm = math.hypot(*(tensor["l2"] / tensor["rel_l2"] for tensor in measured if tensor["rel_l2"]))
    relative = relative_to(l2, norm)
    return record | {"max_abs": max(tensor["max_abs"] for tensor in measured), "l2": l2, "rel_l2": relative}


def _layer(key: str) -> str:
    """`model.layers.7` for a key within it. Any other key counts towards its module, such as `lm_head`."""
    if index := words.INDEX.search(key):
        return key[: index.end()]
    return key.rpartition(".")[0] or key
