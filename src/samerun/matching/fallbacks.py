"""Searches for the rare conversions that keep no row or column whole. They run on what the usual one leaves."""

import math
from collections.abc import Iterator

from samerun.core.numbers import Array
from samerun.matching import orders, similarity
from samerun.matching.lines import SHORTEST, Cut, natural_cuts
from samerun.matching.links import Link, LinkPart
from samerun.matching.proof import take_lines
from samerun.matching.search import Hints, Search
from samerun.matching.similarity import LineIndex, threshold
from samerun.matching.weights import Weight, Weights, as_numbers

_MOST_LINES = 1 << 22


def fallbacks(sources: Weights, targets: list[Weight], sizes: list[int]) -> Iterator[tuple[Search, list[Weight]]]:
    """Each search that could find something, with the targets to try it on. `sizes` are all tensors'."""
    targets = [target for target in targets if not target.scheme]
    for flat, others in ((targets, list(sources.values())), (list(sources.values()), targets)):
        largest = max((weight.size for weight in flat if len(weight.shape) == 1), default=0)
        fitting = [weight for weight in others if weight.size < largest]
        length = math.gcd(*sizes)
        if any(len(weight.shape) > 1 for weight in fitting) and SHORTEST <= length >= largest / _MOST_LINES:
            yield FlatSearch(sources, Cut(length)), targets
    yield CrosswiseSearch(sources), [target for target in targets if len(target.shape) > 1]


class FlatSearch(Search):
    """Finds tensors within a flat buffer of many, by cutting all into pieces of one length."""

    def __init__(self, sources: Weights, cut: Cut) -> None:
        super().__init__(sources)
        self._cut = cut

    def cuts(self, weight: Weight, *, indexed: bool = False) -> list[Cut]:
        return [self._cut] if weight.size % self._cut.length == 0 else []


class CrosswiseSearch(Search):
    """Finds links under which lines are also reordered or padded within. It reads more, and sees through less."""

    def features(self, weight: Weight, cut: Cut, lines: range) -> Array:
        return similarity.extremes(weight, cut, lines)

    def kind(self, cut: Cut) -> int:
        return 0

    def cuts(self, weight: Weight, *, indexed: bool = False) -> list[Cut]:
        every = natural_cuts(weight.shape)
        return [cut for cut in every if similarity.EXTREMES <= cut.length <= weight.size // SHORTEST]

    def links(self, target: Weight, hints: Hints) -> Iterator[Link]:
        for cut in self.cuts(target):
            for link in self._assembled(target, cut, hints.get(cut, [])):
                yield link._replace(parts=tuple(self._aligned(link, part, target) for part in link.parts))

    def _aligned(self, link: Link, part: LinkPart, target: Weight) -> LinkPart:
        """The part with the order of the elements in its lines, found as that of the lines was."""
        source = self.sources[part.key]
        a = take_lines(source, part.cut, part.picks[:32], range(part.cut.length))
        b = take_lines(target, link.cut, part.places[:32], range(link.cut.length))
        known = similarity.normalised(as_numbers(source.dtype, a).T)
        along, scores = LineIndex(known).nearest(similarity.normalised(as_numbers(target.dtype, b).T))
        along[scores < min(threshold(len(a)), 0.99)] = -1
        order = orders.compact(along)
        return part if isinstance(order, range) and order == range(part.cut.length) else part._replace(along=order)
