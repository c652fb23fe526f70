"""Telling a rename from a mix-up, by the keys that content has paired.

A rename keeps the order of the layers and experts, and gives each role one new name.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from samerun.checkpoints import names
from samerun.core.words import masked, natural

_WORD = re.compile(r"[^\W\d_]+")
_IN_GRAPH_ORDER = re.compile(r"onnx::|val_")  # the two ONNX exporters of PyTorch
_ROLES = {"q": "q", "query": "q", "wq": "q", "k": "k", "key": "k", "wk": "k", "v": "v", "value": "v", "wv": "v"}
_ROLES |= {word: word for word in ("gate", "up", "down")}
# Among more words than these, some abbreviate others by chance.
_MOST_SIBLINGS = 16


class Use(NamedTuple):
    """The key `a` of A, from its element `pick` on, is in the key `b` of B, from its element `place` on."""

    a: str
    b: str
    pick: int = 0
    place: int = 0


class _Displaced(NamedTuple):
    """Of the members of a pair of families, those that are out of order, and their ranks in A."""

    members: int
    ranks: list[int]
    uses: list[Use]


def crossed(pairs: Sequence[tuple[str, str]]) -> set[tuple[str, str]]:
    """Those pairs of a key of A and a key of B that cross layer numbers or roles."""
    source = {b: a for a, b in pairs}
    uses = [Use(a, b) for a, b in pairs]
    keys = [use.b for use in out_of_order(uses)]
    keys += exchanged_roles({b: [a] for b, a in source.items()}) + exchanged_words(source)
    keys += _exchanged_siblings(source) + _exchanged_digits(source)
    return {(source[key], key) for key in keys}


def out_of_order(uses: Iterable[Use]) -> list[Use]:
    """Those that have another rank among their like in B than in A, where the numbers of both sides count layers."""
    edges = defaultdict(list)
    for use in uses:
        a, b = names.parse(use.a), names.parse(use.b)
        edges[a.family, b.family].append(((a.indices, use.pick), (b.indices, use.place), use))
    displaced = {}
    for edge, members in edges.items():
        by_a, by_b = sorted(members), sorted(members, key=lambda member: (member[1], member[0]))
        ranks = [rank for rank, member in enumerate(by_a) if member is not by_b[rank]]
        displaced[edge] = _Displaced(len(members), ranks, [by_a[rank][2] for rank in ranks])
    by_family = defaultdict(list)
    for edge, found in displaced.items():
        for side, family in enumerate(edge):
            by_family[side, family].append(found)
    arbitrary = {own for own, found in by_family.items() if _has_arbitrary_numbers(own[1], found)}
    misplaced = []
    for edge, found in displaced.items():
        if arbitrary.isdisjoint(enumerate(edge)):
            misplaced += found.uses
    return misplaced


def _has_arbitrary_numbers(family: tuple[str, ...], partners: list[_Displaced]) -> bool:
    """True for a family such as `tensor_12`, which holds many roles in no particular order."""
    if len(family) != 2 or len(partners) < 2 or _IN_GRAPH_ORDER.match(family[0]):
        return False
    is_one_exchange = all(found.ranks == partners[0].ranks for found in partners if found.members > 1)
    is_shuffled = 4 * sum(len(found.ranks) for found in partners) > sum(found.members for found in partners)
    return not family[-1] or (is_shuffled and not is_one_exchange)


def exchanged_roles(sources: Mapping[str, Sequence[str]]) -> list[str]:
    """The keys of B whose sources are of a family that mostly goes elsewhere, and are in exchange for another.

    Layers that really differ also give a family two partners, but they close no cycle among the families.
    """
    edges = defaultdict(list)
    for key, own in sources.items():
        if names.parse(key).indices and names.parse(own[0]).indices:
            edges[frozenset(names.parse(source).family for source in own), names.parse(key).family].append(key)
    parents: dict[Hashable, Hashable] = {}

    def root(node: Hashable) -> Hashable:
        while node in parents:
            node = parents[node]
        return node

    ranked = sorted(edges, key=lambda edge: -len(edges[edge]))
    in_cycles = []
    for a, b in ranked:
        if root(a) == root(b):
            in_cycles.append(a)
        else:
            parents[root(b)] = root(a)
    tangled, seen, found = set(map(root, in_cycles)), set(), []
    for a, b in ranked:
        if root(a) in tangled and a in seen:
            found += edges[a, b]
        seen.add(a)
    return found


def exchanged_keys(source: dict[str, str]) -> list[str]:
    """The keys that both sides have, and that only change places among themselves."""
    moved = {key: own for key, own in source.items() if key != own}
    takers = Counter(moved.values())
    ends = [key for key in moved if not takers[key]]
    while ends:
        own = moved.pop(ends.pop())
        takers[own] -= 1
        if own in moved and not takers[own]:
            ends.append(own)
    return list(moved)


def exchanged_words(source: dict[str, str]) -> list[str]:
    """The keys that trade such words as `query` and `key` with another. This is only a hint."""
    roles = {key: (_roles(own), _roles(key)) for key, own in source.items()}
    trades = {(a, b) for a, b in roles.values() if a and b and a != b}
    return [key for key, (a, b) in roles.items() if (b, a) in trades]


def _roles(key: str) -> frozenset[str]:
    return frozenset(_ROLES[word] for word in _WORD.findall(key.casefold()) if word in _ROLES)


def _exchanged_digits(source: dict[str, str]) -> list[str]:
    """The keys that are out of order by the numbers within their words: `fc1` to `dense2`, and `fc2` to `dense1`."""
    alike = defaultdict(list)
    for key, own in source.items():
        alike[masked(own), masked(key)].append(key)
    found = []
    for keys in alike.values():
        by_a = sorted(keys, key=lambda key: natural(source[key]))
        by_b = sorted(keys, key=natural)
        found += [first for first, second in zip(by_a, by_b, strict=True) if first != second]
    return found


def _exchanged_siblings(source: dict[str, str]) -> list[str]:
    """Among keys that differ in one word, those that take a sibling's: `encoder` to `dec`, and `decoder` to `enc`."""
    by_words = defaultdict(list)
    for key, own in source.items():
        by_words[_words(own), _words(key)].append(key)
    siblings: dict[Hashable, dict[tuple[str, str], list[str]]] = defaultdict(dict)
    for (a, b), keys in by_words.items():
        for i, j in itertools.product(range(len(a)), range(len(b))):
            if not _is_same_word(a[i], b[j]):
                siblings[a[:i], a[i + 1 :], b[:j], b[j + 1 :]][a[i], b[j]] = keys
    found = []
    for renames in siblings.values():
        if len(renames) > _MOST_SIBLINGS:
            continue
        for (old, new), keys in renames.items():
            gives_its_word = any(_is_same_word(old, other) for _, other in renames)
            takes_a_word = any(_is_same_word(other, new) for other, _ in renames)
            if gives_its_word and takes_a_word:
                found += keys
    return found


def _words(key: str) -> tuple[str, ...]:
    return tuple(_ROLES.get(word, word) for word in _WORD.findall(key.casefold()))


def _is_same_word(first: str, second: str) -> bool:
    """True if one abbreviates the other."""
    return first.startswith(second) or second.startswith(first)
