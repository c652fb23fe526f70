import numpy as np
import pytest
import torch

from samerun.probe import digest
from samerun.probe.torch import tensor_summary
from samerun.runs import inventory
from samerun.traces import summaries as reading

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool, torch.float8_e4m3fn]


def text(tensor, **options):
    made = tensor_summary.summarise(tensor, **options)
    tensor_summary.settle()
    return str(made)


def noise(count, dtype):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count)) * 9
    return values > 0 if dtype == torch.bool else values.abs().to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("count", [1, 3, 2047, 4096, 4099, 150_001])
def test_compiled_code_torch_and_numpy_agree(count, dtype, monkeypatch):
    assert digest.compiled, "build the C extensions first"
    tensor = noise(count + 1, dtype)[1:]  # so that it starts off a word's boundary
    compiled, without_norm = text(tensor, norm=True), text(tensor)
    monkeypatch.setattr(digest, "compiled", None)
    assert (text(tensor, norm=True), text(tensor)) == (compiled, without_norm)
    assert inventory.digest(np.array(tensor.view(torch.uint8).tolist(), np.uint8)) == reading.digest(compiled)


def test_order_and_pairs_of_sign_flips_count():
    base = noise(9000, torch.float32)
    variants = [base, base.flip(0), base.roll(4096), torch.zeros(9000), torch.zeros(9002)]
    for first in range(60):
        for second in (first + 1, first + 2, first + 4096):
            variants += [flipped := base.clone(), swapped := base.clone()]
            flipped[[first, second]] *= -1
            swapped[[first, second]] = base[[second, first]]
    assert len({reading.digest(text(variant)) for variant in variants}) == len(variants)


def test_a_view_is_read_in_its_own_order_and_left_resizable():
    matrix = noise(12, torch.float32).view(3, 4)
    assert text(matrix.T) == text(matrix.T.contiguous()) != text(matrix)
    matrix.untyped_storage().resize_(0)
    assert tensor_summary.summarise(matrix) is None


def test_distance_tells_rounding_from_a_change():
    base = noise(500, torch.float32)

    def gap(other):
        return reading.distance({"x": text(base, norm=True)}, {"x": text(other, norm=True)})

    assert gap(base) == 0
    assert gap(base.nextafter(base + 1)) < 1e-6
    assert gap(base * 1.01) == pytest.approx(0.01, rel=0.05)
    assert gap(base.roll(1)) > 0.1
    assert gap(base * float("nan")) == float("inf")
