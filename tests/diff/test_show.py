import hashlib

import pytest
import torch

import samerun
from samerun.render import terminal
from tests.diff.states import edited, model, randn
from tests.sharding import evenly, save_sharded


def test_layers_are_folded(tmp_path):
    torch.save({**model(layers=32), "step": 7}, tmp_path / "model.pt")
    report = samerun.show(tmp_path / "model.pt")
    text = terminal.render(report)
    assert (report.verdict, len(report.tensors), report.values[0]["value"]) == ("pass", 97, 7)
    assert "layers.{0..31}.up.weight" in text
    assert len(text.splitlines()) < 20
    assert "layers.17.up.weight" in terminal.render(report, verbose=True)


def test_layers_of_another_shape_are_not_folded_in():
    text = terminal.render(samerun.show({f"layers.{i}.w": torch.ones(3 if i == 2 else 2) for i in range(5)}))
    assert "layers.{0..1,3..4}.w" in text
    assert "layers.2.w" in text


@pytest.mark.parametrize("axis", [0, 1])
def test_sha256_is_of_the_whole_tensor(tmp_path, small_units, axis):
    state = {"w": randn(70, 50), "b": randn(9)}
    report = samerun.show(save_sharded(state, tmp_path / "dcp", evenly(axis, 3)), sha256=True)
    expected = {key: hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for key, tensor in state.items()}
    assert {tensor["key"]: tensor["sha256"] for tensor in report.tensors} == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2, torch.float64])
def test_stats(dtype, small_units):
    w = randn(40, 50)
    state = {
        "mixed": w,
        "positive": w.abs() + 1,
        "negative": -w.abs() - 1,
        "nan": edited(edited(w, (39, 49), -torch.nan), (0, 1), torch.nan),
        "inf": edited(w, 3, -torch.inf),
        "zero": w * 0,
    }
    state = {key: tensor.to(dtype) for key, tensor in state.items()}
    report = samerun.show(state, stats=True)
    for found in report.tensors:
        values = state[found["key"]].double()
        finite = values[values.isfinite()]
        assert (found["min"], found["max"]) == (finite.min(), finite.max())
        assert (found["nan"], found["inf"]) == (values.isnan().sum(), values.isinf().sum())
    assert [finding.keys for finding in report.findings] == [["nan"], ["inf"], ["zero"]]
    assert "2 NaN" in terminal.render(report)


def test_stats_of_other_types():
    state = {"i": torch.tensor([-3, 2**62]), "c": torch.tensor([1 + 2j, torch.nan]), "e": torch.zeros(0)}
    report = samerun.show(state, stats=True)
    assert [(t["min"], t["max"], t["nan"]) for t in report.tensors] == [(-3, 2**62, 0), (0, 2, 1), (None, None, 0)]


def test_a_missing_shard_is_inconclusive(tmp_path):
    path = save_sharded(model(), tmp_path / "dcp", evenly(0, 2))
    (path / "__1_0.distcp").unlink()
    for options in ({}, {"sha256": True}, {"stats": True}, {"fingerprint": True}):
        report = samerun.show(path, **options)
        assert report.verdict == "inconclusive"
        assert "__1_0.distcp" in report.summary
