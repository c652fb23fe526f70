"""Which tensors are the same under other keys, for `diff`. It compares them itself, so here a sample is enough."""

from collections import Counter

from samerun.checkpoints.keys import Entry
from samerun.core.checkpoint import Tensor
from samerun.core.errors import DamageError
from samerun.core.source import Source
from samerun.matching.parallel import each_result
from samerun.matching.proof import fitted
from samerun.matching.search import Search
from samerun.matching.weights import Weight, Weights


def lookalikes(sources: tuple[Source, Source], a: list[Entry], b: list[Entry]) -> list[tuple[str, str]]:
    """Keys of A and B whose tensors begin alike, though cast, transposed or reshaped. No key is in two pairs."""
    known, sought = _weights(sources[0], a), _weights(sources[1], b)
    search = Search(known)

    def source_of(target: Weight) -> str | None:
        for link in search.whole(target):
            found = fitted(link, known, target)
            if found and not found.parts[0].arithmetic.is_affine:
                return found.parts[0].key
        return None

    sizes = {weight.size for weight in known.values()}
    try:
        found = list(each_result(source_of, [weight for weight in sought.values() if weight.size in sizes]))
    except DamageError:
        return []
    pairs = [(source, target.key) for target, source in found if source is not None]
    takers = Counter(source for source, _ in pairs)
    return [pair for pair in pairs if takers[pair[0]] == 1]


def _weights(source: Source, entries: list[Entry]) -> Weights:
    tensors = [(entry.key, entry.item) for entry in entries if isinstance(entry.item, Tensor) and entry.item.nbytes]
    return {key: Weight(key, tensor, source, (key,)) for key, tensor in tensors}
