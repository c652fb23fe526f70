"""Decoding quantized weights, against each writer's own decoder."""

import json
import pickle
import random

import gguf
import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file

import samerun
from samerun import open_checkpoint
from samerun.core.boxes import Box
from samerun.core.reader import Reader
from samerun.formats.quantized import decode
from tests.formats.samples import onnx_model
from tests.formats.support import contents_of, exercise, store_of
from tests.formats.test_mutations import ROUNDS, mutated
from tests.support import ROOT

DATA = ROOT / "tests" / "data" / "quantized"
SOURCE = open_checkpoint(DATA / "source.safetensors").read("fc.weight")
EXPECTED = load_file(DATA / "expected.safetensors")
GGML = gguf.GGMLQuantizationType


def read(checkpoint, tensor, box=None):
    return Reader(checkpoint.source).read(tensor.window(box)).view("f4")


def error_over_allowed(path, source=SOURCE):
    decoded = decode(open_checkpoint(path))
    [tensor], [weight] = decoded.checkpoint.tensors, decoded.weights.values()
    error = read(decoded.checkpoint, tensor) - source
    return np.linalg.norm(error) / np.linalg.norm(read(decoded.checkpoint, weight.allowed))


@pytest.mark.parametrize("name", EXPECTED)
def test_values_are_the_writers_own_in_any_box(name):
    decoded = pickle.loads(pickle.dumps(decode(open_checkpoint(DATA / f"{name}.safetensors"))))
    [tensor] = decoded.checkpoint.tensors
    assert (tensor.key, tensor.shape, decoded.undecoded) == ("fc.weight", SOURCE.shape, {})
    values = read(decoded.checkpoint, tensor)
    # Some writers decode in bfloat16.
    np.testing.assert_allclose(values[::8], EXPECTED[name].numpy(), rtol=2**-7)
    for box in (Box((3, 5), (1, 1)), Box((9, 31), (20, 42)), Box((31, 67), (1, 29))):
        assert np.array_equal(read(decoded.checkpoint, tensor, box), values[box.slices((0, 0))])


@pytest.mark.parametrize("name", EXPECTED)
def test_the_allowed_error_holds_for_the_source_and_for_no_other(name):
    assert 0.3 < error_over_allowed(DATA / f"{name}.safetensors") < 0.7
    assert error_over_allowed(DATA / f"{name}.safetensors", SOURCE[::-1]) > 2


@pytest.mark.parametrize(("claimed", "fits"), [("gptq", True), ("gptq_v2", False)])
def test_gptqs_zero_point_follows_the_config(tmp_path, claimed, fits):
    (tmp_path / "model.safetensors").write_bytes((DATA / "gptq_4.safetensors").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"checkpoint_format": claimed}}))
    assert (error_over_allowed(tmp_path) < 1) == fits


def write_gguf(path, data, kind):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("kind", [GGML.Q4_0, GGML.Q4_1, GGML.Q5_0, GGML.Q5_1, GGML.Q8_0, GGML.MXFP4])
def test_gguf_blocks(tmp_path, kind):
    assert 0.3 < error_over_allowed(write_gguf(tmp_path / "a.gguf", gguf.quantize(SOURCE, kind), kind)) < 0.7


@pytest.mark.parametrize("kind", [GGML.Q2_K, GGML.Q3_K, GGML.Q4_K, GGML.Q5_K, GGML.Q6_K, GGML.IQ4_XS, GGML.IQ2_XS])
def test_gguf_k_quants_in_any_box(tmp_path, kind):
    data = np.random.default_rng(0).integers(64, size=(3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), dtype="u1")
    checkpoint = decode(open_checkpoint(write_gguf(tmp_path / "a.gguf", data, kind))).checkpoint
    box = Box((1, 250), (1, 20))
    assert np.array_equal(checkpoint.read("weight"), gguf.dequantize(data, kind))
    assert np.array_equal(read(checkpoint, checkpoint.tensors[0], box), gguf.dequantize(data, kind)[1:2, 250:270])


def test_onnx_runtimes_scale_for_each_output(tmp_path):
    square = SOURCE[:, :32]
    scale = np.abs(square).max(axis=0) / 127
    tensors = {
        "w_quantized": (square / scale).round().astype("i1"),
        "w_scale": scale,
        "w_zero_point": np.zeros(32, "i1"),
    }
    onnx.save(onnx_model(tensors), tmp_path / "a.onnx")
    assert error_over_allowed(tmp_path / "a.onnx", square) < 0.7


def test_a_short_last_block_is_not_taken_for_even_blocks():
    state = {"weight": torch.ones(192, 4).to(torch.float8_e4m3fn), "weight_scale_inv": torch.tensor([[1.0], [2.0]])}
    assert decode(open_checkpoint(state)).checkpoint.read("weight")[:, 0].tolist() == [1] * 128 + [2] * 64


def test_names_alone_make_nothing_quantized():
    names = ("norm.weight", "norm.scale", "layer", "layer_scale", "mlp.input_scale", "num_blocks", "num_scales")
    checkpoint = open_checkpoint({name: torch.ones(4, 4) for name in names})
    assert decode(checkpoint) == (checkpoint, {}, {}, [])


@pytest.mark.parametrize("name", EXPECTED)
def test_parts_that_do_not_fit_are_never_decoded_as_if_they_did(name, tmp_path):
    state = load_file(DATA / f"{name}.safetensors")
    [weight] = decode(open_checkpoint(state)).weights.values()
    for key in weight.parts:
        for changed in ({key: state[key].reshape(-1)[:-1].clone()}, {key: state[key].float()[None]}):
            save_file(state | changed, tmp_path / "a.safetensors")
            report = samerun.show(tmp_path / "a.safetensors", stats=True)
            assert report.verdict == "pass", report.summary
    del state[weight.parts[1]]
    assert not decode(open_checkpoint(state)).weights


@pytest.mark.parametrize("name", EXPECTED)
def test_mutated_files(name):
    path, chance = DATA / f"{name}.safetensors", random.Random(name + str(ROUNDS))
    [data] = contents_of(path).values()
    for _ in range(ROUNDS):
        exercise(store_of(path, {path.name: mutated(data, chance)}), path.name)


def test_show_gives_the_range_of_the_decoded_values(tmp_path):
    blocks = gguf.quantize(SOURCE, GGML.Q8_0)
    for path in (write_gguf(tmp_path / "a.gguf", blocks, GGML.Q8_0), DATA / "compressed_int8_packed.safetensors"):
        [record] = [record for record in samerun.show(path, stats=True).tensors if "decoded_as" in record]
        assert (record["min"], record["max"]) == pytest.approx((SOURCE.min(), SOURCE.max()), rel=0.02)
    blocks[0, :2] = 255
    report = samerun.show(write_gguf(tmp_path / "nan.gguf", blocks, GGML.Q8_0), stats=True)
    assert (report.tensors[0]["nan"], report.findings[0].cause) == (32, "nonfinite")


def test_show_says_what_it_could_not_decode(tmp_path):
    report = samerun.show(write_gguf(tmp_path / "a.gguf", np.ones((1, 292), "u1"), GGML.Q8_K), stats=True)
    assert "there is no decoder for q8_k" in report.not_covered[-1]
