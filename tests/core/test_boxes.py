import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from samerun.core.boxes import Box, flat_boxes, intersect, miscovered, slab_shape, tiles

shapes = st.lists(st.integers(1, 6), max_size=3).map(tuple)


@st.composite
def boxes_in(draw, shape):
    start = tuple(draw(st.integers(0, size - 1)) for size in shape)
    return Box(start, tuple(draw(st.integers(0, size - first)) for size, first in zip(shape, start, strict=True)))


def cut(array, box):
    return array[(*box.slices((0,) * array.ndim), ...)]


@given(shapes, st.data())
def test_gaps_and_overlaps_are_counted_exactly(shape, data):
    regions = data.draw(st.lists(boxes_in(shape), max_size=5))
    expected, found = np.zeros(shape, int), np.ones(shape, int)
    for region in regions:
        cut(expected, region)[...] += 1
    for box, copies in miscovered(shape, regions):
        cut(found, box)[...] = copies
    assert np.array_equal(found, expected)


@given(shapes, st.data())
def test_flat_boxes_are_the_flat_range(shape, data):
    positions = np.arange(math.prod(shape)).reshape(shape)
    first = data.draw(st.integers(0, positions.size - 1))
    count = data.draw(st.integers(0, positions.size - first))
    found = [int(p) for box in flat_boxes(shape, first, count) for p in cut(positions, box).flat]
    assert found == list(range(first, first + count))


@given(shapes, st.integers(1, 40), st.data())
def test_slabs_come_in_c_order_with_the_regions_that_touch_them(shape, items, data):
    regions = data.draw(st.lists(boxes_in(shape), min_size=2, max_size=4))
    positions, found = np.arange(math.prod(shape)).reshape(shape), []
    for box, touching in tiles(Box.whole(shape), slab_shape(shape, items), regions):
        assert box.volume <= items
        assert list(touching) == [region for region in regions if intersect(region, box) is not None]
        found += cut(positions, box).flat
    assert found == list(range(positions.size))
