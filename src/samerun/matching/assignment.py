"""Which line of a few tensors of A each line of one tensor of B is."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from samerun.core.numbers import Array
from samerun.matching import orders
from samerun.matching.lines import Cut
from samerun.matching.links import Link, LinkPart
from samerun.matching.similarity import LineIndex, similarities, threshold
from samerun.matching.weights import Weight

_MOST_PRODUCTS = 1 << 30
_FEW_LOST = 1 / 10
_MOST_SHIFTS = 8
_MOST_REPAIRS = 1 << 17


class Anchor(NamedTuple):
    """The line `place` of a tensor of B looks like the line `pick` of `source`."""

    source: Weight
    cut: Cut
    pick: int
    place: int
    score: float


class Assignment:
    """Starts with no line assigned. `features` has those of every line of each source that may be assigned."""

    def __init__(self, target: Weight, cut: Cut, sought: Array, features: dict[tuple[Weight, Cut], Array]) -> None:
        self._target, self._cut, self._sought = target, cut, sought
        self._sources = list(features)
        self._starts = np.cumsum([0, *map(len, features.values())])
        self._spans = {source: range(*self._starts[i : i + 2]) for i, source in enumerate(features)}
        self._pool = np.concatenate(list(features.values()))
        self._threshold = threshold(sought.shape[1])
        self._is_constant = np.asarray(~sought.any(axis=1))
        self._choices = np.full(len(sought), -1)
        self._scores = np.zeros(len(sought), "f4")

    @property
    def is_complete(self) -> bool:
        """True if every line is assigned, but for those that may be padding."""
        return bool(((self._choices >= 0) | self._is_constant).all())

    def extend(self, anchors: list[Anchor]) -> None:
        """Assign the lines before and after each anchor in their order, where most of them bear that out."""
        diagonals = []
        shifts = Counter(((anchor.source, anchor.cut), anchor.pick - anchor.place) for anchor in anchors)
        for (source, shift), _ in shifts.most_common(_MOST_SHIFTS * len(self._sources)):
            span = self._spans[source]
            places = slice(max(-shift, 0), min(len(span) - shift, len(self._sought)))
            picks = np.arange(places.start, places.stop) + shift + span.start
            scores = similarities(self._sought[places], self._pool[picks])
            if 2 * np.count_nonzero(scores >= self._threshold) > np.count_nonzero(~self._is_constant[places]):
                diagonals.append((float(scores.sum()), places, picks, scores))
        for _, places, picks, scores in sorted(diagonals, key=lambda diagonal: -diagonal[0]):
            # Zeros at either end are padding, unless the source has them too.
            inside = np.flatnonzero(~self._is_constant[places] | ~self._pool[picks].any(axis=1))
            free = self._choices[places] < 0
            free[: inside[0]] = free[inside[-1] + 1 :] = False
            self._choices[places][free] = picks[free]
            self._scores[places][free] = scores[free]

    def assign_nearest(self) -> None:
        """Give each line its most similar one. Where there are too many to try, only some of those with none yet."""
        index, most = LineIndex(self._pool), _MOST_PRODUCTS // len(self._pool)
        self._choices[self._scores < self._threshold] = -1
        self._improve(np.arange(len(self._sought)), *index.equal(self._sought))
        is_open = self._scores < (1 - 1e-6 if len(self._sought) <= most else self._threshold)
        lines = np.flatnonzero(is_open)
        some = lines[:: len(lines) // max(most, 1) + 1]
        self._improve(some, *index.nearest(self._sought[some]))
        if len(some) < len(lines):
            self.extend([self._anchor(line) for line in some.tolist() if self._choices[line] >= 0])
        self._repair()

    def link(self) -> Link | None:
        """None if no line is assigned."""
        places = np.flatnonzero(self._choices >= 0)
        if not len(places):
            return None
        owners = self._owner(self._choices[places])
        by_owner = np.argsort(owners, kind="stable")
        parts = []
        group_starts = np.flatnonzero(np.diff(owners[by_owner])) + 1
        for group in np.split(by_owner, group_starts):
            owner = owners[group[0]]
            source, cut = self._sources[owner]
            picks = self._choices[places[group]] - self._starts[owner]
            parts.append(LinkPart(source.key, cut, orders.compact(picks), orders.compact(places[group])))
        parts.sort(key=lambda part: part.places[0])
        return Link(self._target.key, self._target.shape, self._cut, tuple(parts))

    def _anchor(self, line: int) -> Anchor:
        owner = int(self._owner(self._choices[line]))
        pick = int(self._choices[line] - self._starts[owner])
        return Anchor(*self._sources[owner], pick, line, float(self._scores[line]))

    def _improve(self, lines: Array, found: Array, scores: Array) -> None:
        better = (scores >= self._threshold) & (scores > self._scores[lines] + 1e-6)
        self._choices[lines[better]] = found[better]
        self._scores[lines[better]] = scores[better]

    def _repair(self) -> None:
        """Let lines that found no source, or one that another line has too, follow their neighbours' pattern.

        Such lines are all zeros, or have a duplicate, or are the fault that we are looking for.
        """
        choices = self._choices
        claims = np.bincount(choices[choices >= 0], minlength=len(self._pool))
        is_lost = choices < 0
        if np.count_nonzero(is_lost & ~self._is_constant) > _FEW_LOST * len(choices):
            is_lost &= self._is_constant  # the others have a source that is not among these
        doubtful = np.flatnonzero(is_lost | ((choices >= 0) & (claims[choices] > 1)))[:_MOST_REPAIRS].tolist()
        lag, step = self._pattern()
        for direction in (1, -1):
            for line in doubtful[::direction]:
                neighbour = line - direction * lag
                if not 0 <= neighbour < len(choices) or choices[neighbour] < 0:
                    continue
                if choices[line] >= 0 and claims[choices[line]] == 1:
                    continue
                wanted = choices[neighbour] + direction * step
                is_inside = 0 <= wanted < len(claims) and self._owner(wanted) == self._owner(choices[neighbour])
                if is_inside and not claims[wanted] and self._suits(line, wanted):
                    claims[choices[line]] -= choices[line] >= 0
                    choices[line], claims[wanted] = wanted, 1

    def _pattern(self) -> tuple[int, int]:
        """The lag and step for which line `i + lag` most often takes the source of line `i`, plus the step."""
        best = (0, 1, 1)
        for lag in (1, 2):
            earlier, later = self._choices[:-lag], self._choices[lag:]
            is_step = (earlier >= 0) & (later >= 0) & (earlier != later)
            steps, counts = np.unique((later - earlier)[is_step], return_counts=True)
            if len(steps) and counts.max() > best[0]:
                best = (int(counts.max()), lag, int(steps[counts.argmax()]))
        return best[1:]

    def _suits(self, line: int, wanted: int) -> bool:
        if self._is_constant[line]:
            return not self._pool[wanted].any()
        noise = 0.1 if self._target.scheme else 1e-4
        return bool(
            self._choices[line] < 0 or abs(self._sought[line] @ self._pool[wanted]) >= self._scores[line] - noise
        )

    def _owner(self, lines: Array) -> Array:
        return np.asarray(np.searchsorted(self._starts, lines, "right") - 1)
