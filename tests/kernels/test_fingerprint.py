import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from samerun.core.boxes import Box
from samerun.kernels import native
from samerun.kernels.fingerprint import MODULUS, run_starts, sum_runs, sum_runs_with_numpy

TENSORS = arrays.arrays(
    st.sampled_from(["u1", "i2", "f2", "f4", "i8", "f8", "c16"]), arrays.array_shapes(min_dims=1, max_dims=4)
)


@pytest.mark.parametrize("kernel", [sum_runs, sum_runs_with_numpy])
@given(array=TENSORS, data=st.data())
def test_any_resharding_keeps_the_sum(kernel, array, data):
    cuts = [sorted({0, size, *data.draw(st.lists(st.integers(0, size), max_size=3))}) for size in array.shape]
    total = 0
    for spans in itertools.product(*map(itertools.pairwise, cuts)):
        box = Box(tuple(low for low, _ in spans), tuple(high - low for low, high in spans))
        shard = array[box.slices((0,) * array.ndim)].flatten()
        total += kernel(shard, run_starts(box, array.shape, array.itemsize))
    assert total % MODULUS == sum_runs(array.flatten(), np.zeros(1, "u8"))


def test_the_kernels_agree_on_long_unaligned_runs():
    data = np.random.default_rng(0).integers(0, 256, 3 * 300_001 + 1, dtype="u1")[1:]
    starts = np.array([1, 2**40 + 2, 2**50 + 3], "u8")
    assert sum_runs(data, starts) == sum_runs_with_numpy(data, starts)


@pytest.mark.skipif(not native, reason="the C kernel is not built")
@pytest.mark.parametrize(("data", "starts"), [(bytes(7), bytes(16)), (bytes(4), b""), (bytes(4), bytes(7))])
def test_data_that_is_no_whole_number_of_runs_is_refused(data, starts):
    with pytest.raises(ValueError, match="runs"):
        native.sum_runs(data, starts)
