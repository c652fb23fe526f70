"""How each ZeRO stage cuts parameters into the ranks' flat buffers, undone."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from samerun.core.boxes import Shape
from samerun.core.pieces import Piece
from samerun.formats.base.flat import FlatBuffer
from samerun.formats.base.nodes import Array
from samerun.formats.base.part import natural_number, tensor_shape


class Parameter(NamedTuple):
    name: str
    weights: Array
    group: int
    """The flat group that holds it."""
    moments: dict[str, Array]


def flat_state(state: dict[Any, Any]) -> dict[str, Array]:
    """The tensors in one flat group's optimizer state that are not scalars."""
    for name, value in state.items():
        if isinstance(value, dict | list):
            raise ValueError(f"the optimizer's {name} is not split as the weights are")
    return {name: value for name, value in state.items() if isinstance(value, Array) and value.shape}


def stage2(
    groups: Sequence[dict[str, Any]], masters: list[list[Array]], states: list[dict[int, Any]], paddings: Any
) -> Iterator[Parameter]:
    """Stages 1 and 2 join a group's parameters, and split the result evenly. `masters` and `states` are by rank."""
    if any(len(flats) != len(groups) for flats in masters) or any(len(state) > len(groups) for state in states):
        raise ValueError("its flat groups are not its parameter groups")
    for index, shapes in enumerate(groups):
        sizes = [math.prod(flats[index].shape) for flats in masters]
        weights = FlatBuffer([flats[index] for flats in masters])
        buffers = {}
        for name in flat_state(states[0].get(index, {})):
            arrays = [state[index][name] for state in states]
            _check_split(name, [math.prod(array.shape) for array in arrays], sizes)
            buffers[name] = FlatBuffer(arrays)
        position = 0
        gaps = paddings[index] if paddings else [0] * len(shapes)
        for (name, size), gap in zip(shapes.items(), gaps, strict=True):
            shape = tensor_shape(size)
            found = {key: _whole(buffer, position, shape) for key, buffer in buffers.items()}
            yield Parameter(name, _whole(weights, position, shape), index, found)
            position += math.prod(shape) + natural_number(gap)
        if abs(weights.size - position) >= 2 * len(masters):
            raise ValueError(f"group {index} has {weights.size:,} elements, and its parameters {position:,}")


def stage3(
    groups: Sequence[dict[str, Any]], masters: list[list[Array]], states: list[dict[int, Any]]
) -> Iterator[Parameter]:
    """Stage 3 splits each parameter on its own, and each rank joins its shares into sub-groups."""
    weights = [FlatBuffer(flats) for flats in masters]
    starts = [0]
    for flat in masters[0]:
        starts.append(starts[-1] + math.prod(flat.shape))
    buffers: dict[int, dict[str, list[FlatBuffer]]] = {}
    for index, state in states[0].items():
        buffers[index] = {}
        for name in flat_state(state):
            by_rank = [FlatBuffer([each[index][name]]) for each in states]
            _check_split(name, [buffer.size for buffer in by_rank], [starts[index + 1] - starts[index]] * len(masters))
            buffers[index][name] = by_rank
    position = 0
    for name, size in chain.from_iterable(shapes.items() for shapes in groups):
        shape, index = tensor_shape(size), weights[0].index_at(position)
        found = {}
        for key, by_rank in buffers.get(index, {}).items():
            found[key] = gathered(by_rank, position - starts[index], shape)
        yield Parameter(name, gathered(weights, position, shape), index, found)
        position += -(-math.prod(shape) // len(masters))
    if any(buffer.size != position for buffer in weights):
        raise ValueError(f"a rank holds {weights[0].size:,} elements, and its parameters need {position:,}")


def gathered(buffers: list[FlatBuffer], position: int, shape: Shape) -> Array:
    """The tensor of which each rank holds an equal share from `position` on. The last shares are padded."""
    size = math.prod(shape)
    share = -(-size // len(buffers))
    pieces: list[Piece] = []
    for rank, buffer in enumerate(buffers):
        first = rank * share
        pieces += buffer.pieces(position, min(share, size - first), shape, first)
    if any(buffer.dtype != buffers[0].dtype for buffer in buffers):
        raise ValueError("the ranks disagree on a dtype")
    return Array(buffers[0].dtype, shape, pieces)


def _whole(buffer: FlatBuffer, position: int, shape: Shape) -> Array:
    return Array(buffer.dtype, shape, list(buffer.pieces(position, math.prod(shape), shape)))


def _check_split(name: str, sizes: list[int], master_sizes: list[int]) -> None:
    """Raise unless a moment is split as the weights are. It may keep the padding that was cut off them."""
    share, total = sizes[0], sum(master_sizes)
    unpadded = [min(max(total - rank * share, 0), share) for rank in range(len(sizes))]
    if sizes != master_sizes and (set(sizes) != {share} or unpadded != master_sizes):
        raise ValueError(f"the optimizer's {name} is not split as the weights are")
