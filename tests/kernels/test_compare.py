"""The C kernel against its NumPy twin, on unaligned and odd-length buffers that hold every kind of number."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import astuple

from samerun import kernels
from samerun.core.dtypes import DTYPES
from samerun.core.numbers import float_limits, numbers, rounded
from samerun.core.rows import Rows
from samerun.kernels.compare import Comparer

TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
SPECIAL = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-40, 6e-8, 65504.0, 3e38]

needs_c = pytest.mark.skipif(kernels.native is None, reason="the C kernel is not built")


def stored(values, name, offset=0):
    with np.errstate(all="ignore"):
        data = values.astype(TYPES.get(name) or getattr(ml_dtypes, name)).tobytes()
    return np.frombuffer(bytes(offset) + data, DTYPES[name].bits, offset=offset)


@st.composite
def operands(draw):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    length = draw(st.sampled_from([1, 15, 1023, 1024, 1025, 3001]))
    a = (random.standard_normal(length) * draw(st.sampled_from([1, 1e-6, 1e-25, 1e4]))).astype("f4")
    b = a * draw(st.sampled_from([1, 8, -0.3])) + a * (random.random(length) < draw(st.sampled_from([0, 0.01, 1])))
    for values in (a, b):
        for special in draw(st.lists(st.sampled_from(SPECIAL), max_size=2)):
            values[random.integers(min(length, 3))] = special
    names = [draw(st.sampled_from([*TYPES, "float8_e5m2"])) for _ in "ab"]
    return [DTYPES[name] for name in names], [
        stored(x, n, draw(st.integers(0, 3))) for x, n in zip((a, b), names, strict=True)
    ]


def rows_of(comparer, a, b, count=1):
    return Rows.of(comparer.a, a, count), Rows.of(comparer.b, b, count)


def identical(comparer, a, b):
    return comparer.identical_by_row(*rows_of(comparer, a, b))[0]


def differences(comparer, a, b):
    return comparer.differences_by_row(*rows_of(comparer, a, b))[0]


def factors(comparer, a, b):
    return comparer.factors_by_row(*rows_of(comparer, a, b))[0]


def is_cast(comparer, a, b, side, via):
    return comparer.is_cast_by_row(*rows_of(comparer, a, b), side, via)[0]


def both(call):
    with mock.patch.object(kernels, "native", None):
        twin = call()
    return call(), twin


@needs_c
@settings(max_examples=300)
@given(operands(), st.sampled_from([(0, 0), (1e-2, 0), (0, 1e-3)]))
def test_differences(case, tolerance):
    dtypes, (a, b) = case
    comparer = Comparer(*dtypes, *tolerance)
    compiled, twin = both(lambda: differences(comparer, a, b))
    assert astuple(compiled)[:5] == astuple(twin)[:5]
    if dtypes[0] == dtypes[1] and dtypes[0].name in ("float32", "bfloat16"):
        assert compiled.bit_balance == twin.bit_balance
    for name in ("max_abs", "l1", "dd", "aa", "bb"):
        assert getattr(compiled, name) == pytest.approx(getattr(twin, name), rel=1e-5, abs=0)
    assert compiled.ab == pytest.approx(twin.ab, abs=1e-5 * (twin.aa * twin.bb) ** 0.5)
    assert compiled.excess == pytest.approx(twin.excess, abs=1e-5 * twin.max_abs)
    assert both(lambda: identical(comparer, a, b)) == (dtypes[0] == dtypes[1] and a.tobytes() == b.tobytes(),) * 2


@needs_c
@settings(max_examples=200)
@given(operands(), st.sampled_from([*TYPES, "float8_e5m2"]), st.integers(0, 1))
def test_casts(case, via, side):
    dtypes, (a, b) = case
    compiled, twin = both(lambda: is_cast(Comparer(*dtypes), a, b, side, DTYPES[via]))
    assert compiled == twin


@given(operands(), st.sampled_from([1, 3, 15]))
def test_rows_get_the_answers_that_each_gets_alone(case, rows):
    dtypes, arrays = case
    rows = min(rows, len(arrays[0]))
    a, b = (items[: len(items) // rows * rows].reshape(rows, -1) for items in arrays)
    comparer, cast = Comparer(*dtypes), (1, DTYPES["bfloat16"])
    stacks, pairs = rows_of(comparer, a, b, rows), list(zip(a, b, strict=True))
    assert comparer.identical_by_row(*stacks) == [identical(comparer, x, y) for x, y in pairs]
    assert comparer.factors_by_row(*stacks) == [factors(comparer, x, y) for x, y in pairs]
    assert comparer.is_cast_by_row(*stacks, *cast) == [is_cast(comparer, x, y, *cast) for x, y in pairs]
    for together, x, y in zip(comparer.differences_by_row(*stacks), a, b, strict=True):
        assert astuple(together)[:11] == pytest.approx(astuple(differences(comparer, x, y))[:11], rel=1e-3)


@needs_c
@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("factor", [8, -0.3, 1 / 3])
def test_factors(name, factor):
    a = stored(np.append(np.random.default_rng(0).standard_normal(2500), 0), name, 1)
    b = stored(numbers(DTYPES[name], a).astype("f8") * factor, name, 3)
    comparer = Comparer(DTYPES[name], DTYPES[name])
    for low, high in both(lambda: factors(comparer, a, b)):
        assert low <= factor <= high < low + abs(factor) / 50
    for low, high in both(lambda: factors(comparer, a, np.append(b[:-1], b[0]))):
        assert low > high


@pytest.mark.parametrize("name", ["bfloat16", "float16", *FLOAT8])
def test_every_bit_pattern_reads_as_ml_dtypes_has_it(name):
    dtype = DTYPES[name]
    items = np.arange(256**dtype.itemsize).astype(dtype.bits)
    np.testing.assert_array_equal(
        numbers(dtype, items), items.view(TYPES.get(name) or getattr(ml_dtypes, name)).astype("f4")
    )


@pytest.mark.parametrize("name", ["bfloat16", "float16", *FLOAT8[:4]])
def test_rounding_is_that_of_ml_dtypes(name):
    dtype = DTYPES[name]
    # Every tie of the narrow type is among these.
    values = (np.arange(0x7F80 << 4, dtype="u4") << 12).view("f4")
    values = values[values <= float_limits(dtype)[1]]
    items = stored(values, name)
    np.testing.assert_array_equal(rounded(values.astype("f8"), dtype), numbers(dtype, items))
    assert both(lambda: is_cast(Comparer(DTYPES["float32"], dtype), values.view("u4"), items, 1, dtype)) == (True, True)


def test_every_float16_widens_to_its_own_value():
    halves = np.arange(1 << 16, dtype="u2")
    singles = halves.view("f2").astype("f4").view("u4")
    comparer = Comparer(DTYPES["float16"], DTYPES["float32"])
    assert differences(comparer, halves, singles).mismatched == 0
    # Nor do two of them become one, as NaNs might.
    assert differences(Comparer(DTYPES["float16"], DTYPES["float16"]), halves, halves ^ 1).mismatched == 1 << 16
