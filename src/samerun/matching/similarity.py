"""Telling lines apart by a few of their elements, whatever factor, offset or rounding they went through."""

import functools

import numpy as np

from samerun.core.numbers import Array
from samerun.matching.lines import Cut, read_lines
from samerun.matching.weights import Weight, as_numbers

_WIDTH = 32
EXTREMES = 17
_HASHED = 12
_READ_ITEMS = 1 << 22
_PRODUCT_ITEMS = 1 << 21
SAME = 0.9999
"""The similarity of a line with itself after a cast."""
_MIXERS = np.random.PCG64(0).random_raw(_HASHED).view("i8") | 1


def threshold(width: int) -> float:
    """The similarity that unrelated lines do not reach by chance, when their features have this width."""
    return 0.88 if width >= 32 else 0.97 if width >= 16 else 0.998 if width >= 8 else SAME


def heads(weight: Weight, cut: Cut, lines: range) -> Array:
    """Features from the first elements of each line."""
    head = range(min(cut.length, _WIDTH))
    step = max(_READ_ITEMS // cut.length, 4) if cut.stride == 1 else _READ_ITEMS // _WIDTH
    found = np.empty((len(lines), len(head)), "f4")
    for start in range(0, len(lines), step):
        items = read_lines(weight, cut, lines[start : start + step], head)
        found[start : start + step] = normalised(as_numbers(weight.dtype, items))
    return found


def extremes(weight: Weight, cut: Cut, lines: range) -> Array:
    """Features from the gaps between the largest elements of each line. Reordering or padding a line keeps them."""
    step = max(_READ_ITEMS // cut.length, 1)
    found = np.empty((len(lines), EXTREMES - 1), "f4")
    for start in range(0, len(lines), step):
        sizes = np.abs(as_numbers(weight.dtype, read_lines(weight, cut, lines[start : start + step])))
        largest = np.sort(np.partition(sizes, -EXTREMES, axis=1)[:, -EXTREMES:], axis=1)
        with np.errstate(invalid="ignore"):
            found[start : start + step] = normalised(np.diff(largest) * np.arange(EXTREMES - 1, 0, -1))
    return found


def normalised(values: Array) -> Array:
    """Features: a unit vector for each row, or zeros for a constant one. Similarity is the product of two."""
    with np.errstate(all="ignore"):
        centred = values.astype("f8") - values[:, :1]  # so that a constant line gives exact zeros
        centred -= centred.sum(axis=1, keepdims=True) / values.shape[1]
        centred /= np.sqrt(np.einsum("ij,ij->i", centred, centred))[:, None]
        centred[~np.isfinite(centred[:, 0])] = 0
    return np.asarray(centred, "f4")


def similarities(a: Array, b: Array) -> Array:
    """Of each line with the one at the same position. A negative factor is a factor too."""
    return np.asarray(np.abs(np.einsum("ij,ij->i", a, b)))


class LineIndex:
    """Finds the most similar of many lines: at once if it is all but equal, else by trying every one."""

    def __init__(self, known: Array) -> None:
        self.known = known

    def equal(self, sought: Array) -> tuple[Array, Array]:
        """For each sought line, a known one and their similarity, which is 0 where hashing finds no equal."""
        order, hashes = self._sorted_hashes
        found = order[np.minimum(np.searchsorted(hashes, _hashes(sought)), len(order) - 1)]
        scores = similarities(sought, self.known[found])
        return found, np.where(scores >= SAME, scores, 0)

    def nearest(self, sought: Array) -> tuple[Array, Array]:
        """For each sought line, the most similar known one and their similarity."""
        found, scores = self.equal(sought)
        rest = np.flatnonzero((scores == 0) & sought.any(axis=1))
        step = max(_PRODUCT_ITEMS // len(self.known), 1)
        for start in range(0, len(rest), step):
            some = rest[start : start + step]
            products = sought[some] @ self.known.T
            found[some] = np.abs(products, out=products).argmax(axis=1)
            scores[some] = products[np.arange(len(some)), found[some]]
        return found, scores

    def all_equal(self, line: Array, most: int) -> list[int]:
        """Known lines that hash as this one does."""
        order, hashes = self._sorted_hashes
        wanted = _hashes(line[None])[0]
        first, end = np.searchsorted(hashes, wanted), np.searchsorted(hashes, wanted, "right")
        found = order[first : min(end, first + most)]
        return list(found[np.abs(self.known[found] @ line) >= SAME])

    def all_near(self, line: Array, most: int) -> list[int]:
        """The known lines that are most similar to this one, beyond chance, the best first."""
        scores = np.abs(self.known @ line)
        found = np.flatnonzero(scores >= threshold(len(line)))
        return list(found[np.argsort(-scores[found], kind="stable")[:most]])

    @functools.cached_property
    def _sorted_hashes(self) -> tuple[Array, Array]:
        hashes = _hashes(self.known)
        order = np.argsort(hashes, kind="stable")
        return order, hashes[order]


def _hashes(lines: Array) -> Array:
    """Coarse enough that a cast seldom changes them."""
    steps = np.rint(lines[:, :_HASHED] * np.float32(3 * lines.shape[1] ** 0.5)).astype("i8")
    return np.asarray(steps @ _MIXERS[: steps.shape[1]])
