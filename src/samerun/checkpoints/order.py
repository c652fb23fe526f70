"""The same elements in another order or shape."""

import functools
import itertools
import math
from collections.abc import Iterable

from samerun.checkpoints.pair import Explanation, TensorPair
from samerun.checkpoints.places import axis_noun, runs, spans
from samerun.core.boxes import Box, Shape, flat_boxes, tiles
from samerun.core.dtypes import DType
from samerun.core.lazy_numpy import np
from samerun.core.numbers import Array, cast, numbers

_TILE_ITEMS = 1 << 18
_MOST_AXES = 5
_LONGEST_AXIS = 1 << 20
_MOST_BLOCKS = 1024
_MOST_LISTED = 16


def transposed(pair: TensorPair) -> Explanation | None:
    (a, b), names = pair.tensors, pair.options.names
    if not _comparable(pair) or a.dtype.block > 1 or not 2 <= len(a.shape) == len(b.shape) <= _MOST_AXES:
        return None
    side = round(_TILE_ITEMS ** (1 / max(sum(size > 8 for size in a.shape), 1)))
    tile = tuple(min(size, side) for size in a.shape)
    for axes in itertools.permutations(range(len(a.shape))):
        moved = [axis for axis in axes if a.shape[axis] > 1]
        if tuple(a.shape[axis] for axis in axes) != b.shape or moved == sorted(moved):
            continue
        how = "transposed" if len(axes) == 2 else f"with its axes in the order {' '.join(map(str, axes))}"
        for via in dict.fromkeys([None, *casts(pair)]):
            boxes = (box for box, _ in tiles(Box.whole(a.shape), tile, ()))
            chunks = ((pair.read(0, box).transpose(axes), pair.read(1, _turned(box, axes))) for box in boxes)
            if _agree(pair, chunks, via):
                return _with_cast(pair, "transposed", f"{names[1]} is {names[0]} {how}", via)
    return None


def reshaped(pair: TensorPair) -> Explanation:
    """How two tensors of different shapes relate."""
    (a, b), names = pair.tensors, pair.options.names
    text = f"the shape is {list(a.shape)} in {names[0]} and {list(b.shape)} in {names[1]}"
    if not _comparable(pair):
        return Explanation("shape", text)
    items = math.prod(a.grid)
    if items == math.prod(b.grid):
        starts = range(0, items, _TILE_ITEMS)
        if _agree(pair, ((_flat(pair, 0, start), _flat(pair, 1, start)) for start in starts)):
            text += ", with the same elements in the same order"
    elif len(a.grid) == len(b.grid):
        shared = Box.whole(tuple(map(min, a.grid, b.grid)))
        if _agree(pair, (chunk[1:] for chunk in pair.chunks(shared))):
            text += f"; the part that both have, {shared}, is equal"
    return Explanation("shape", text)


def permuted(pair: TensorPair) -> Explanation | None:
    """The reordering that turns A into B, of the same shape, if there is one. It rests on 64-bit hashes."""
    (a, b), names = pair.tensors, pair.options.names
    for via in casts(pair):
        if (via is None and a.dtype != b.dtype) or a.dtype.bits.startswith("V"):
            return None
        (whole_a, slices_a), (whole_b, slices_b) = _hashes(pair, 0, via), _hashes(pair, 1, via)
        if whole_a != whole_b:
            continue
        for axis in slices_a:
            if np.array_equal(np.sort(slices_a[axis]), np.sort(slices_b[axis])):
                how = _describe(slices_a[axis], slices_b[axis], axis, len(a.shape))
                return _with_cast(pair, "permuted", f"{names[1]} is {names[0]} with {how}", via)
        return _with_cast(pair, "permuted", f"{names[1]} holds {names[0]}'s elements in another order", via)
    return None


def casts(pair: TensorPair) -> list[DType | None]:
    """The float types to which one side may have been rounded, to give the other. Just None if there is no cast."""
    a, b = pair.comparer.a, pair.comparer.b
    if a == b or not a.kind == b.kind == "float":
        return [None]
    return [dtype for dtype in (b, a) if dtype.itemsize == min(a.itemsize, b.itemsize)]


def _with_cast(pair: TensorPair, cause: str, text: str, via: DType | None) -> Explanation:
    if via is None:
        return Explanation(cause, text)
    (a, b), names = pair.tensors, pair.options.names
    how = f"cast from {a.dtype.name} to {b.dtype.name}"
    return Explanation(cause, f"{text}, and {how}", cast=f"{names[1]} is {names[0]} {how}")


