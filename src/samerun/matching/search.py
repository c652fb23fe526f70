"""Proposing links from content alone.

Where tensors were renamed, fused or stacked, the first lines of each source are somewhere in B. Where one was split,
the first lines of each piece are somewhere in A. So only the first lines of every tensor need to be kept.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from samerun.checkpoints import names
from samerun.core import words
from samerun.core.boxes import Shape
from samerun.core.numbers import Array
from samerun.matching import similarity
from samerun.matching.assignment import Anchor, Assignment
from samerun.matching.lines import Cut, cuts, natural_cuts
from samerun.matching.links import Link, LinkPart, copy_of
from samerun.matching.parallel import each_result
from samerun.matching.similarity import LineIndex, threshold
from samerun.matching.weights import Weight, Weights

_FIRST_LINES = 3
_MOST_RIVALS = 4
_MOST_DUPLICATES = 64
_MOST_PRODUCTS = 1 << 27
_MOST_POOLED = 1 << 22

Cutting = tuple[Weight, Cut]
Hints = dict[Cut, list[Anchor]]
"""What is known of a tensor of B, for each way to cut it."""


class Line(NamedTuple):
    weight: Weight
    cut: Cut
    number: int


class FirstLines(NamedTuple):
    lines: list[Line]
    finder: LineIndex


class Search:
    """Finds links under which lines stay whole. Safe to use from several threads."""

    def __init__(self, sources: Weights) -> None:
        self.sources = sources
        self._by_kind: dict[int, list[Line]] = defaultdict(list)
        self._first_lines: dict[int, FirstLines | None] = {}
        self._families: dict[tuple[str, Shape], list[Weight]] = defaultdict(list)
        for key, source in sources.items():
            self._families[words.masked(key), source.shape].append(source)
        self._lock = threading.Lock()

    def features(self, weight: Weight, cut: Cut, lines: range) -> Array:
        return similarity.heads(weight, cut, lines)

    def kind(self, cut: Cut) -> int:
        """Only lines of one kind can match."""
        return cut.length

    def cuts(self, weight: Weight, *, indexed: bool = False) -> list[Cut]:
        if weight.scheme:  # other cuts would each give a fault another chance to pass for noise
            return natural_cuts(weight.shape)[: len(weight.shape)]
        return natural_cuts(weight.shape) if indexed and len(weight.shape) > 1 else cuts(weight.shape)

    def links(self, target: Weight, hints: Hints) -> Iterator[Link]:
        """Links that may hold, the cheapest first. Take no more once one does."""
        for cut, anchors in hints.items():
            yield from self._assembled(target, cut, anchors)
        yield from self.whole(target)
        for cut in self.cuts(target):
            if cut not in hints and self._known(cut):
                yield from self._assembled(target, cut, [])

    def whole(self, target: Weight) -> Iterator[Link]:
        """Links to tensors of A that begin as the target does, and have as many lines. This reads little."""
        for cut in itertools.islice(filter(self._known, self.cuts(target)), 2):
            yield from self._whole(target, cut)

    def index(self, starts: list[Line]) -> FirstLines | None:
        """A few lines from each of these on, ready to be found. None if all are constant."""

        def read(start: Line) -> Array:
            weight, cut, number = start
            return self.features(weight, cut, range(weight.size // cut.length)[number : number + _FIRST_LINES])

        lines, features = [], []
        for (weight, cut, number), found in each_result(read, starts, weight=lambda start: start.weight):
            lines += [Line(weight, cut, number + later) for later in range(len(found))]
            features.append(found)
        if not lines:
            return None
        known = np.concatenate(features)
        varied = np.flatnonzero(known.any(axis=1))
        return FirstLines([lines[i] for i in varied], LineIndex(known[varied])) if len(varied) else None

    def _whole(self, target: Weight, cut: Cut) -> Iterator[Link]:
        known = self._known(cut)
        assert known is not None
        lines = range(target.size // cut.length)
        first = self.features(target, cut, lines[:_FIRST_LINES])
        number = int(first.any(axis=1).argmax())
        tried = set()
        for find in (known.finder.all_equal, known.finder.all_near):
            rivals = [known.lines[i] for i in find(first[number], _MOST_DUPLICATES)]
            rivals = [line for line in rivals if line.number == number and line.weight.size == target.size]
            if find == known.finder.all_equal:
                rivals.sort(key=lambda line: names.affinity(line.weight.key, target.key), reverse=True)
            for line in rivals[:_MOST_RIVALS]:
                if line not in tried:
                    tried.add(line)
                    part = LinkPart(line.weight.key, line.cut, lines, lines)
                    is_copy = line.cut == cut
                    yield copy_of(line.weight, target) if is_copy else Link(target.key, target.shape, cut, (part,))
            if not tried and len(known.lines) > _MOST_PRODUCTS >> 14:
                return  # trying every tensor for each would take quadratic time

    def _assembled(self, target: Weight, cut: Cut, hinted: list[Anchor]) -> Iterator[Link]:
        sought = self.features(target, cut, range(target.size // cut.length))
        tried: list[Cutting] = []
        is_complete = False
        for anchors in self._anchors(cut, sought, hinted):
            sources = list(dict.fromkeys((anchor.source, anchor.cut) for anchor in anchors))
            if len(sources) > len(tried):
                tried = sources
                is_complete = yield from self._assigned(target, cut, sought, anchors, sources)
        # Pieces of several ranks, layers or experts have the first lines of no source but the first.
        for shared in (None, -1, 0):
            if is_complete:
                return
            others = []
            for source, own in tried[:_MOST_RIVALS]:
                others += [(other, own) for other in self._like(source, shared)]
            sources = list(dict.fromkeys(tried + others))
            if len(sources) > len(tried):
                tried = sources
                is_complete = yield from self._assigned(target, cut, sought, anchors, sources)

    def _assigned(
        self, target: Weight, cut: Cut, sought: Array, anchors: list[Anchor], sources: list[Cutting]
    ) -> Generator[Link, None, bool]:
        """The links that these sources give. Returns whether they have a line for each of the target's."""
        features = {(w, c): self.features(w, c, range(w.size // c.length)) for w, c in _within_budget(sources)}
        assignment = Assignment(target, cut, sought, features)
        assignment.extend([anchor for anchor in anchors if (anchor.source, anchor.cut) in features])
        if assignment.is_complete:
            yield from filter(None, [assignment.link()])
        assignment.assign_nearest()
        yield from filter(None, [assignment.link()])
        return assignment.is_complete

    def _like(self, source: Weight, shared: int | None) -> list[Weight]:
        """The tensors of its shape whose keys differ only in numbers, and not in their indices before `shared`."""
        name = names.parse(source.key)
        members = self._families[words.masked(source.key), source.shape]
        return [other for other in members if names.parse(other.key).indices[:shared] == name.indices[:shared]]

    def _anchors(self, cut: Cut, sought: Array, hinted: list[Anchor]) -> Iterator[list[Anchor]]:
        """First the lines of the target that equal a first line of A, then also those that are like one."""
        known = self._known(cut)
        if known is None:
            yield hinted
            return
        places = np.arange(len(sought))
        equal = best_anchors(known, places, *known.finder.equal(sought))
        yield hinted + equal
        # A source starts at a round number more often than not.
        largest_power_of_two = np.where(places == 0, 1 << 40, places & -places)
        roundest = np.argsort(-largest_power_of_two, kind="stable")
        places = np.sort(roundest[: max(_MOST_PRODUCTS // len(known.lines), 1)])
        yield hinted + best_anchors(known, places, *known.finder.nearest(sought[places]))

    def _known(self, cut: Cut) -> FirstLines | None:
        """The first lines in A that may match lines of this cut. They are read when first needed."""
        with self._lock:
            if not self._by_kind:
                for source in self.sources.values():
                    for own in self.cuts(source, indexed=True):
                        self._by_kind[self.kind(own)].append(Line(source, own, 0))
            kind = self.kind(cut)
            if kind not in self._first_lines:
                self._first_lines[kind] = self.index(self._by_kind[kind])
            return self._first_lines[kind]


def best_anchors(known: FirstLines, places: Array, found: Array, scores: Array) -> list[Anchor]:
    """For each known line that was found, the place that is most like it. The best come first."""
    good = np.flatnonzero(scores >= threshold(known.finder.known.shape[1]))
    good = good[np.argsort(-scores[good].round(5), kind="stable")]
    best = good[np.sort(np.unique(found[good], return_index=True)[1])]
    anchors = []
    for line, place, score in zip(found[best].tolist(), places[best].tolist(), scores[best].tolist(), strict=True):
        weight, cut, number = known.lines[line]
        anchors.append(Anchor(weight, cut, number, place, score))
    return anchors


def _within_budget(sources: Iterable[Cutting]) -> Iterator[Cutting]:
    total = 0
    for weight, cut in sources:
        if total > _MOST_POOLED:
            return
        total += weight.size // cut.length
        yield weight, cut
