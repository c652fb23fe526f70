"""A checkpoint, made ready for matching."""

from typing import NamedTuple

from samerun.checkpoints.keys import Entry, under
from samerun.core.checkpoint import Checkpoint
from samerun.formats.quantized import decode
from samerun.matching.settings import Settings
from samerun.matching.weights import Weight, Weights


class Side(NamedTuple):
    checkpoint: Checkpoint
    weights: Weights
    settings: Settings
    undecoded: dict[str, str]
    """Keys of packed tensors that could not be decoded, each with the reason."""
    activation_scales: list[str]
    root: str
    """The prefix that was taken off the keys."""


def side_of(checkpoint: Checkpoint, root: str | None = None, name: str = "A") -> Side:
    decoded = decode(checkpoint)
    tensors = decoded.checkpoint.tensors
    prefix = f"{root.strip('.')}." if root and root.strip(".") else ""
    weights: Weights = {}
    undecoded = {}
    by_identity = {id(tensor): tensor for tensor in tensors}
    for entry in under(root, [Entry(tensor.key, tensor, tensor.key) for tensor in tensors], name):
        key, tensor = entry.key, by_identity[id(entry.item)]
        while key in weights:  # `1` and `"1"` are both kept
            key += "'"
        weight = weights[key] = Weight(key, tensor, checkpoint.source, (key,))
        if quantized := decoded.weights.get(entry.original):
            weight.stored = tuple(part.removeprefix(prefix) for part in quantized.parts)
            weight.scheme = quantized.scheme
            weight.allowed = Weight(key, quantized.allowed, checkpoint.source, ())
        if entry.original in decoded.undecoded:
            undecoded[key] = decoded.undecoded[entry.original]
    return Side(checkpoint, weights, Settings(checkpoint.values), undecoded, decoded.activation_scales, prefix)
