"""Whether tying a model's head to its embedding, or untying it, changes what the model computes."""

from samerun.checkpoints import names
from samerun.matching.links import copy_of
from samerun.matching.proof import prove
from samerun.matching.weights import Weight, Weights


def is_head_a_stored_copy(sources: Weights, untied: Weights) -> bool:
    """True if the `untied` side stores a head beside its embedding, and A has the same numbers for both."""
    tables = _vocabulary_tables(sources)
    if not tables or len(_vocabulary_tables(untied)) < 2:
        return False
    first, *others = tables
    return all(prove(copy_of(first, other), sources, other).holds for other in others)


def _vocabulary_tables(weights: Weights) -> list[Weight]:
    """The embedding and the head: the largest matrices outside the layers."""
    matrices = []
    for key, weight in weights.items():
        if len(weight.shape) == 2 and weight.size and not names.parse(key).indices:
            matrices.append(weight)
    largest = max((matrix.size for matrix in matrices), default=0)
    return [matrix for matrix in matrices if matrix.size == largest]
