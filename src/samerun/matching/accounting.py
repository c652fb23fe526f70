"""What of A went unused, and what of B has no source. Some of either is no fault, and is only listed."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from samerun.checkpoints import names
from samerun.core.numbers import Array
from samerun.matching import describe, orders, roles
from samerun.matching.conventions import Expectation
from samerun.matching.leftovers import Leftovers, constant_value
from samerun.matching.lines import Cut, read_lines
from samerun.matching.links import Link, LinkPart, copy_of
from samerun.matching.problems import Problem, ignoring
from samerun.matching.proof import count_nonzero_lines, prove
from samerun.matching.sides import Side
from samerun.matching.weights import Weight

_MOST_PADDING = 1 / 100
_LARGEST_TAIL = 1 << 24


class Accounts:
    """`links` are all that were found, whether they hold or not."""

    def __init__(self, a: Side, b: Side, links: Iterable[Link], expected: Expectation) -> None:
        self._a, self._b, self._expected = a, b, expected
        # A graph's exporter folds constants, stores equal tensors once, and adds constants of its own.
        self._is_graph = "onnx" in b.checkpoint.format.lower()
        self._uses: dict[str, list[tuple[Link, LinkPart]]] = defaultdict(list)
        self._unsourced = dict(b.weights)
        for link in links:
            del self._unsourced[link.key]
            for part in link.parts:
                self._uses[part.key].append((link, part))
        self._keeps_optimizer = any(map(roles.is_optimizer_state, self._uses.keys() & b.weights.keys()))
        self.optimizer_state: list[str] = []
        """The keys of A that were left out as such. `unused` fills this."""

    def unused(self, sources: list[Weight]) -> Iterator[Problem]:
        """For each of these tensors of A that is not used in full."""
        left = []
        for source in sources:
            if not source.size or source.key in self._expected.computed:
                continue
            if source.key in self._uses:
                yield from filter(None, [self._partly_unused(source)])
            elif roles.is_optimizer_state(source.key) and not self._keeps_optimizer:
                self.optimizer_state.append(source.key)
            else:
                left.append(source)
        sizes = {source.size for source in left}
        used = [self._a.weights[key] for key in self._uses]
        originals = Leftovers([source for source in used if source.size in sizes], lambda source: source.size)
        for source in left:
            excuse = self._excuse_for_unused(source, originals)
            if excuse:
                yield Problem("only_a", source.key, f"of A is not in B, but {excuse}", "warning", stored=source.stored)
            else:
                yield Problem(
                    "only_a", source.key, "of A is nowhere in B", fix=ignoring(source.key), stored=source.stored
                )

    def unsourced(self, target: Weight) -> Problem:
        """For a tensor of B that no link comes near."""
        if target.key in self._expected.computed or roles.is_derived(target.key):
            excuse = "is computed from the config"
        elif roles.is_bookkeeping(target) or (self._is_graph and (target.dtype.kind == "int" or target.size == 1)):
            excuse = "holds a shape, indices or a constant"
        elif self._is_neutral(target):
            excuse = "is constant"
        elif roles.is_table(target):
            excuse = "is a mask, or a table of frequencies or sines"
        elif roles.is_optimizer_state(target.key):
            excuse = "is an optimizer's state"
        else:
            return Problem(
                "only_b", target.key, "of B has no source in A", fix=ignoring(target.key), stored=target.stored
            )
        return Problem("only_b", target.key, f"of B has no source in A, but {excuse}", "warning", stored=target.stored)

    def _is_neutral(self, target: Weight) -> bool:
        """True for zeros, for ones that are no bias, and for any constant of a graph."""
        value = constant_value(target) if target.size > 1 else None
        if value is None:
            return False
        return self._is_graph or value == 0 or (value == 1 and not names.weight_of(target.key))

    @functools.cached_property
    def _may_hold_zeros(self) -> bool:
        """True if zeros of A may be in B though no link takes them: folded into a graph, or regrouped."""
        return self._is_graph or any(target.size and constant_value(target) == 0 for target in self._unsourced.values())

    def _excuse_for_unused(self, source: Weight, originals: Leftovers) -> str | None:
        """Why it is no fault that B lacks it, if it is none. `originals` are used tensors that it may be a copy of."""
        if roles.is_derived(source.key) or roles.is_bookkeeping(source):
            return "is no weight: a model computes it"
        value = constant_value(source) if source.size > 1 else None
        if value == 0 and names.weight_of(source.key) and self._may_hold_zeros:
            return "is a bias of zeros"
        if source.key.endswith(("lm_head.weight", "output_layer.weight")) and self._lacks_its_head():
            return None
        for original in originals.lookalikes(source):
            # A constant is no copy of an equal one, unless the two are of different ranks.
            is_replica = names.affinity(original.key, source.key)[1] and names.has_rank(source.key)
            may_be_copy = (value is None and source.size > 1) or is_replica or self._is_graph
            if may_be_copy and prove(copy_of(original, source), self._a.weights, source).holds:
                return f"equals {original.key}, which is"
        return None

    def _lacks_its_head(self) -> bool:
        """True if B's head is neither tied nor stored. Hugging Face's loader would start it from random numbers."""
        is_untied = self._b.settings.get("tie_word_embeddings") is False
        return is_untied and not any(key.endswith("lm_head.weight") for key in self._b.weights)

    def _partly_unused(self, source: Weight) -> Problem | None:
        # A whole copy must not hide that another, such as a tied head, lacks some rows.
        uses = [(link, part) for link, part in self._uses[source.key] if not _is_whole(part, source)]
        if not uses:
            return None
        cut, unused = _unused_lines(source, [part for _, part in uses])
        if not len(unused):
            return None
        count = source.size // cut.length
        where = "B" if len(uses) == len(self._uses[source.key]) else f"B's {uses[0][0].key}"
        lines = f"{describe.line_noun(cut, source)} {describe.spans(orders.compact(unused))}"
        text = f"of A has {lines} left out of {where}"
        is_tail = unused[0] == count - len(unused)
        links = [link for link, _ in uses]
        if not count_nonzero_lines(source, cut, unused):
            excuse = "they are all zero"
        elif is_tail and self._is_padding(source, cut, int(unused[0]), links):
            excuse = "they pad the vocabulary"
        elif is_tail and self._is_graph and all(len(link.shape) > len(source.shape) for link in links):
            excuse = "the export holds only what its fixed input looks up"
        else:
            return Problem("only_a", source.key, text, fix=ignoring(source.key))
        return Problem("only_a", source.key, f"{text}: {excuse}", "warning")

    def _is_padding(self, source: Weight, cut: Cut, kept: int, links: list[Link]) -> bool:
        """True if the lines after the first `kept` lie past the vocabulary, or only repeat the last of those."""
        count, vocabulary = source.size // cut.length, self._expected.vocabulary
        if any(link.any_padding for link in links):
            return kept >= (count * (1 - _MOST_PADDING) if vocabulary is None else vocabulary)
        # B's config and B's table agree on a size, and no config of A has more tokens.
        own, other = (side.settings.get("vocab_size") for side in (self._b, self._a))
        if all(link.lines == own for link in links) and other in (None, own) and cut.length > 1:
            return True
        if not kept or (count - kept) * cut.length > _LARGEST_TAIL:
            return False
        tail = read_lines(source, cut, range(kept - 1, count))
        return cut.length > 1 and bool((tail == tail[0]).all())


def _is_whole(part: LinkPart, source: Weight) -> bool:
    return part.along is None and orders.are_equal(part.picks, range(source.size // part.cut.length))


def _unused_lines(source: Weight, parts: list[LinkPart]) -> tuple[Cut, Array]:
    """The lines of which some element is in no part."""
    cut = parts[0].cut
    if all(part.cut == cut and part.along is None for part in parts):
        used = np.zeros(source.size // cut.length, bool)
        for part in parts:
            used[orders.as_index(part.picks)] = True
        return cut, np.flatnonzero(~used)
    elements = np.zeros(source.shape, bool)
    for part in parts:
        along = orders.as_array(range(part.cut.length) if part.along is None else part.along)
        taken = np.zeros((source.size // part.cut.length, part.cut.length), bool)
        taken[np.ix_(orders.as_array(part.picks), along[along >= 0])] = True
        elements |= part.cut.fold(taken, source.shape)
    return cut, np.flatnonzero(~cut.unfold(elements).all(axis=1))
