"""What a key suggests: its family, its layer and expert numbers, its siblings. Names propose, and never prove."""

import functools
import re
from typing import NamedTuple

_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,9}(?![^./_:-])")
_RANK = re.compile(r"(?:rank|shard|consolidated)[._]?(?:[0-9]+_)?$")
_COUNTED_WORD = re.compile(r"(layer|block|expert)s?_?$", re.IGNORECASE)
_KERAS_VARIABLE = re.compile(r"[./]vars[./][0-9]+$")
_KERAS_LAYER = re.compile(r"(?<=layers[./])(\w+?)(?:_([0-9]{1,9}))?(?=[./])")
_WORD = re.compile(r"[a-z]+|[0-9]+", re.IGNORECASE)
_WEIGHT = re.compile(r"(?:weight|kernel|scale|gamma)$")
_BIAS = re.compile(r"(?:bias|beta)$")


class Name(NamedTuple):
    """`layers.3.ln_1.weight` has the family ("layers.", ".ln_1.weight") and the indices (3,)."""

    family: tuple[str, ...]
    indices: tuple[int, ...]

    @property
    def has_role(self) -> bool:
        """True if it has a layer's number and more after it, as `tensor_12` has not."""
        return bool(self.indices and self.family[-1])

    def spelled(self, indices: tuple[int | str, ...]) -> str:
        return "".join(f"{text}{index}" for text, index in zip(self.family, (*indices, ""), strict=True))


@functools.lru_cache(1 << 18)
def parse(key: str) -> Name:
    """An index is a part that is all digits, or a number after `layer` or the like. Of others, only the first may be.

    A rank's number is none: each rank has families of its own.
    """
    if _KERAS_VARIABLE.search(key):
        return _keras_name(key)
    numbers = [number for number in _NUMBER.finditer(key) if not _RANK.search(key[: number.start()])]
    chosen = [number for number in numbers if _is_index(key, number)]
    if numbers and numbers[0] not in chosen:
        follows_underscore = key[: numbers[0].start()].endswith("_")
        if follows_underscore or (not chosen and numbers[0].end() < len(key)):
            chosen.insert(0, numbers[0])
    texts, start = [], 0
    for number in chosen:
        texts.append(key[start : number.start()])
        start = number.end()
    return Name((*texts, key[start:]), tuple(int(number[0]) for number in chosen))


def _keras_name(key: str) -> Name:
    """Keras counts layers as `dense`, `dense_1`, `dense_2`. The number of a variable is its role, such as the bias."""
    texts, indices, end = [], [], 0
    for layer in _KERAS_LAYER.finditer(key):
        texts.append(f"{key[end : layer.end(1)]}_")
        indices.append(int(layer[2] or 0))
        end = layer.end()
    return Name((*texts, key[end:]), tuple(indices))


def _is_index(key: str, number: re.Match[str]) -> bool:
    before, after = key[: number.start()], key[number.end() :]
    is_whole_part = before[-1:] in ("", ".", "/") and after[:1] in ("", ".", "/")
    return is_whole_part or _COUNTED_WORD.search(before) is not None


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
