"""A pass needs the weights to have been compared, under a pairing that mixes nothing up."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import samerun
from tests.diff.states import keywords, model, randn
from tests.support import causes

MODEL = model()


def test_placeholders_never_pass():
    placeholders = {key: torch.empty(0) for key in MODEL}
    for state in (placeholders, {**placeholders, "steps": torch.tensor(5), "scale": torch.ones(1)}):
        report = samerun.diff(state, state)
        assert (report.verdict, "hold no elements" in report.summary) == ("inconclusive", True)


def test_a_few_empty_tensors_are_no_obstacle():
    state = {**MODEL, "extra_state": torch.empty(0)}
    assert samerun.diff(state, state)


def folder_with(path, name, data):
    path.mkdir()
    save_file(MODEL, path / "adapter.safetensors")
    (path / name).write_bytes(data)
    return path


@pytest.mark.parametrize("name", ["model.engine", "weights.data-00000-of-00001", "README"])
def test_weights_in_an_unknown_format_rule_out_a_pass(tmp_path, name):
    first, second = (np.random.default_rng(seed).bytes(200_000) for seed in (0, 1))
    a, b = folder_with(tmp_path / "a", name, first), folder_with(tmp_path / "b", name, second)
    report = samerun.diff(a, b)
    assert (report.verdict, name in report.summary) == ("inconclusive", True)
    assert samerun.diff(a, b, ignore=name)
    assert samerun.diff(a, folder_with(tmp_path / "copy", name, first))


def test_small_notes_are_no_obstacle(tmp_path):
    assert samerun.diff(folder_with(tmp_path / "a", "README", b"one"), folder_with(tmp_path / "b", "README", b"two"))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_only_keeps_a_quantized_tensors_scale(tmp_path):
    def saved(scale, step):
        weight = torch.quantize_per_tensor(torch.arange(8.0) * scale, scale, 0, torch.qint8)
        torch.save({"weight": weight, "step": step}, tmp_path / f"{scale}-{step}.pt")
        return tmp_path / f"{scale}-{step}.pt"

    assert samerun.diff(saved(0.5, 1), saved(0.5, 2), tensors_only=True)
    assert samerun.diff(saved(0.5, 1), saved(2.0, 1), tensors_only=True).verdict == "fail"


def test_a_tolerance_does_not_excuse_blocks_that_were_not_compared(tmp_path):
    def saved(name, values, kind):
        writer = gguf.GGUFWriter(tmp_path / name, "llama")
        writer.add_tensor("weight", gguf.quantize(values.numpy(), kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return tmp_path / name

    kinds = gguf.GGMLQuantizationType
    a = saved("a.gguf", randn(4, 32), kinds.Q8_0)
    assert samerun.diff(a, saved("twin.gguf", randn(4, 32), kinds.Q8_0), rtol=0.01)
    for kind in (kinds.Q8_0, kinds.Q4_0, kinds.F32):
        assert samerun.diff(a, saved("b.gguf", randn(4, 32, seed=1), kind), rtol=0.01).verdict == "fail"


def converted(layer_of, role_of):
    """A model of three layers, and a copy under other names."""
    a, b = {}, {}
    for layer in range(3):
        for number, role in enumerate("qkv"):
            tensor = randn(8, 8, seed=3 * layer + number)
            a[f"model.layers.{layer}.{role}_proj.weight"] = tensor
            b[f"blk.{layer_of(layer)}.attn_{role_of(layer, role)}.weight"] = tensor
    return a, b


EXCHANGED = {"q": "k", "k": "q", "v": "v"}


@pytest.mark.parametrize(
    ("layer_of", "role_of"),
    [
        ([0, 2, 1].__getitem__, lambda layer, role: role),
        (int, lambda layer, role: EXCHANGED[role] if layer == 1 else role),
        (int, lambda layer, role: EXCHANGED[role]),
    ],
)
def test_a_pairing_that_crosses_layers_or_roles_is_never_suggested(layer_of, role_of):
    report = samerun.diff(*converted(layer_of, role_of))
    assert "swapped" in causes(report)
    assert not any("--rename" in (finding.fix or "") for finding in report.findings)


@pytest.mark.parametrize("layer_of", [int, lambda layer: 2 * layer + 1])
def test_a_pairing_that_keeps_the_order_is_suggested(layer_of):
    a, b = converted(layer_of, lambda layer, role: role)
    (finding,) = samerun.diff(a, b).findings
    assert finding.cause == "renamed"
    assert samerun.diff(a, b, **keywords(finding.fix))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("encoder.w decoder.w", "model.enc.w model.dec.w"),
        ("bn.running_mean bn.running_var", "bn.moving_mean bn.moving_variance"),
        ("a.wq a.wk a.wv", "b.query b.key b.value"),
        ("fc1.w fc2.w fc3.w", "net.0.w net.2.w net.4.w"),
        ("h.0.ln_1.w h.0.ln_2.w", "l.0.norm1.w l.0.norm2.w"),
    ],
)
def test_a_crossing_under_other_spellings_is_never_suggested(ours, theirs):
    tensors = np.random.default_rng(0).normal(size=(len(ours.split()), 8, 8))
    a = dict(zip(ours.split(), tensors, strict=True))
    assert causes(samerun.diff(a, dict(zip(theirs.split(), tensors, strict=True)))) == ["renamed"]
    report = samerun.diff(a, dict(zip(theirs.split(), np.roll(tensors, 1, axis=0), strict=True)))
    assert "swapped" in causes(report)
    assert not any("--rename" in (finding.fix or "") for finding in report.findings)
