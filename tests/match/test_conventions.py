"""Faults made in every layer alike, which only a convention or a map can see."""

import numpy as np
import pytest

import samerun
from tests.match.models import CONFIG, HIDDEN, as_gguf, as_megatron, configured, errors, llama, randn, write_gguf

A = llama()


@pytest.mark.parametrize("fresh", [False, True])
def test_gguf_in_both_directions(tmp_path, fresh):
    a = llama(fresh=fresh)
    path = write_gguf(tmp_path / "b.gguf", as_gguf(a) | {"rope_freqs.weight": randn(8, seed=5000)}, "F32")
    for report in (samerun.match(configured(a), path), samerun.match(path, configured(a)), samerun.match(a, path)):
        assert (report.verdict, report.convention) == ("pass", "llama.cpp's llama")
        assert "not checked" not in report.summary


@pytest.mark.parametrize(
    "fault",
    [
        lambda b, layer: {f"blk.{layer}.attn_k.weight": A[f"model.layers.{layer}.self_attn.k_proj.weight"]},
        lambda b, layer: {f"blk.{layer}.attn_output.weight": b[f"blk.{layer}.attn_output.weight"].T},
        lambda b, layer: {f"blk.{layer}.ffn_down.weight": b[f"blk.{layer}.ffn_down.weight"].T},
        lambda b, layer: {f"blk.{layer}.ffn_norm.weight": b[f"blk.{layer}.ffn_norm.weight"] + 1},
        lambda b, layer: {
            f"blk.{layer}.ffn_{x}.weight": b[f"blk.{layer}.ffn_{y}.weight"] for x, y in [("up", "gate"), ("gate", "up")]
        },
    ],
)
def test_a_fault_in_every_layer_is_in_the_layout(tmp_path, fault):
    b = as_gguf(A)
    changed = {key: array for layer in range(3) for key, array in fault(b, layer).items()}
    path = write_gguf(tmp_path / "b.gguf", b | changed, "F32")
    assert errors(samerun.match(configured(A), path)) == {"layout": set(changed)}
    assert "layout" in errors(samerun.match(path, configured(A)))


@pytest.mark.parametrize("rope_base", [10000.0, None])
def test_a_rotary_base_that_is_wrong_or_left_to_the_default(tmp_path, rope_base):
    path = write_gguf(tmp_path / "b.gguf", as_gguf(A), rope_base=rope_base)
    assert set(errors(samerun.match(configured(A), path))) == {"config"}
    assert samerun.match(configured(A), path, ignore="*rope_theta")


def test_configs_are_compared_without_a_convention():
    assert samerun.match(configured(A), configured(A))
    assert errors(samerun.match(configured(A), {**A, "config": CONFIG | {"rope_theta": 1e4}})) == {
        "config": {"config.rope_theta"}
    }


def stacked(state):
    """As torch_dist stores it."""
    names = [key.removeprefix("decoder.layers.0.") for key in state if key.startswith("decoder.layers.0.")]
    layers = {
        f"decoder.layers.{name}": np.stack([state[f"decoder.layers.{i}.{name}"] for i in range(3)]) for name in names
    }
    return {key: array for key, array in state.items() if ".layers." not in key} | layers


@pytest.mark.parametrize("layout", [dict, stacked])
def test_megatron_groups_its_heads(layout):
    good, bad = ({"model": layout(as_megatron(A, groups=groups))} for groups in (2, 1))
    for order in (1, -1):
        report = samerun.match(*[configured(A), good][::order])
        assert (report.verdict, report.convention, "not checked" in report.summary) == ("pass", "Megatron-core", False)
        assert set(errors(samerun.match(*[configured(A), bad][::order]))) == {"layout"}


def test_without_the_number_of_heads_the_grouping_is_not_vouched_for():
    report = samerun.match(A, as_megatron(A, groups=1))
    assert ("layout not checked in 6" in report.summary, "linear_qkv" in str(report.not_covered)) == (True, True)


def test_a_padded_vocabulary_may_hold_anything_but_must_keep_every_token():
    megatron = as_megatron(A)
    megatron["output_layer.weight"][50:] = randn(14, HIDDEN, seed=5000)
    assert samerun.match(configured(A), megatron)
    assert samerun.match(megatron, configured(A))
    short = configured(A | {"lm_head.weight": A["lm_head.weight"][:49]})
    assert errors(samerun.match(megatron, short)) == {"only_a": {"output_layer.weight"}}
