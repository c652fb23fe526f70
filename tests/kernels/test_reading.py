"""The kernels that move bytes, against their twins and against NumPy's own indexing."""

import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samerun import kernels
from samerun.core.source import Range
from samerun.kernels.ranges import read_ranges
from samerun.kernels.transpose import copy
from samerun.storage import open_store, strided

DATA = np.random.default_rng(0).bytes(1 << 20)
KERNELS = st.sampled_from([kernels.native, None])
needs_c = pytest.mark.skipif(kernels.native is None, reason="the C kernel is not built")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("ranges") / "data"
    path.write_bytes(DATA)
    return path


@pytest.fixture(scope="module")
def descriptor(path):
    with open(path, "rb") as file:
        yield file.fileno()


@given(KERNELS, st.integers(0, 2**32), st.sampled_from([1, 7, 3000]), st.sampled_from([0, 40, 4000]), st.booleans())
def test_ranges_land_in_their_places(descriptor, kernel, seed, count, widest_gap, backwards):
    random = np.random.default_rng(seed)
    lengths = random.integers(0, 60, count)
    gaps = random.integers(-widest_gap // 4, widest_gap + 1, count)
    offsets = np.cumsum(lengths + gaps) % (len(DATA) - 60) if widest_gap else np.cumsum(lengths) - lengths
    table = np.stack([offsets, lengths, np.cumsum(lengths) - lengths], axis=1)
    expected = b"".join(DATA[offset : offset + length] for offset, length, _ in table)
    buffer = bytearray(len(expected))
    with mock.patch.object(kernels, "native", kernel):
        assert read_ranges(descriptor, table[::-1].copy() if backwards else table, memoryview(buffer))
    assert buffer == expected


@pytest.mark.parametrize("kernel", [kernels.native, None])
def test_a_range_past_the_end_or_a_failed_read_is_never_data(descriptor, kernel, tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "native", kernel)
    buffer = memoryview(bytearray(16))
    assert read_ranges(descriptor, np.array([[0, 8, 0], [len(DATA) - 8, 8, 8]]), buffer)
    assert not read_ranges(descriptor, np.array([[0, 8, 0], [len(DATA) - 7, 8, 8]]), buffer)
    folder = os.open(tmp_path, os.O_RDONLY)
    with pytest.raises(IsADirectoryError):
        read_ranges(folder, np.array([[0, 8, 0]]), buffer)
    os.close(folder)


@needs_c
@pytest.mark.parametrize("row", [[0, 17, 0], [0, 8, 9], [0, 8, -1], [-1, 8, 0], [0, -1, 0], [2**63 - 1, 8, 0], [0, 1]])
def test_a_range_outside_the_buffer_is_refused(descriptor, row):
    with pytest.raises(ValueError, match="outside the buffer"):
        read_ranges(descriptor, np.array([row]), memoryview(bytearray(16)))


@st.composite
def views(draw):
    """An unaligned array of DATA, with its axes in any order and any steps."""
    dtype = np.dtype(draw(st.sampled_from(["u1", "u2", "u4", "u8", "V3"])))
    shape = draw(st.sampled_from([(5000,), (64, 128), (131, 70), (3, 900), (9, 33, 65), (2, 17, 3, 40)]))
    offset = draw(st.integers(0, 9))
    whole = np.ndarray(shape, dtype, DATA, offset)
    starts = [draw(st.integers(0, 1)) for _ in shape]
    index = tuple(slice(start, None, draw(st.sampled_from([1, 1, 1, 3]))) for start in starts)
    view = whole[index].transpose(draw(st.permutations(range(len(shape)))))
    if draw(st.booleans()):
        view = np.broadcast_to(view, (2, *view.shape))
    return view, offset + int(np.dot(starts, whole.strides))


@settings(max_examples=150)
@given(KERNELS, views(), st.sampled_from("CF"))
def test_a_copy_between_any_orders(kernel, case, order):
    view, _ = case
    out = np.zeros(view.shape, view.dtype, order)
    with mock.patch.object(kernels, "native", kernel):
        copy(out, view)
    assert out.tobytes() == view.tobytes()


@settings(max_examples=150)
@given(KERNELS, views(), st.sampled_from([0, 256]), st.sampled_from([2000, 1 << 20]))
def test_any_strided_array_is_read(path, kernel, case, cheap_gap, most_staged):
    view, offset = case
    out = np.zeros(view.shape, view.dtype)
    limits = mock.patch.multiple(strided, _CHEAP_GAP_BYTES=cheap_gap, _MOST_STAGED_BYTES=most_staged)
    with limits, mock.patch.object(kernels, "native", kernel):
        open_store(path).read_strided(Range("data", 0, len(DATA)), offset, view.strides, out)
    assert out.tobytes() == view.tobytes()
