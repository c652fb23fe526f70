import math
import re

import pytest
import torch

import samerun
from samerun.render import terminal
from tests.diff.states import edited, randn
from tests.support import causes

pytestmark = pytest.mark.usefixtures("either_kernel")

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2]


def reference(a, b):
    wide = torch.complex128 if a.is_complex() else torch.float64
    a, b = a.to(wide).flatten(), b.to(wide).flatten()
    d = (a - b).abs()
    return {
        "mismatched": int((a != b).sum()),
        "max_abs": float(d.max()),
        "l1": float(d.sum()),
        "l2": float(d.norm()),
        "rel_l2": float(d.norm() / a.norm()),
        "cosine": float(torch.vdot(a, b).real / a.norm() / b.norm()),
    }


def assert_statistics(a, b):
    (found,) = samerun.diff({"w": a}, {"w": b}).tensors
    expected = reference(a, b)
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize("dtype_a", FLOATS)
@pytest.mark.parametrize("dtype_b", FLOATS)
def test_every_pair_of_float_types(dtype_a, dtype_b):
    a = randn(301, 67)
    assert_statistics(a.to(dtype_a), (a + 0.3 * randn(301, 67, seed=1)).to(dtype_b))


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e20, 1e37])
def test_values_whose_squares_leave_float32(scale):
    assert_statistics(randn(5000) * scale, (randn(5000) + randn(5000, seed=1)) * scale)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64, torch.bool, torch.complex64])
def test_other_types(dtype):
    assert_statistics((randn(500).abs() * 30).int().to(dtype), (randn(500, seed=1).abs() * 30).int().to(dtype))


def test_equal_parts_count_toward_the_norms(small_units):
    a = randn(100, 100)
    assert_statistics(a, edited(a, (57, 3), 40))


@pytest.mark.parametrize("order", [0, 0.5, 1, 3, 200, math.inf])
def test_a_norm_of_any_order(order, small_units):
    a = randn(50, 100)
    b = edited(a, slice(10, 30), 1e-3 * randn(20, 100, seed=1) + a[10:30])
    d = (a.double() - b.double()).flatten()
    scale = float(d.abs().max()) if order else 1
    expected = scale * float(torch.linalg.vector_norm(d / scale, order))
    assert samerun.diff({"w": a}, {"w": b}, norm=order).tensors[0]["norm"] == pytest.approx(expected, rel=1e-6)


def test_a_nan_is_never_averaged_away():
    a = randn(100)
    found = samerun.diff({"w": a}, {"w": edited(a, 3, torch.nan)}, rtol=1, atol=100).to_dict()["tensors"][0]
    assert (found["mismatched"], found["max_abs"], found["l2"]) == (1, "nan", "nan")


def test_the_same_nans_and_infinities_are_equal():
    a = torch.tensor([torch.nan, torch.inf, -torch.inf, 1.0])
    assert samerun.diff({"w": a}, {"w": a.clone()})
    assert samerun.diff({"w": a}, {"w": edited(a, 3, 1.001)}, rtol=0.01)
    assert not samerun.diff({"w": a}, {"w": edited(a, 1, -torch.inf)}, rtol=0.01)


@pytest.mark.parametrize(("rtol", "atol"), [(1e-3, 0), (0, 1e-3), (1e-3, 1e-4)])
def test_tolerances_agree_with_torch(rtol, atol):
    a = randn(4000)
    b = a + 1e-3 * randn(4000, seed=1)
    expected = int((~torch.isclose(a.double(), b.double(), rtol=rtol, atol=atol)).sum())
    assert samerun.diff({"w": a}, {"w": b}, rtol=rtol, atol=atol).tensors[0]["mismatched"] == expected
    assert samerun.diff({"w": a}, {"w": b}, atol=0.01)


def test_a_cast_within_the_tolerance_passes_with_a_warning():
    a = randn(100)
    report = samerun.diff({"w": a}, {"w": a.bfloat16()}, rtol=1e-2)
    assert (report.verdict, causes(report), report.tensors) == ("pass", ["dtype"], [])
    assert causes(samerun.diff({"w": a}, {"w": a.bfloat16()}, rtol=1e-4)) == ["cast"]
    assert samerun.diff({"w": torch.ones(3)}, {"w": torch.ones(3).int()}, rtol=1e-2).verdict == "fail"


@pytest.mark.parametrize("shape", [(5000,), (97, 130), (7, 11, 13), ()])
def test_a_map_counts_each_mismatch_in_its_cell(shape, small_units):
    a = randn(*shape)
    wrong = randn(*shape, seed=1) > (1 if shape else -9)
    found = samerun.diff({"w": a}, {"w": a + wrong}, maps=True).tensors[0]["map"]
    matrix = wrong.reshape(shape[0] if len(shape) > 1 else 1, -1)
    bands = matrix.split(found["row_step"])
    assert found["counts"] == [[int(cell.sum()) for cell in band.split(found["column_step"], 1)] for band in bands]


def test_the_tensors_that_differ_most_get_the_maps():
    a = {f"w{i}": randn(16, seed=i) for i in range(210)}
    b = {**{key: tensor + 1e-3 for key, tensor in a.items()}, "w209": torch.zeros(16)}
    mapped = [tensor["key"] for tensor in samerun.diff(a, b, maps=True).tensors if "map" in tensor]
    assert (len(mapped), mapped[-1]) == (200, "w209")


def test_a_map_gives_the_size_of_the_change_in_each_cell():
    a = randn(96, 96)
    change = torch.arange(48.0).repeat_interleave(2)[:, None]
    found = samerun.diff({"w": a}, {"w": a + change}, maps=True).tensors[0]["map"]
    assert found["rms"] == [[row] * 48 for row in range(48)]


def test_totals_by_layer():
    a = {f"h.{i}.{name}": randn(8, seed=i).double() * len(name) for i in range(12) for name in ("ln_1.bias", "w")}
    b = {key: tensor + int(key.split(".")[1]) for key, tensor in a.items()}
    frozen = {"h.3.frozen": randn(8), "head.weight": randn(8)}
    report = samerun.diff(a | frozen, b | frozen)

    def distance(start):
        x, y = (torch.cat([side[key] for key in a if key.startswith(start) and key[2] != "0"]) for side in (a, b))
        return pytest.approx(float((x - y).norm() / x.norm()))

    assert [layer["layer"] for layer in report.layers] == [f"h.{i}" for i in range(1, 12)]
    third = {"layer": "h.3", "tensors": 3, "differing": 2, "max_abs": 3, "l2": 12, "rel_l2": distance("h.3.")}
    assert report.layers[2] == pytest.approx(third)
    assert (report.total["tensors"], report.total["differing"], report.total["rel_l2"]) == (26, 22, distance("h"))
    assert re.search(r"h\.3 +2 of 3 +3 +12 ", terminal.render(report))


def test_a_count_of_steps_does_not_outweigh_the_moments():
    a = {"state.0.step": torch.tensor(8.0), "state.0.exp_avg": randn(64) / 100, "state.1.step": torch.tensor(8.0)}
    b = {key: tensor * (1.25 if key.endswith("step") else 1.5) for key, tensor in a.items()}
    assert [layer["rel_l2"] for layer in samerun.diff(a, b).layers] == pytest.approx([0.5, 0.25])
