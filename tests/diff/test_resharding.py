import itertools
import tempfile
from pathlib import Path

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import samerun
from tests.diff.states import flipped, randn
from tests.sharding import evenly, save_sharded


@st.composite
def cases(draw):
    shape = draw(st.lists(st.integers(1, 24), min_size=1, max_size=3))
    cuts = [[draw(st.lists(st.integers(0, size), max_size=2)) for size in shape] for _ in "ab"]
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int8]))
    index = tuple(draw(st.integers(0, size - 1)) for size in shape)
    return (randn(*shape) * 30).to(dtype), cuts, index, draw(st.integers(0, 6))


@given(cases())
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_resharding_is_equal_and_any_changed_element_is_found(small_units, case):
    tensor, (cuts_a, cuts_b), index, bit = case
    with tempfile.TemporaryDirectory() as folder:
        a = save_sharded({"w": tensor}, Path(folder, "a"), lambda *_: cuts_a)
        b = save_sharded({"w": tensor}, Path(folder, "b"), lambda *_: cuts_b)
        bad = save_sharded({"w": flipped(tensor, index, bit)}, Path(folder, "bad"), lambda *_: cuts_b)
        assert samerun.diff(a, b).verdict == "pass"
        report = samerun.diff(a, bad)
    assert (report.verdict, report.tensors[0]["mismatched"]) == ("fail", 1)
    if report.findings[0].cause == "bitflip":
        assert str(list(index)) in report.findings[0].message


def test_any_format_against_any_other(tmp_path):
    state = {"w": randn(1500, 700), "b": randn(33, dtype=torch.bfloat16)}
    torch.save(state, tmp_path / "zip.pt")
    torch.save({**state, "w": state["w"].T.contiguous().T}, tmp_path / "strided.pt")
    torch.save(state, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    save_file(state, tmp_path / "model.safetensors")
    save_sharded(state, tmp_path / "rows", evenly(0, 3))
    save_sharded(state, tmp_path / "columns", evenly(1, 4))
    for a, b in itertools.combinations([state, *tmp_path.iterdir()], 2):
        assert samerun.diff(a, b).verdict == "pass"
    changed = {**state, "w": flipped(state["w"], (1499, 699), 3)}
    for path in tmp_path.iterdir():
        assert "one flipped bit at [1499, 699]" in samerun.diff(path, changed).findings[0].message
