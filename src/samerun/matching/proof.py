"""Holding a link against every element, in bounded memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samerun.core.numbers import Array
from samerun.kernels import transpose
from samerun.matching import arithmetic, orders
from samerun.matching.lines import Cut, read_lines
from samerun.matching.links import Link, LinkPart
from samerun.matching.orders import Order
from samerun.matching.quantization import QuantizationErrors
from samerun.matching.weights import Weight, Weights, as_numbers

_TILE_ITEMS = 1 << 22
_TILE_SIDE = 4096
_CHUNK_ITEMS = 1 << 17
_CHUNK_SIDE = 512
_SAMPLED_LINES = 8
_SAMPLED_ELEMENTS = 512


class Mismatch(NamedTuple):
    position: int
    """In B, in C order."""
    wanted: float
    found: float


@dataclass(slots=True)
class Proof:
    """What a link was found to explain."""

    link: Link
    exact: bool = True
    """Every number is what the link gives, with nothing rounded off."""
    mismatched: int = 0
    first: Mismatch | None = None
    error: float = 0.0
    """The sum of squared differences."""
    norm: float = 0.0
    """The sum of the squares of what the link gives."""
    drift: float = 0.0
    """The sum of the products of the two."""
    noise: QuantizationErrors | None = None
    """For a quantized tensor, which has this in place of mismatches."""
    filled_padding: int = 0
    """How many lines that no part fills hold more than zeros."""

    @property
    def parts_hold(self) -> bool:
        return not self.mismatched and (self.noise is None or self.noise.excess is None)

    @property
    def holds(self) -> bool:
        return self.parts_hold and (self.link.any_padding or not self.filled_padding)

    @property
    def rel_l2(self) -> float:
        if not self.error:
            return 0.0
        return math.sqrt(self.error / self.norm) if self.norm else math.inf

    @property
    def cosine(self) -> float:
        """Between B and what the link gives. NaN if either is zero or not finite."""
        product = self.norm * (self.norm + 2 * self.drift + self.error)
        return (self.norm + self.drift) / math.sqrt(product) if product > 1e-6 * self.norm**2 else math.nan


class PairedLines(NamedTuple):
    """Raw items that a part pairs: rows of `a` and `b` are the lines `places` of B, from element `start` on."""

    part: LinkPart
    places: Order
    start: int
    a: Array
    b: Array
    allowed: Array | None


def prove(link: Link, sources: Weights, target: Weight, *, thorough: bool = False) -> Proof:
    """Hold a link against every element. Unless `thorough`, it stops at the first fault, and so do the figures."""
    proof = Proof(link, noise=QuantizationErrors(target.scheme) if target.scheme else None)
    skipped = False
    with np.errstate(all="ignore"):
        for block in _blocks(link, sources, target):
            source = sources[block.part.key]
            if not thorough and _is_same_bits(block, source, target):
                skipped = True
                continue
            for chunk in _chunks(block):
                _measure(chunk, source, target, proof)
                if not thorough and (proof.mismatched or (proof.noise and proof.noise.is_hopeless)):
                    return proof
        proof.filled_padding = count_nonzero_lines(target, link.cut, link.padding())
    if skipped and proof.error:  # the norm lacks the blocks that needed no arithmetic
        return prove(link, sources, target, thorough=True)
    return proof


def fitted(link: Link, sources: Weights, target: Weight) -> Link | None:
    """The link with the arithmetic that a few lines of each part show. None if they show that it cannot hold."""
    if target.scheme:
        return link
    parts = []
    for part in link.parts:
        source = sources[part.key]
        a, b = sample(link, part, source, target, _SAMPLED_LINES, _SAMPLED_ELEMENTS)
        found = arithmetic.fit(a.reshape(-1), b.reshape(-1), target.dtype, _slack(source))
        if found is None:
            return None
        parts.append(part._replace(arithmetic=found))
    return link._replace(parts=tuple(parts))


def sample(
    link: Link, part: LinkPart, source: Weight, target: Weight, lines: int, elements: int
) -> tuple[Array, Array]:
    """The numbers of A and of B in the first lines of a part. There are more lines where they are short."""
    span = range(min(link.cut.length, elements))
    count = lines * elements // len(span)
    a = _read_part(source, part, part.picks[:count], span)
    b = take_lines(target, link.cut, part.places[:count], span)
    return as_numbers(source.dtype, a), as_numbers(target.dtype, b)


def take_lines(weight: Weight, cut: Cut, lines: Order, elements: range) -> Array:
    """Raw items of any lines, in the order given."""
    if isinstance(lines, range):
        return read_lines(weight, cut, lines, elements)
    span, step = orders.bounds(lines), max(_TILE_ITEMS // len(elements), 1)
    if len(span) <= step:
        return np.asarray(read_lines(weight, cut, span, elements)[lines - span.start])
    taken = np.empty((len(lines), len(elements)), weight.dtype.bits)
    stretches = (lines - span.start) // step
    for stretch in np.unique(stretches):
        inside = stretches == stretch
        taken[inside] = take_lines(weight, cut, lines[inside], elements)
    return taken


def count_nonzero_lines(weight: Weight, cut: Cut, lines: Array) -> int:
    count, step = 0, max(_TILE_ITEMS // 4 // cut.length, 1)
    for start in range(0, len(lines), step):
        items = take_lines(weight, cut, orders.compact(lines[start : start + step]), range(cut.length))
        count += int(np.count_nonzero(as_numbers(weight.dtype, items).any(axis=1)))
    return count


def _blocks(link: Link, sources: Weights, target: Weight) -> Iterator[PairedLines]:
    """Each tile of B is read once, and paired with what each part puts into it."""
    items = _TILE_ITEMS * 2 // max(target.dtype.itemsize * (2 if target.scheme else 1), 2)
    # A tile of a few long columns would be a few bytes of every row.
    has_columns = any(cut.stride > 1 for cut in (link.cut, *(part.cut for part in link.parts)))
    is_divisible = all(part.along is None for part in link.parts)
    width = min(link.cut.length, _TILE_SIDE if has_columns and is_divisible else items)
    height = items // width
    for first in range(0, link.lines, height):
        lines = range(first, min(first + height, link.lines))
        for start in range(0, link.cut.length, width):
            elements = range(start, min(start + width, link.cut.length))
            tile = read_lines(target, link.cut, lines, elements)
            allowed = read_lines(target.allowed, link.cut, lines, elements).view("f4") if target.allowed else None
            for part in link.parts:
                inside = _within(part.places, lines)
                places = part.places[inside]
                if len(places):
                    index = orders.as_index(places, first)
                    a = _read_part(sources[part.key], part, part.picks[inside], elements)
                    yield PairedLines(part, places, start, a, tile[index], None if allowed is None else allowed[index])


def _within(places: Order, lines: range) -> slice:
    if isinstance(places, range):
        return slice(max(lines.start - places.start, 0), max(lines.stop - places.start, 0))
    return slice(*np.searchsorted(places, (lines.start, lines.stop)))


def _read_part(source: Weight, part: LinkPart, picks: Order, elements: range) -> Array:
    if part.along is None:
        return take_lines(source, part.cut, picks, elements)
    whole = take_lines(source, part.cut, picks, range(part.cut.length))
    return part.arranged(whole)[:, elements.start : elements.stop]


def _chunks(block: PairedLines) -> Iterator[PairedLines]:
    """Pieces that stay in the cache. They are square where one side lies transposed."""
    height, length = block.b.shape
    if block.b.size <= _CHUNK_ITEMS:
        yield block
        return
    is_straight = block.a.strides[1] == block.a.itemsize and block.b.strides[1] == block.b.itemsize
    width = min(length, _CHUNK_ITEMS if is_straight else _CHUNK_SIDE)
    step = _CHUNK_ITEMS // width
    for top in range(0, height, step):
        for left in range(0, length, width):
            index = np.s_[top : top + step, left : left + width]
            allowed = None if block.allowed is None else block.allowed[index]
            a, b = block.a[index], block.b[index]
            yield PairedLines(block.part, block.places[index[0]], block.start + left, _laid_out_as(a, b), b, allowed)


def _laid_out_as(array: Array, model: Array) -> Array:
    """The array with its items in memory in the model's order. NumPy is slow on two arrays that differ in that."""
    if (array.strides[1] == array.itemsize) == (model.strides[1] == model.itemsize):
        return array
    copy = np.empty_like(model, array.dtype)
    transpose.copy(copy, array)
    return copy


