"""Finding where in larger tensors of A the pieces of B lie. Every line of those tensors is looked at."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from samerun.matching import orders
from samerun.matching.assignment import Anchor
from samerun.matching.links import Link
from samerun.matching.parallel import each_result
from samerun.matching.search import Hints, Line, Search, best_anchors
from samerun.matching.weights import Weight

_MOST_GAPS = 4
_MOST_ANCHORS = 12


def find_pieces(
    search: Search, targets: list[Weight], sources: list[Weight], begun: Mapping[str, Link]
) -> dict[str, Hints]:
    """Hints for each target whose first lines are found. If a link is `begun` for it, those of its gaps are sought."""
    starts = []
    for target in targets:
        starts += _starts(search, target, begun.get(target.key))
    hints = _scan(search, starts, sources, exact=True)
    hints |= _scan(search, [line for line in starts if line.weight.key not in hints], sources, exact=False)
    for key in hints.keys() & begun.keys():
        link = begun[key]
        known = [Anchor(search.sources[p.key], p.cut, int(p.picks[0]), int(p.places[0]), 1.0) for p in link.parts]
        hints[link.key].setdefault(link.cut, []).extend(known)
    return hints


def _starts(search: Search, target: Weight, begun: Link | None) -> list[Line]:
    firsts = [Line(target, cut, 0) for cut in search.cuts(target, indexed=True) if not begun or cut != begun.cut]
    gaps = orders.runs(orders.compact(begun.padding())) if begun else []
    return firsts + [Line(target, begun.cut, gap.start) for gap in gaps[:_MOST_GAPS] if begun]


def _scan(search: Search, starts: list[Line], sources: list[Weight], *, exact: bool) -> dict[str, Hints]:
    by_kind = defaultdict(list)
    for line in starts:
        by_kind[search.kind(line.cut)].append(line)
    offered: set[int] = set()
    for source in sources:
        offered.update(map(search.kind, search.cuts(source)))
    sought = {kind: search.index(by_kind[kind]) for kind in by_kind.keys() & offered}
    if not sought:
        return {}

    def scan(source: Weight) -> list[tuple[Line, Anchor]]:
        found = []
        for cut in search.cuts(source):
            if known := sought.get(search.kind(cut)):
                lines = search.features(source, cut, range(source.size // cut.length))
                matches = known.finder.equal(lines) if exact else known.finder.nearest(lines)
                for mirrored in best_anchors(known, np.arange(len(lines)), *matches):
                    line = Line(mirrored.source, mirrored.cut, mirrored.pick)
                    found.append((line, Anchor(source, cut, mirrored.place, line.number, mirrored.score)))
        return found

    hints: dict[str, Hints] = {}
    found = []
    for _, pairs in each_result(scan, sources):
        found += pairs
    for line, anchor in sorted(found, key=lambda pair: -round(pair[1].score, 4)):
        anchors = hints.setdefault(line.weight.key, {}).setdefault(line.cut, [])
        if len(anchors) < _MOST_ANCHORS:
            anchors.append(anchor)
    return hints
