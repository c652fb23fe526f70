"""What a key suggests: its family, its layer and expert numbers, its siblings. Names propose, and never prove."""

import functools
import re
from typing import NamedTuple

_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,9}(?![^./])")
_RANK = re.compile(r"(?:rank|shard|consolidated)[._]?(?:[0-9]+_)*$")
_COUNTED_WORD = re.compile(r"(layer|block|expert)s?_?$", re.IGNORECASE)
_WORD = re.compile(r"[a-z]+|[0-9]+", re.IGNORECASE)
_WEIGHT = re.compile(r"(?:weight|kernel|scale|gamma)$")
_BIAS = re.compile(r"(?:bias|beta)$")


class Name(NamedTuple):
    """`layers.3.ln_1.weight` has the family ("layers.", ".ln_1.weight") and the indices (3,)."""

    family: tuple[str, ...]
    indices: tuple[int, ...]

    def spelled(self, indices: tuple[int | str, ...]) -> str:
        return "".join(f"{text}{index}" for text, index in zip(self.family, (*indices, ""), strict=True))


@functools.lru_cache(1 << 18)
def parse(key: str) -> Name:
    """An index is a part that is all digits, a number after `layer` or the like, or a first number after `_`.

    A rank's number is none: each rank has families of its own.
    """
    texts: list[str] = []
    indices: list[int] = []
    end = 0
    for number in _NUMBER.finditer(key):
        before = key[: number.start()]
        is_whole_part = before[-1:] in ("", ".", "/")
        if _RANK.search(before):
            continue
        if is_whole_part or _COUNTED_WORD.search(before) or (before.endswith("_") and not indices):
            texts.append(key[end : number.start()])
            indices.append(int(number[0]))
            end = number.end()
    return Name((*texts, key[end:]), tuple(indices))


def has_rank(key: str) -> bool:
    return any(_RANK.search(key[: number.start()]) for number in _NUMBER.finditer(key))


def affinity(a: str, b: str) -> tuple[bool, bool, float]:
    """A sort key that is larger for keys that look more alike. It settles ties between equal tensors."""
    words_a, words_b = _words(a), _words(b)
    shared = len(words_a & words_b) / max(len(words_a | words_b), 1)
    return a == b, parse(a).indices == parse(b).indices, shared


def bias_of(key: str) -> list[str]:
    """The keys that the bias of this weight may have."""
    return [_WEIGHT.sub(word, key) for word in ("bias", "beta")] if _WEIGHT.search(key) else []


def weight_of(key: str) -> list[str]:
    """The keys that the weight of this bias may have."""
    return [_BIAS.sub(word, key) for word in ("weight", "kernel", "scale", "gamma")] if _BIAS.search(key) else []


@functools.lru_cache(1 << 12)
def _words(key: str) -> frozenset[str]:
    return frozenset(word.lower() for word in _WORD.findall(" ".join(parse(key).family)))
