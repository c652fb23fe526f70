"""Do tensors of different sizes have their axes reordered alike? Each check yields keys of B with what is wrong."""

import itertools
import re
from collections import Counter, defaultdict

import numpy as np

from samerun.checkpoints import names
from samerun.core.boxes import Shape
from samerun.core.numbers import Array
from samerun.matching import orders
from samerun.matching.engine import Engine
from samerun.matching.links import Link
from samerun.matching.siblings import Faults

_MOST_AXES = 5
_KIND = re.compile("conv|dense|linear", re.IGNORECASE)
_PROBES = np.random.default_rng(0).random(64)


def unlike_axes(engine: Engine, links: list[Link]) -> Faults:
    """The tensors whose axes are not in the order that most of their family have."""
    families = defaultdict(list)
    for link in links:
        if not _is_reordering(engine, link):
            continue
        target, source = names.parse(link.key), names.parse(link.parts[0].key)
        if _is_of_one_kind(source) or _is_of_one_kind(target):
            families[target.family, source.family, len(link.shape)].append(link)
    for members in families.values():
        shapes = {link.key: engine.sources[link.parts[0].key].shape for link in members}
        if len(set(shapes.values())) == 1:
            continue  # siblings of one size are compared line by line
        found = {link.key: _axis_orders(link, shapes[link.key]) for link in members}
        for usual, count in Counter(itertools.chain(*found.values())).most_common(1):
            if 2 * count > len(members):
                text = f"does not have its axes in the order {' '.join(map(str, usual))}, as the other layers have"
                yield from ((key, text) for key, own in found.items() if usual not in own)


def reshaped_for_transposed(engine: Engine, links: list[Link]) -> Faults:
    """A matrix with the shape of its source's transpose, and the elements in their old order."""
    for link in links:
        if len(link.shape) != 2 or not _is_reordering(engine, link):
            continue
        shape = engine.sources[link.parts[0].key].shape
        if link.shape == shape[::-1] != shape and _axis_orders(link, shape) == [(0, 1)]:
            yield link.key, f"has the shape of A's {link.parts[0].key} transposed, but was only reshaped"


def _is_of_one_kind(name: names.Name) -> bool:
    """False for a family such as `main.3.weight`, which may hold both convolutions and transposed ones."""
    names_its_module = "." in name.family[-1].strip(".")
    return names_its_module or _KIND.search(name.family[0]) is not None


def _is_reordering(engine: Engine, link: Link) -> bool:
    """True if it fills the tensor from one source, whose axes have the same sizes in some order."""
    if len(link.parts) > 1 or link.parts[0].along is not None or not 1 < len(link.shape) <= _MOST_AXES:
        return False
    return link.filled == link.lines and sorted(link.shape) == sorted(engine.sources[link.parts[0].key].shape)


def _axis_orders(link: Link, shape: Shape) -> list[tuple[int, ...]]:
    """The orders of the source's axes that move some elements as the link does. Axes of size 1 allow several."""
    [part] = link.parts
    lines = (_PROBES * link.lines).astype(int)
    elements = (_PROBES[::-1] * link.cut.length).astype(int)
    in_a = _positions(orders.as_array(part.picks)[lines], elements, *part.cut)
    in_b = _positions(lines, elements, *link.cut)
    index = np.unravel_index(in_a, shape)
    found = []
    for axes in itertools.permutations(range(len(shape))):
        moved = np.ravel_multi_index([index[axis] for axis in axes], [shape[axis] for axis in axes])
        if np.array_equal(moved, in_b):
            found.append(axes)
    return found


def _positions(lines: Array, elements: Array, length: int, stride: int) -> Array:
    """The positions in C order of these elements of these lines."""
    outer, inner = np.divmod(lines, stride)
    return np.asarray((outer * length + elements) * stride + inner)
