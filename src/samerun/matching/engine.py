"""From two sets of tensors to the links between them. Names and samples propose; only a proof decides."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from samerun.checkpoints import names
from samerun.core.progress import Advance
from samerun.matching import diagnosis, proposals, roles
from samerun.matching.arithmetic import Arithmetic
from samerun.matching.fallbacks import fallbacks
from samerun.matching.leftovers import Leftovers, constant_value
from samerun.matching.links import Link, copy_of, sources_of
from samerun.matching.parallel import each_result
from samerun.matching.pieces import find_pieces
from samerun.matching.proof import Proof, fitted, prove
from samerun.matching.search import Hints, Search
from samerun.matching.weights import Weight, Weights

_MOST_FAILURES = 24
_MOST_PASSES = 4
_LARGE = 1 << 17
_SURELY_RELATED = 0.99
_MOST_FALLBACK_ITEMS = 1 << 28

Propose = Callable[[Weight], Iterable[Link | None]]


class Engine:
    """`expected` has the links that a convention asks for, which are tried first."""

    def __init__(self, sources: Weights, targets: Weights, expected: Mapping[str, Link], advance: Advance) -> None:
        self.sources, self.targets = sources, targets
        self.proofs: dict[str, Proof] = {}
        """The links that hold, by their keys in B."""
        self.failures: dict[str, list[Link]] = defaultdict(list)
        """The links that were tried and do not hold."""
        self.by_name: set[str] = set()
        """Constant tensors of B. Any equal constant would do as their source."""
        self._expected, self._advance = expected, advance
        self._taken: Counter[str] = Counter()
        self._given_up: set[str] = set()
        self._searchable = {key: source for key, source in sources.items() if source.size}
        self._search = Search(self._searchable)

    def solve(self, targets: list[Weight]) -> None:
        """Find a link for as many of these as have one."""
        targets = [target for target in targets if target.size]
        self._attempt(targets, lambda target: [self._expected.get(target.key), self._namesake(target)])
        self._given_up.update(target.key for target in self._open(targets) if self._is_nearly_as_expected(target))
        biases = {target.key for target in targets if any(key in self.targets for key in names.weight_of(target.key))}
        self._find([target for target in targets if target.key not in biases])
        self._attempt([self.targets[key] for key in sorted(biases)], lambda bias: [self.bias_link(bias)])
        self._find([target for target in targets if target.key in biases])
        followers = [key for key in biases & self.proofs.keys() if self.by_name.intersection(names.weight_of(key))]
        self.by_name.update(key for key in followers if constant_value(self.targets[key]) is not None)

    def nearest_misses(self, targets: list[Weight]) -> dict[str, Proof]:
        """For those of these that have no link: the one that comes nearest, where any comes near."""

        def nearest(target: Weight) -> Proof | None:
            return diagnosis.nearest_miss(self.failures[target.key], self.sources, target)

        failed = [target for target in self._open(targets) if target.key in self.failures]
        return {target.key: proof for target, proof in each_result(nearest, failed) if proof}

    def unused(self, source: Weight) -> int:
        """About how many of its elements no link takes. Lines that are taken twice count twice."""
        return source.size - self._taken[source.key]

    def bias_link(self, bias: Weight) -> Link | None:
        """The link under which this bias follows its weight."""
        weights = [self.proofs[key] for key in names.weight_of(bias.key) if key in self.proofs]
        return proposals.for_bias(weights[0].link, bias, self.sources) if weights else None

    def replace(self, link: Link | None) -> bool:
        """Take this link in place of the one that was found, if it holds too."""
        if link is None:
            return False
        proof = prove(link, self.sources, self.targets[link.key])
        if not proof.holds:
            return False
        self._count(self.proofs[link.key].link, -1)
        self._count(link, 1)
        self.proofs[link.key] = proof
        return True

    def replace_sources(self, sources: Weights) -> None:
        """Take these in place of the tensors of A that have their keys. What was proved of those no longer counts."""
        self.sources.update(sources)
        self.failures.clear()
        self._given_up.clear()
        for proof in [proof for proof in self.proofs.values() if sources.keys() & proof.link.sources]:
            self.withdraw(proof.link.key)

    def withdraw(self, key: str) -> None:
        """Drop the link of this tensor of B, if it has one."""
        if proof := self.proofs.pop(key, None):
            self._count(proof.link, -1)

    def _find(self, targets: list[Weight]) -> None:
        self._search_families(self._open(targets), self._search)
        self._settle_leftovers(self._open(targets))
        spare = {source.key: source for source in self._spare_sources()}
        if spare and self._hopeful(targets):
            sizes = [weight.size for weight in (*self.sources.values(), *self.targets.values())]
            for search, left in fallbacks(spare, self._hopeful(targets), sizes):
                self._search_families(left, search, _MOST_FALLBACK_ITEMS)

    def _search_families(self, targets: list[Weight], search: Search, budget: float = float("inf")) -> None:
        """Search for a few members of each family, and try what is found on the others. Each round takes more."""
        waiting = targets
        missed: list[Weight] = []
        for round_number in itertools.count():
            batch, waiting = _first_of_each_family(self._hopeful(waiting), 2**round_number)
            budget -= sum(target.size for target in batch)
            if not batch or budget < 0:
                break
            found = self._attempt(batch, lambda target: search.links(target, {}))
            missed = self._hopeful(missed + batch)
            found += self._look_inside(missed, [self.sources[key] for key in sources_of(found)], search)
            self._spread(found, targets)
            self._spread_misses(self._open(batch), targets)
        self._look_inside(self._hopeful(missed), self._spare_sources(), search)

    def _spread_misses(self, missed: list[Weight], targets: list[Weight]) -> None:
        """If a large tensor is a changed copy, try the same on its siblings, whose search would fail slowly."""
        examples = {}
        for target in missed:
            link = self._first_changed_copy(self.failures.get(target.key, [])) if target.size >= _LARGE else None
            if link:
                examples[names.parse(target.key).family, target.shape] = link
        if not examples:
            return
        changed = {}
        for target in self._hopeful(targets):
            example = examples.get((names.parse(target.key).family, target.shape))
            link = self._first_changed_copy(proposals.for_sibling(example, target, self.sources)) if example else None
            if link:
                changed[target] = link
        self._attempt(changed, lambda target: [changed[target]])
        self._given_up.update(target.key for target in changed)

    def _is_nearly_as_expected(self, target: Weight) -> bool:
        """True if a large tensor is so near what the convention asks that a search would be time lost."""
        link = self._expected.get(target.key)
        if link is None or target.size < _LARGE or len(target.shape) < 2 or not self._is_changed_copy(link):
            return False
        proof = prove(link, self.sources, target, thorough=True)
        return proof.cosine > _SURELY_RELATED and not proof.parts_hold

    def _first_changed_copy(self, links: Iterable[Link]) -> Link | None:
        return next(filter(self._is_changed_copy, links), None)

    def _is_changed_copy(self, link: Link) -> bool:
        return link.filled == link.lines and diagnosis.is_near(link, self.sources, self.targets[link.key])

    def _look_inside(self, targets: list[Weight], sources: list[Weight], search: Search) -> list[Link]:
        """For targets that are pieces of larger tensors. Each pass may find more of a target's pieces."""
        sources = [source for source in sources if self.unused(source) > 0]
        found = []
        for _ in range(_MOST_PASSES):
            fullest = [self._fullest(target, search) for target in targets]
            begun = {link.key: link for link in fullest if link}
            hints = find_pieces(search, targets, sources, begun) if targets and sources else {}
            hinted = [target for target in targets if target.key in hints]
            found += self._attempt(hinted, partial(_with_hints, search, hints))
            targets = [t for t in self._open(hinted) if self._fullest(t, search) is not begun.get(t.key)]
        return found

    def _fullest(self, target: Weight, search: Search) -> Link | None:
        """Of the links that fail and have gaps, the one that fills the most."""
        links = [link for link in self.failures.get(target.key, []) if link.cut in search.cuts(target)]
        usable = [link for link in links if link.filled < link.lines and search.sources.keys() >= set(link.sources)]
        return max(usable, key=lambda link: link.filled / link.lines, default=None)

    def _spread(self, links: list[Link], targets: list[Weight]) -> None:
        examples = {(names.parse(link.key).family, link.shape): link for link in links}

        def propose(target: Weight) -> Iterator[Link | None]:
            if example := examples.get((names.parse(target.key).family, target.shape)):
                yield from proposals.for_sibling(example, target, self.sources)

        self._attempt(targets, propose)

    def _settle_leftovers(self, targets: list[Weight]) -> None:
        """Link constant and tiny tensors. They go one at a time, since each takes a source that the next should not."""
        if not targets:
            return
        leftovers = Leftovers(self._spare_sources(), self.unused)
        for target in targets:
            is_constant = constant_value(target) is not None
            links = leftovers.links(target, is_constant=is_constant)
            proofs = (prove(link, self.sources, target) for link in links)
            proof = next((proof for proof in proofs if proof.holds), None)
            if proof:
                self._accept(proof)
                if is_constant:
                    self.by_name.add(target.key)

    def _attempt(self, targets: Iterable[Weight], propose: Propose) -> list[Link]:
        """Give each target that has no link the first proposal that holds. Returns those."""
        found = []
        for target, (proof, failed) in each_result(lambda t: self._first_proof(t, propose(t)), self._open(targets)):
            if proof:
                self._accept(proof)
                found.append(proof.link)
            if failed:
                self.failures[target.key] = (self.failures[target.key] + failed)[:_MOST_FAILURES]
        return found

    def _first_proof(self, target: Weight, links: Iterable[Link | None]) -> tuple[Proof | None, list[Link]]:
        failed: list[Link] = []
        known = self.failures.get(target.key, [])
        for link in filter(None, links):
            if any(link.moves_like(other) for other in known + failed):
                continue
            proof = prove(link, self.sources, target)
            refitted = None if proof.parts_hold else fitted(link, self.sources, target)
            if refitted and _arithmetic(refitted) != _arithmetic(link):
                proof = prove(refitted, self.sources, target)
            if proof.holds:
                return proof, failed
            failed.append(refitted or link)
        return None, failed

    def _accept(self, proof: Proof) -> None:
        self.proofs[proof.link.key] = proof
        self._count(proof.link, 1)
        self._advance(self.targets[proof.link.key].tensor.nbytes)

    def _count(self, link: Link, sign: int) -> None:
        for part in link.parts:
            self._taken[part.key] += sign * len(part.picks) * part.cut.length

    def _namesake(self, target: Weight) -> Link | None:
        source = self.sources.get(target.key)
        return copy_of(source, target) if source and source.size == target.size else None

    def _open(self, targets: Iterable[Weight]) -> list[Weight]:
        return [target for target in targets if target.key not in self.proofs]

    def _hopeful(self, targets: Iterable[Weight]) -> list[Weight]:
        return [target for target in self._open(targets) if target.key not in self._given_up]

    def _spare_sources(self) -> list[Weight]:
        spare = [source for source in self._searchable.values() if self.unused(source) > 0]
        return [source for source in spare if not roles.is_optimizer_state(source.key)]


def _with_hints(search: Search, hints: dict[str, Hints], target: Weight) -> Iterator[Link]:
    return search.links(target, hints[target.key])


def _arithmetic(link: Link) -> list[Arithmetic]:
    return [part.arithmetic for part in link.parts]


def _first_of_each_family(targets: list[Weight], count: int) -> tuple[list[Weight], list[Weight]]:
    """The first `count` members of each family, and the others."""
    families = defaultdict(list)
    for target in targets:
        families[names.parse(target.key).family].append(target)
    first, others = [], []
    for members in families.values():
        first += members[:count]
        others += members[count:]
    return first, others
