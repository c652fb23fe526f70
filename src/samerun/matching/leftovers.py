"""Proposing links for what has no lines to tell it by: constants, tiny tensors, and reordered vectors."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from samerun.checkpoints import names
from samerun.core.boxes import Box, slab_shape
from samerun.core.dtypes import DTYPES
from samerun.core.numbers import cast
from samerun.matching import orders
from samerun.matching.arithmetic import Arithmetic
from samerun.matching.lines import Cut, divisors
from samerun.matching.links import Link, LinkPart, copy_of
from samerun.matching.parallel import each_result
from samerun.matching.weights import Weight

_MOST_CONSIDERED = 64
_MOST_TRIED = 6
_SLAB_ITEMS = 1 << 20


def constant_value(weight: Weight) -> float | None:
    """The value of every element, or None if they differ."""
    first = _first_value(weight)
    glimpse = Box((0,) * len(weight.shape), slab_shape(weight.shape, 64))
    slabs = (slab.box for slab in weight.tensor.window().slabs(_SLAB_ITEMS))
    return first if all((weight.numbers(box) == first).all() for box in itertools.chain([glimpse], slabs)) else None


class Leftovers:
    """Tensors of A, by their first value. `unused` says how many elements of one no link has taken yet."""

    def __init__(self, sources: list[Weight], unused: Callable[[Weight], int]) -> None:
        self._unused = unused
        self._by_start: dict[object, dict[Weight, None]] = defaultdict(dict)
        for source, first in each_result(_first_value, sources):
            name, start = names.parse(source.key), _coarse(first)
            for place in ((), (source.size,), (source.size, name.indices), (name.family,)):
                self._by_start[start, place][source] = None

    def links(self, target: Weight, *, is_constant: bool) -> Iterator[Link]:
        first = _first_value(target)
        # Some formats store a norm's weight less 1, and a fresh one is then all zeros.
        may_shift = is_constant and target.size > 1 and first in (0, 1) and not names.weight_of(target.key)
        offsets = [0.0, 2 * first - 1] if may_shift else [0.0]
        for offset in offsets:
            start, arithmetic = _coarse(first - offset), Arithmetic(offset=offset)
            for place in ((target.size, names.parse(target.key).indices), (target.size,)):
                for source in self._likeliest(start, place, target):
                    if offset and names.weight_of(source.key):
                        continue
                    if source.dtype.kind == target.dtype.kind or not is_constant:
                        yield copy_of(source, target, arithmetic)
                    if len(target.shape) == 1 and not is_constant:
                        yield from _rotary_links(source, target)
            if is_constant and target.size > 1 and target.dtype.kind == "float":
                yield from self._regrouped(start, target, arithmetic)

    def lookalikes(self, target: Weight) -> list[Weight]:
        """Those of the same size and first value."""
        return self._likeliest(_coarse(_first_value(target)), (target.size,), target)

    def _regrouped(self, start: float, target: Weight, arithmetic: Arithmetic) -> Iterator[Link]:
        """A constant as a piece of a larger one, or as a stack of a family of them."""
        for source in self._likeliest(start, (), target):
            taken = source.size - self._unused(source)
            if source.size % target.size == 0 and taken + target.size <= source.size:
                part = LinkPart(source.key, Cut(1), range(taken, taken + target.size), range(target.size), arithmetic)
                yield Link(target.key, target.shape, Cut(1), (part,))
            family = self._by_start[start, (names.parse(source.key).family,)]
            members = [member for member in family if self._unused(member) == member.size == source.size]
            if len(members) > 1 and len(members) * source.size == target.size:
                cut = Cut(source.size)
                parts = [
                    LinkPart(member.key, cut, range(1), range(i, i + 1), arithmetic) for i, member in enumerate(members)
                ]
                yield Link(target.key, target.shape, cut, tuple(parts))

    def _likeliest(self, start: float, place: tuple[object, ...], target: Weight) -> list[Weight]:
        waiting = self._by_start[start, place]
        considered: list[Weight] = []
        spent: list[Weight] = []
        for source in waiting:
            (considered if self._unused(source) > 0 else spent).append(source)
            if len(considered) == _MOST_CONSIDERED:
                break
        for source in spent:
            del waiting[source]
        return sorted(considered, key=lambda source: names.affinity(source.key, target.key), reverse=True)[:_MOST_TRIED]


def _rotary_links(source: Weight, target: Weight) -> Iterator[Link]:
    size = target.size
    if size % 2:
        return
    for heads in divisors(size // 2)[:-1]:
        for order in (orders.rotary(size, heads), orders.unrotary(size, heads)):
            yield Link(target.key, target.shape, Cut(1), (LinkPart(source.key, Cut(1), order, range(size)),))


def _first_value(weight: Weight) -> float:
    axes = len(weight.shape)
    return float(weight.numbers(Box((0,) * axes, (1,) * axes)).reshape(-1)[0])


def _coarse(value: float) -> float:
    """The same before and after a cast to half precision, nearly always."""
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(cast(cast(np.array([value]), DTYPES["float16"]), DTYPES["bfloat16"]))[0])
