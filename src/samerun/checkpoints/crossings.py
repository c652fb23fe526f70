"""Telling a rename from a mix-up. A rename keeps the order of the layers, and gives each role one new name."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

KeyPair = tuple[str, str]

_NUMBER = re.compile(r"\d{1,18}")
_WORD = re.compile(r"[^\W\d_]+")


class _Numbered(NamedTuple):
    """`layers.3.up` has the role `layers.#.up` and the numbers `(3,)`."""

    role: str
    numbers: tuple[int, ...]


def crossed(pairs: Sequence[KeyPair]) -> set[KeyPair]:
    """Those pairs of a key of A and a key of B that cross layer numbers or roles."""
    numbered = {pair: _numbered(pair) for pair in pairs}
    return _out_of_order(numbered) | _irregular(numbered, 0) | _irregular(numbered, 1) | _exchanged_words(pairs)


def _numbered(pair: KeyPair) -> list[_Numbered]:
    """A number that only one key has, as in `ln_1` against `attn_norm`, is part of its role."""
    found = [_NUMBER.findall(key) for key in pair]
    shared = min(map(len, found))
    if not shared:
        return [_Numbered(key, ()) for key in pair]
    roles = [_NUMBER.sub("#", key, shared) for key in pair]
    return [_Numbered(role, tuple(map(int, numbers[:shared]))) for role, numbers in zip(roles, found, strict=True)]


def _out_of_order(numbered: dict[KeyPair, list[_Numbered]]) -> set[KeyPair]:
    families = defaultdict(list)
    for pair, (a, b) in numbered.items():
        families[a.role, b.role].append(pair)
    found = set()
    for family in families.values():
        by_a = sorted(family, key=lambda pair: numbered[pair][0].numbers)
        by_b = sorted(family, key=lambda pair: numbered[pair][1].numbers)
        found |= {first for first, second in zip(by_a, by_b, strict=True) if first != second}
    return found


def _irregular(numbered: dict[KeyPair, list[_Numbered]], side: int) -> set[KeyPair]:
    """Pairs in which a role of this side goes by another name than it mostly does."""
    partners: dict[str, Counter[str]] = defaultdict(Counter)
    for keys in numbered.values():
        partners[keys[side].role][keys[1 - side].role] += 1
    usual = {role: counts.most_common(1)[0][0] for role, counts in partners.items()}
    return {pair for pair, keys in numbered.items() if keys[1 - side].role != usual[keys[side].role]}


def _exchanged_words(pairs: Sequence[KeyPair]) -> set[KeyPair]:
    """Pairs that trade words with others, as when `q_proj` becomes `attn_k` and `k_proj` becomes `attn_q`."""
    lost, gained = {}, {}
    for pair in pairs:
        a, b = (set(_WORD.findall(key.casefold())) for key in pair)
        lost[pair], gained[pair] = a - b, b - a
    traded = set().union(*lost.values()) & set().union(*gained.values())
    return {pair for pair in pairs if lost[pair] & traded and gained[pair] & traded}
