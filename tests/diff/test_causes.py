"""Each cause is named when it holds for the whole tensor, and not when one element contradicts it."""

import pytest
import torch

import samerun
from tests.diff.states import edited, flipped, keywords, model, randn
from tests.sharding import evenly, save_sharded
from tests.support import causes

pytestmark = pytest.mark.usefixtures("either_kernel")

W = randn(64, 48)
HALF = W.bfloat16()
CUBE = randn(6, 10, 12)
NORM = torch.full([64], 1.3)
ALL = slice(None)


def blocks(tensor, order, axis=0):
    return torch.cat([tensor.chunk(len(order), axis)[i] for i in order], axis)


PLANTED = {
    "bfloat16": (W, HALF, "cast", "B is A rounded to bfloat16"),
    "float16": (W, W.half(), "cast", "B is A rounded to float16"),
    "float8": (HALF, HALF.to(torch.float8_e4m3fn), "cast", "B is A rounded to float8_e4m3fn"),
    "float32": (W.double() / 3, (W.double() / 3).float(), "cast", "B is A rounded to float32"),
    "cast, reversed": (HALF, W, "cast", "A is B rounded to bfloat16"),
    "cast and back": (W, HALF.float(), "cast", "B is A rounded to bfloat16, then stored as float32"),
    "cast overflow": (W * 1e5, (W * 1e5).half(), "cast", "overflowed"),
    "times 8": (W, W * 8, "scaled", "B is 8 times A"),
    "times 3 in bfloat16": (HALF, HALF * 3, "scaled", "B is 3 times A"),
    "1% in bfloat16": (HALF, HALF * 1.01, "scaled", "B is 1.01 times A"),
    "a third": (W, W / 3, "scaled", "B is 1/3 times A"),
    "negated": (W, -W, "scaled", "B is -1 times A"),
    "decayed": (W, W * 0.999, "scaled", "B is 0.999 times A"),
    "zero rows": (W, edited(W, slice(16, 32), 0), "zeroed", "B's rows 16-31 are zero"),
    "zero rows in A": (edited(W, slice(16, 32), 0), W, "zeroed", "A's rows 16-31 are zero"),
    "zero columns": (W, edited(W, (ALL, slice(24, 48)), 0), "zeroed", "B's columns 24-47 are zero"),
    "two zero runs": (W, edited(W, [3, 4, 40], 0), "zeroed", "B's rows 3-4, 40 are zero"),
    "one zero": (W, edited(W, (3, 5), 0), "zeroed", "B's element [3, 5] is zero"),
    "zero box": (W, edited(W, (slice(8, 16), slice(4, 6)), 0), "zeroed", "B's [8:16, 4:6] is zero"),
    "zero page": (W, edited(W.flatten(), slice(100, 1124), 0).view(64, 48), "zeroed", "run of 1,024 zeros"),
    "pruned": (W, W * (W.abs() > 0.5), "zeroed", "scattered"),
    "all zero": (W, torch.zeros_like(W), "zeroed", "B is all zero"),
    "flip": (W, flipped(W, (17, 9), 22), "bitflip", "one flipped bit at [17, 9]"),
    "lowest flip": (HALF, flipped(HALF, (63, 47), 0), "bitflip", "one flipped bit at [63, 47]"),
    "two flips": (W, flipped(flipped(W, (1, 2), 21), (3, 4), 20), "bitflip", "2 flipped bits, at [1, 2], [3, 4]"),
    "flip to NaN": (NORM, flipped(NORM, 3, 30), "bitflip", "one flipped bit at [3]: bit 30, 1.3 in A and nan in B"),
    "bfloat16 flip to NaN": (NORM.bfloat16(), flipped(NORM.bfloat16(), 3, 14), "bitflip", "one flipped bit at [3]"),
    "one bit from infinity": (torch.ones(64), edited(torch.ones(64), 3, torch.inf), "nonfinite", "1 infinite element"),
    "one bit from NaN": (edited(NORM, 3, 1.5), edited(NORM, 3, torch.nan), "nonfinite", "1 NaN element"),
    "integer flip": (torch.arange(64), flipped(torch.arange(64), 5, 40), "bitflip", "one flipped bit at [5]"),
    "NaN": (W, edited(W, (2, 3), torch.nan), "nonfinite", "B has 1 NaN element where A is finite, at [2, 3]"),
    "infinities": (edited(W, 5, torch.inf), W, "nonfinite", "A has 48 infinite elements"),
    "row blocks": (W, blocks(W, (0, 2, 1, 3)), "permuted", "B is A with its 4 row blocks in the order 0 2 1 3"),
    "column blocks": (HALF, blocks(HALF, (2, 0, 1), 1), "permuted", "its 3 column blocks in the order 2 0 1"),
    "bias blocks": (HALF.flatten(), blocks(HALF.flatten(), (1, 0)), "permuted", "its 2 blocks in the order 1 0"),
    "uneven blocks": (W, W.roll(13, 0), "permuted", "its rows in the order 51-63, 0-50"),
    "middle axis": (CUBE, blocks(CUBE, (1, 0), 1), "permuted", "2 axis-1 slice blocks in the order 1 0"),
    "interleaved": (W, W.view(2, 32, 48).transpose(0, 1).reshape(64, 48), "permuted", "order 0 32 1 33"),
    "column-major": (W, W.T.reshape(64, 48), "permuted", "in another order"),
    "transposed": (W, W.T, "transposed", "B is A transposed"),
    "square transposed": (W[:48], W[:48].T, "transposed", "B is A transposed"),
    "axes": (CUBE, CUBE.permute(2, 0, 1), "transposed", "its axes in the order 2 0 1"),
    "last bits": (W, W / 3 * 3 * (1 + (W > 0) * 2.0**-22), "rounding", "only the last bits differ"),
    "signs of zeros": (torch.zeros(64), -torch.zeros(64), "rounding", "signs of zeros"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_named_and_its_twin_passes(name):
    a, b, cause, wording = PLANTED[name]
    report = samerun.diff({"w": a}, {"w": b})
    assert (report.verdict, causes(report), report.findings[0].keys) == ("fail", [cause], ["w"])
    assert wording in report.findings[0].message
    assert samerun.diff({"w": b}, {"w": b.clone()}).verdict == "pass"


@pytest.mark.parametrize("name", [name for name, case in PLANTED.items() if case[2] != "nonfinite"])
def test_one_element_against_it_withdraws_a_cause(name):
    a, b, cause, _ = PLANTED[name]
    spoilt = b.contiguous().clone()
    spoilt.view(-1)[-2] = 100
    report = samerun.diff({"w": a}, {"w": spoilt})
    assert report.verdict == "fail"
    assert cause not in causes(report)


@pytest.mark.parametrize("name", ["bfloat16", "times 8", "zero rows", "zero page", "flip", "row blocks", "transposed"])
def test_causes_hold_across_work_units(name, small_units):
    test_a_planted_fault_is_named_and_its_twin_passes(name)
    test_one_element_against_it_withdraws_a_cause(name)


def test_a_cause_is_withdrawn_by_a_slab_that_did_not_change(small_units):
    for b in (edited(W, slice(32), W[:32] * 8), edited(W, slice(32), HALF[:32].float())):
        assert causes(samerun.diff({"w": W}, {"w": b})) == ["changed"]


@pytest.mark.parametrize(
    ("a", "b", "cause", "wording"),
    [
        (W, W + 0.01 * randn(64, 48, seed=1), "changed", "3,072 of 3,072 elements differ"),
        (W, edited(W, (3, 4), 0.7), "changed", "one element differs, at [3, 4]"),
        (torch.tensor(1001.0), torch.tensor(1000.0), "changed", "1001.0 in A and 1000.0 in B"),
        (torch.tensor(4), torch.tensor(5), "changed", "4 in A and 5 in B"),
        (torch.tensor([2**60]), torch.tensor([2**60 + 1]), "changed", str(2**60 + 1)),
        (torch.ones(64), 1 + 1e-4 * randn(64), "changed", "elements differ"),
        (HALF, HALF.float(), "dtype", "bfloat16 in A and float32 in B, with the same values"),
        (torch.arange(4), torch.arange(4).int(), "dtype", "int64 in A and int32 in B"),
        (torch.zeros(0), torch.zeros(0).half(), "dtype", "float32 in A and float16 in B"),
        (W, W.reshape(48, 64), "shape", "the same elements in the same order"),
        (W, W[:60], "shape", "the part that both have, [0:60, 0:48], is equal"),
        (torch.tensor(1.0), torch.ones(1), "shape", "[] in A and [1] in B"),
        (torch.zeros(0, 3), torch.zeros(3, 0), "shape", "[0, 3] in A and [3, 0] in B"),
    ],
)
def test_other_differences(a, b, cause, wording):
    report = samerun.diff({"w": a}, {"w": b})
    assert (report.verdict, causes(report)) == ("fail", [cause])
    assert wording in report.findings[0].message


def test_a_whole_model_cast_is_one_finding():
    a = model()
    (finding,) = samerun.diff(a, {key: tensor.bfloat16() for key, tensor in a.items()}).findings
    assert (finding.message, finding.keys) == ("In 10 tensors, B is A rounded to bfloat16.", list(a))


def test_training_after_a_cast_is_two_causes():
    assert causes(samerun.diff({"w": W}, {"w": (W + 0.1 * randn(64, 48, seed=1)).bfloat16()})) == ["dtype", "changed"]


def test_layers_that_changed_places():
    a = model()
    swap = {"layers.1": "layers.2", "layers.2": "layers.1"}
    b = {key: a[swap.get(key[:8], key[:8]) + key[8:]] for key in a}
    (finding,) = samerun.diff(a, b).findings
    assert finding.cause == "swapped"
    assert "B's layers.1 is A's layers.2 (2 tensors)" in finding.message
    assert samerun.diff(a, b, rename=["layers.1=layers.2", "layers.2=layers.1"])


@pytest.mark.parametrize("other", [torch.zeros(64), torch.ones(64), (1 + 2e-7 * randn(64, seed=1))])
def test_a_swap_with_a_constant_or_a_near_twin(other):
    x = 1 + 2e-7 * randn(64) if other.std() else randn(64)
    (finding,) = samerun.diff({"x": x, "y": other}, {"x": other, "y": x}).findings
    assert (finding.cause, finding.keys) == ("swapped", ["x", "y"])


def test_half_a_swap_is_not_a_whole_one():
    report = samerun.diff({"x": W, "y": torch.ones(64, 48)}, {"x": torch.zeros(64, 48), "y": W})
    assert [(finding.cause, finding.keys) for finding in report.findings] == [("zeroed", ["x"]), ("swapped", ["y"])]


def test_a_copy_of_another_tensor_must_be_whole():
    x, y = randn(200, 100), randn(200, 100, seed=1)
    assert causes(samerun.diff({"x": x, "y": y}, {"x": y, "y": y})) == ["swapped"]
    assert causes(samerun.diff({"x": x, "y": y}, {"x": edited(y, (199, 99), 7), "y": y})) == ["changed"]


@pytest.mark.parametrize(
    ("axis", "index", "where"), [(0, slice(32, 64), "rows 32-63"), (1, (ALL, slice(24, 48)), "col")]
)
def test_a_zero_shard_is_named_by_its_file(tmp_path, axis, index, where):
    path = save_sharded({"w": edited(W, index, 0)}, tmp_path / "b", evenly(axis, 2))
    (finding,) = samerun.diff({"w": W}, path).findings
    assert where in finding.message
    assert "are zero: the shard in __1_0.distcp" in finding.message
    assert finding.file == str(path / "__1_0.distcp")


@pytest.mark.parametrize("name", ["last bits", "signs of zeros"])
def test_the_fix_for_rounding_accepts_it(name):
    a, b = ({"w": tensor} for tensor in PLANTED[name][:2])
    assert samerun.diff(a, b, **keywords(samerun.diff(a, b).findings[0].fix))


def test_the_same_bits_in_another_type_are_other_numbers():
    assert causes(samerun.diff({"w": HALF}, {"w": HALF.view(torch.float16)}, rtol=0.01)) == ["dtype", "changed"]


@pytest.mark.parametrize("types", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)], ids=str)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("cause", "move"), [("transposed", torch.t), ("permuted", lambda x: x.roll(3, 0))])
def test_a_cast_is_named_with_a_reordering(types, reverse, cause, move):
    a = (1e-4 * torch.randn(16, 16, generator=torch.Generator().manual_seed(0))).to(types[0])
    b = move(a).to(types[1]).contiguous()
    (finding,) = samerun.diff(*[{"w": a}, {"w": b}][:: -1 if reverse else 1]).findings
    assert (finding.cause, "cast from" in finding.message) == (cause, True)
    b.view(torch.int16)[3, 4] += 1
    assert cause not in [finding.cause for finding in samerun.diff({"w": a}, {"w": b}).findings]
