"""Small tensors are read in stacks, small pieces in batches and strided tensors in tiles. None changes an answer."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import samerun
from tests.diff.states import edited, flipped, randn
from tests.diff.test_causes import PLANTED
from tests.sharding import evenly, save_sharded

pytestmark = pytest.mark.usefixtures("either_kernel")


def approximately(record):
    figures = {name: value for name, value in record.items() if isinstance(value, float)}
    return record | {name: pytest.approx(value, rel=1e-4, nan_ok=True) for name, value in figures.items()}


def test_a_tensor_among_its_like_gets_the_answer_that_it_gets_alone():
    # The causes that are left out give way to `swapped`, should one case's B be another's A.
    cases = {name: (a, b) for name, (a, b, cause, _) in PLANTED.items() if cause not in ("zeroed", "rounding")}
    cases |= {f"same {i}": (randn(64, 48, seed=i), randn(64, 48, seed=i)) for i in range(10, 14)}
    cases |= {f"trained {i}": (randn(64, 48, seed=i), randn(64, 48, seed=i + 10)) for i in range(20, 24)}
    cases |= {f"pruned {i}": (randn(64, 48, seed=i), edited(randn(64, 48, seed=i), i, 0)) for i in range(40, 44)}
    a, b = ({name: pair[side] for name, pair in cases.items()} for side in (0, 1))
    together = samerun.diff(a, b, norm=3)
    assert together.equal == [name for name in cases if name.startswith("same")]
    for record in together.tensors:
        name = record["key"]
        assert samerun.diff({name: a[name]}, {name: b[name]}, norm=3).tensors == [approximately(record)]


@pytest.mark.parametrize("cuts", [evenly(0, 12), evenly(1, 12), lambda *_: [[6, 12, 18], [9, 18, 27]]])
@pytest.mark.parametrize("sized", ["whole", "cut into slabs"])
def test_every_small_piece_lands_in_its_place(tmp_path, request, cuts, sized):
    if sized != "whole":
        request.getfixturevalue("small_units")
    state = {f"w{i}": randn(24, 36, seed=i) for i in range(3)}
    sharded = save_sharded(state, tmp_path / "b", cuts)
    assert samerun.diff(state, sharded).verdict == "pass"
    [finding] = samerun.diff({**state, "w1": flipped(state["w1"], (13, 29), 4)}, sharded).findings
    assert finding.keys == ["w1"] and "one flipped bit at [13, 29]" in finding.message


@pytest.mark.parametrize("which", [0, 3])
@pytest.mark.parametrize("where", [b"data.pkl", b"PK\x01\x02"])
def test_a_damaged_frame_among_sound_ones_is_found_and_named(tmp_path, which, where):
    state = {f"w{i}": randn(16, 4, seed=i) for i in range(6)}
    sharded = save_sharded(state, tmp_path / "b", evenly(0, 2))
    [tensor] = [tensor for tensor in samerun.open_checkpoint(sharded).tensors if tensor.key == f"w{which}"]
    path, offset = sharded / tensor.pieces[0].file, tensor.pieces[0].offset
    data = bytearray(path.read_bytes())
    data[data.index(where, offset)] ^= 1
    path.write_bytes(data)
    report = samerun.diff(state, sharded)
    assert (report.verdict, report.findings[0].keys, len(report.equal)) == ("inconclusive", [tensor.key], 5)
    assert report.findings[0].file == str(path)


def test_a_cut_file_spoils_only_the_tensors_that_it_lost(tmp_path):
    state = {f"w{i}": randn(16, seed=i) for i in range(8)}
    (tmp_path / "b").mkdir()
    save_file(state, path := tmp_path / "b/model.safetensors")
    path.write_bytes(path.read_bytes()[:-70])
    report = samerun.diff(state, tmp_path / "b")
    assert (report.verdict, report.findings[0].keys, len(report.equal)) == ("inconclusive", ["w6", "w7"], 6)


def stored_in_order(tensor, axes):
    return tensor.permute(axes).contiguous().permute(tuple(np.argsort(axes)))


@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize("name", ["times 8", "zero page", "two flips", "NaN", "bfloat16", "middle axis", "last bits"])
def test_strided_tensors_get_the_answers_of_plain_ones(small_units, name, both):
    a, b = PLANTED[name][:2]
    backwards = list(reversed(range(a.ndim)))
    plain = samerun.diff({"w": a}, {"w": b}, maps=True).tensors
    strided_a = stored_in_order(a, backwards) if both else a
    [strided] = samerun.diff({"w": strided_a}, {"w": stored_in_order(b, backwards)}, maps=True).tensors
    assert strided.pop("map")["counts"] == plain[0].pop("map")["counts"]
    assert plain == [approximately(strided)]
    assert samerun.diff({"w": b}, {"w": stored_in_order(b, backwards)}).verdict == "pass"


def test_the_first_mismatch_is_the_first_in_c_order_whichever_tile_holds_it(small_units):
    a = randn(64, 48)
    b = edited(edited(a, (9, 1), 7), (2, 47), 7)
    [finding] = samerun.diff({"w": a}, {"w": stored_in_order(b, [1, 0])}).findings
    assert "2 of 3,072 elements differ, the first at [2, 47]" in finding.message


def test_large_strided_tensors_that_changed_places_are_found():
    x, y = torch.arange(1200 * 1000.0).view(1200, 1000), torch.arange(1200 * 1000.0).view(1200, 1000) ** 0.5
    [finding] = samerun.diff({"x": x, "y": y}, {"x": stored_in_order(y, [1, 0]), "y": x}).findings
    assert (finding.cause, finding.keys) == ("swapped", ["x", "y"])
