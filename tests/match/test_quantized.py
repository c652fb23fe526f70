"""Quantized weights are held to what their format allows."""

import json

import numpy as np
import pytest

import samerun
from tests.match.models import as_gguf, configured, errors, llama, randn, write_gguf
from tests.support import ROOT

DATA = ROOT / "tests" / "data" / "quantized"
WRITERS = sorted({path.stem for path in DATA.glob("*.safetensors")} - {"source", "expected"})
SOURCE = samerun.open_checkpoint(DATA / "source.safetensors").read("fc.weight")
A = llama()
KEY = "blk.1.ffn_up.weight"


@pytest.mark.parametrize("writer", WRITERS)
def test_each_real_writer_passes_and_a_wrong_source_fails(writer):
    path = DATA / f"{writer}.safetensors"
    report = samerun.match({"renamed": SOURCE.T}, path)
    assert report, str(report)
    assert all(0 < entry["rel_l2"] < entry["allowed_rel_l2"] for entry in report.map if entry["sources"])
    other = SOURCE.copy()
    other[5] = np.roll(other[5], 1)
    for source in (other, SOURCE * 1.5):
        assert set(errors(samerun.match({"fc.weight": source}, path))) == {"quantization"}


def test_a_zero_point_that_is_off_by_one(tmp_path):
    (tmp_path / "model.safetensors").write_bytes((DATA / "gptq_4.safetensors").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"checkpoint_format": "gptq_v2"}}))
    report = samerun.match({"fc.weight": SOURCE}, tmp_path)
    assert (set(errors(report)), "zero point" in str(report)) == ({"quantization"}, True)


def double_one_scale(key, data):
    if key == KEY:
        data[7, :2].view("f2")[0] *= 2


def zero_one_block(key, data):
    if key == KEY:
        data[7, :2] = 0


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("fault", [double_one_scale, zero_one_block])
def test_one_wrong_block(tmp_path, kind, fault):
    assert samerun.match(configured(A), write_gguf(tmp_path / "good.gguf", as_gguf(A), kind))
    path = write_gguf(tmp_path / "bad.gguf", as_gguf(A), kind, edit=fault)
    assert errors(samerun.match(configured(A), path)) == {"quantization": {KEY}}


def test_the_map_is_found_through_the_noise(tmp_path):
    renamed = {key.replace("blk", "h").replace("token_", ""): array for key, array in as_gguf(A).items()}
    report = samerun.match(A, write_gguf(tmp_path / "b.gguf", renamed, "Q4_0"))
    assert (report.verdict, report.convention) == ("pass", None)
    assert "rotary pairs in 2 heads, Q4_0" in [rule["transform"] for rule in report.rules]


def test_what_cannot_be_decoded_is_never_a_pass():
    packed = {"fc.qweight": np.arange(64, dtype="i4").reshape(8, 8) ** 3, "norm": randn(8)}
    report = samerun.match({"fc.weight": SOURCE, "norm": randn(8)}, packed)
    assert (report.verdict, "cannot be decoded" in report.summary) == ("inconclusive", True)


def int8(state):
    packed = {}
    for key, array in state.items():
        if array.ndim == 2 and "layers" in key:
            packed[f"{key}_scale"] = np.abs(array).max(axis=1, keepdims=True) / 127
            array = np.rint(array / packed[f"{key}_scale"]).astype("i1")
        packed[key] = array
    return packed


def awq(skipped=""):
    """Columns are scaled up, and the norm or the rows before them down. The tensor `skipped` is left as it is."""
    state = dict(A)
    groups = {
        "input_layernorm": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
        "mlp.up_proj": ["mlp.down_proj"],
    }
    for layer in range(3):
        for number, (producer, consumers) in enumerate(groups.items()):
            key = f"model.layers.{layer}.{producer}.weight"
            factors = np.exp(randn(len(state[key]), seed=5000 + 3 * layer + number, size=0.5))
            changes = {key: (state[key].T / factors).T}
            for consumer in (f"model.layers.{layer}.{name}.weight" for name in consumers):
                changes[consumer] = state[consumer] * factors
            state |= {key: array for key, array in changes.items() if key != f"model.layers.1.{skipped}.weight"}
    return int8(state)


def test_factors_that_cancel_pass():
    report = samerun.match(A, awq())
    assert (report.verdict, "factors that cancel" in str(report.rules)) == ("pass", True)


@pytest.mark.parametrize("skipped", ["input_layernorm", "mlp.down_proj", "mlp.up_proj", "self_attn.k_proj"])
def test_factors_that_do_not_cancel_fail(skipped):
    assert samerun.match(A, awq(skipped)).verdict == "fail"