def _rounded_bits(pair: TensorPair, side: int, items: Array, via: DType) -> Array:
    """Equal for both sides where the one that is not of the type `via` rounds to the other."""
    dtype = pair.tensors[side].dtype
    with np.errstate(all="ignore"):
        return cast(numbers(dtype, items), None if dtype == via else via).astype("f4").view("u4")


def _describe(a: Array, b: Array, axis: int, dimensions: int) -> str:
    noun, nouns = axis_noun(axis, dimensions), axis_noun(axis, dimensions, plural=True)
    count, order = len(a), _order(a, b)
    for blocks in range(2, min(len(a), _MOST_BLOCKS + 1)):
        if len(a) % blocks:
            continue
        weights = _weights(0, len(a) // blocks, 0)
        blocks_a, blocks_b = a.reshape(blocks, -1) @ weights, b.reshape(blocks, -1) @ weights
        if np.array_equal(np.sort(blocks_a), np.sort(blocks_b)):
            count, order = blocks, _order(blocks_a, blocks_b)
            break
    listed = " ".join(map(str, order[:_MOST_LISTED]))
    if count > _MOST_LISTED:
        listed += " ..."
    if count < len(a) and count <= _MOST_LISTED:
        kind = f"{noun} blocks" if dimensions > 1 else "blocks"
        return f"its {count} {kind} in the order {listed}"
    if len(a) > _MOST_LISTED:
        stretches = runs(_order(a, b))
        if len(stretches) <= 8:
            return f"its {nouns} in the order {spans(stretches, 8)}"
    kind = nouns if count == len(a) else f"{noun} blocks"
    return f"its {count:,} {kind} in the order {listed}"


def _order(a: Array, b: Array) -> Array:
    """Where in `a` each of `b` is. What can stay in place does."""
    order, moved = np.arange(len(a)), np.flatnonzero(a != b)
    order[moved[np.argsort(b[moved], kind="stable")]] = moved[np.argsort(a[moved], kind="stable")]
    return order


def _hashes(pair: TensorPair, side: int, via: DType | None) -> tuple[int, dict[int, Array]]:
    """A hash of the elements that ignores their order, and for each axis a hash of each slice along it."""
    grid = pair.tensors[side].grid
    whole = 0
    slices = {axis: np.zeros(size, "u8") for axis, size in enumerate(grid) if 1 < size <= _LONGEST_AXIS}
    for box, items in pair.side_chunks(side):
        mixed = _mixed((_rounded_bits(pair, side, items, via) if via else items).astype("u8"))
        whole += int(mixed.sum())
        for axis, hashes in slices.items():
            reduced = np.moveaxis(mixed, axis, 0)
            for other in reversed([other for other in range(len(grid)) if other != axis]):
                reduced = reduced @ _weights(box.start[other], box.shape[other], other)
            hashes[box.start[axis] : box.start[axis] + box.shape[axis]] += reduced
    return whole % 2**64, {axis: _mixed(hashes) for axis, hashes in slices.items()}


@functools.lru_cache(8)
def _weights(start: int, length: int, axis: int) -> Array:
    return _mixed(np.arange(start, start + length, dtype="u8") + np.uint64((axis + 1) << 48)) | np.uint64(1)


def _mixed(words: Array) -> Array:
    """Scrambles in place, with the finaliser of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words


def _comparable(pair: TensorPair) -> bool:
    a, b = pair.tensors
    return bool(a.nbytes and b.nbytes) and (a.dtype == b.dtype or "opaque" not in (a.dtype.kind, b.dtype.kind))


def _agree(pair: TensorPair, chunks: Iterable[tuple[Array, Array]], via: DType | None = None) -> bool:
    if via:
        return all(np.array_equal(_rounded_bits(pair, 0, a, via), _rounded_bits(pair, 1, b, via)) for a, b in chunks)
    return not any(pair.mismatches(a, b).any() for a, b in chunks)


def _turned(box: Box, axes: Shape) -> Box:
    return Box(tuple(box.start[axis] for axis in axes), tuple(box.shape[axis] for axis in axes))


def _flat(pair: TensorPair, side: int, start: int) -> Array:
    grid = pair.tensors[side].grid
    boxes = flat_boxes(grid, start, min(_TILE_ITEMS, math.prod(grid) - start))
    return np.concatenate([pair.read(side, box).reshape(-1) for box in boxes])