def _is_same_bits(block: PairedLines, source: Weight, target: Weight) -> bool:
    if source.dtype != target.dtype or block.part.arithmetic != arithmetic.Arithmetic():
        return False
    return not any((chunk.a != chunk.b).any() for chunk in _chunks(block))


def _measure(chunk: PairedLines, source: Weight, target: Weight, proof: Proof) -> None:
    part = chunk.part
    a, b = as_numbers(source.dtype, chunk.a), as_numbers(target.dtype, chunk.b)
    wanted = part.arithmetic.apply(a)
    if part.along is not None:
        is_padding = orders.as_array(part.along)[chunk.start : chunk.start + b.shape[1]] < 0
        wanted = np.where(is_padding, 0, wanted)
    difference = b - wanted
    error, norm = _sum_of_squares(difference), _sum_of_squares(wanted)
    if not math.isfinite(error):
        difference[(b == wanted) | (np.isnan(b) & np.isnan(wanted))] = 0
        error, norm = _sum_of_squares(difference), _sum_of_squares(np.nan_to_num(wanted, posinf=0, neginf=0))
    proof.error += error
    proof.norm += norm
    proof.drift += float(np.einsum("ij,ij->", wanted, difference))
    if proof.noise and chunk.allowed is not None:
        proof.exact = proof.exact and not error
        if source.scheme:
            proof.noise.repacked += difference.size - int(np.count_nonzero(difference))
        # Whichever way the link cuts it, the tensor is judged by its own rows.
        arrays = (wanted, difference, chunk.allowed)
        proof.noise.add(*(array.T if proof.link.cut.stride > 1 else array for array in arrays))
        return
    if source.dtype.kind != "float" and target.dtype.kind != "float" and source.dtype == target.dtype:
        wrong = chunk.a != chunk.b  # their bits may say more than a float holds
    elif {source.dtype.kind, target.dtype.kind} & {"complex", "opaque"}:
        wrong = np.ones(b.shape, bool)
    elif error or difference.any():
        proof.exact = False
        wrong = arithmetic.mismatches(a, b, part.arithmetic, target.dtype, _slack(source))
        if part.along is not None:
            wrong = np.where(is_padding, b != 0, wrong)
    else:
        return
    count = int(np.count_nonzero(wrong))
    if count:
        proof.exact = False
        proof.mismatched += count
        proof.first = proof.first or _first_mismatch(chunk, proof.link.cut, wrong, wanted, b)


def _first_mismatch(chunk: PairedLines, cut: Cut, wrong: Array, wanted: Array, found: Array) -> Mismatch:
    row, column = divmod(int(wrong.argmax()), wrong.shape[1])
    position = cut.start(chunk.places[row]) + (chunk.start + column) * cut.stride
    return Mismatch(position, float(wanted[row, column]), float(found[row, column]))


def _sum_of_squares(values: Array) -> float:
    return float(np.einsum("ij,ij->", values, values))


def _slack(source: Weight) -> float | None:
    return source.slack if source.is_computed else None
