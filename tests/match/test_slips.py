"""Faults that leave every tensor of B some transform of A, or that another link seems to explain."""

import ml_dtypes
import numpy as np
import pytest

import samerun
from tests.match.models import CONFIG, as_gguf, as_unknown, configured, errors, llama, randn, write_gguf

A = llama()
UP, GGUF_UP = "model.layers.1.mlp.up_proj.weight", "blk.1.ffn_up.weight"


@pytest.mark.parametrize("fresh", [False, True])
def test_a_layer_that_b_has_twice(fresh):
    a = llama(fresh=fresh)
    b = as_unknown(a)
    extra = {key.replace("h.2.", "h.3."): array for key, array in b.items() if key.startswith("h.2.")}
    found = errors(samerun.match(a, b | extra))
    assert "h.3.mlp.fc2.weight" in found["irregular"] <= extra.keys()


def test_experts_may_all_be_copies_of_one_dense_layer():
    a = {f"layers.{i}.up": randn(32, 16, seed=i) for i in range(3)}
    b = {f"layers.{i}.experts.{e}.up": a[f"layers.{i}.up"] for i in range(3) for e in range(4)}
    assert samerun.match(a, b)
    assert errors(samerun.match(a, b | {"layers.1.experts.4.up": a["layers.1.up"]})).keys() == {"irregular"}


@pytest.mark.parametrize("size", [0, 0.05])
def test_the_weight_and_bias_of_a_norm_change_places(size):
    weight, bias = 1 + randn(32, size=size), 0 + randn(32, seed=1, size=size)
    a = {"ln.weight": weight, "ln.bias": bias}
    assert samerun.match(a, {"norm.scale": weight, "norm.bias": bias})
    assert "norm.bias" in errors(samerun.match(a, {"norm.scale": bias, "norm.bias": weight}))["irregular"]


def test_a_fresh_model_loses_its_biases():
    a = llama(fresh=True)
    b = {key: array for key, array in as_unknown(a).items() if "bias" not in key}
    assert errors(samerun.match(a, b)) == {"only_a": {key for key in a if "bias" in key}}


def test_a_fresh_norm_with_one_added(tmp_path):
    a = llama(fresh=True)
    b = as_gguf(a)
    shifted = {key: array + 1 for key, array in b.items() if "norm" in key}
    assert errors(samerun.match(configured(a), write_gguf(tmp_path / "b.gguf", b | shifted))) == {
        "layout": set(shifted)
    }


def test_a_cast_that_overflows():
    a = {"w": randn(8, 8), "mask": np.float32([0, -1e9, 0, 0])}
    with np.errstate(over="ignore"):
        assert samerun.match(a, {key: array.astype("f2") for key, array in a.items()})
        a["w"][3, 3] = 1e5
        assert errors(samerun.match(a, {key: array.astype("f2") for key, array in a.items()})) == {"changed": {"w"}}


def test_repacked_codes_must_all_be_kept():
    weight = randn(32, 64)
    scale = np.abs(weight).max(axis=1, keepdims=True) / 448
    codes = (weight / scale).astype(ml_dtypes.float8_e4m3fn)
    a, b = ({f"{name}.weight": codes.copy(), f"{name}.weight_scale": scale} for name in "ab")
    assert samerun.match(a, b)
    b["b.weight"].view("u1")[3, 3] ^= 1
    assert errors(samerun.match(a, b)).keys() == {"quantization"}


@pytest.mark.parametrize("row", [0, A[UP][4]])
def test_an_overwritten_row_is_a_change(tmp_path, row):
    damaged = A | {UP: A[UP].copy()}
    damaged[UP][-1] = row
    assert errors(samerun.match(A, as_unknown(damaged))) == {"changed": {"h.1.mlp.fc1.weight"}}
    path = write_gguf(tmp_path / "b.gguf", as_gguf(damaged), "Q8_0")
    assert errors(samerun.match(configured(A), path)) == {"quantization": {GGUF_UP}}


@pytest.mark.parametrize("scale", [np.nan, 1000])
def test_a_block_with_a_wild_scale(tmp_path, scale):
    def spoil(key, data):
        if key == GGUF_UP:
            data[5, :2].view("f2")[0] = scale

    path = write_gguf(tmp_path / "b.gguf", as_gguf(A), "Q8_0", edit=spoil)
    assert errors(samerun.match(configured(A), path)) == {"quantization": {GGUF_UP}}


@pytest.mark.parametrize("change", [lambda x: x * 8, lambda x: np.roll(x, 1, 0)])
def test_what_happens_to_an_embedding_alone_is_told(change):
    key = "model.embed_tokens.weight"
    [finding] = samerun.match(A, A | {key: change(A[key])}).findings
    assert (finding.cause, finding.severity, finding.keys) == ("irregular", "warning", [key])


def test_a_rotary_scaling_that_is_left_out(tmp_path):
    a = A | {"config": CONFIG | {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}}
    factors = {"rope_freqs.weight": np.float32([1, 1, 1, 1, 2, 8, 8, 8])}
    assert samerun.match(a, write_gguf(tmp_path / "good.gguf", as_gguf(A) | factors))
    assert errors(samerun.match(a, write_gguf(tmp_path / "bad.gguf", as_gguf(A)))).keys() == {"config"}
    assert errors(samerun.match(a, configured(A))).keys() == {"config"}


@pytest.mark.parametrize("name", ["num_hidden_layers", "n_head", "sliding_window", "num_experts_per_tok"])
def test_a_config_value_that_both_sides_name_alike(name):
    assert errors(samerun.match(A | {name: 4}, A | {name: 2})) == {"config": {name}}


@pytest.mark.parametrize("fault", [lambda x: x.swapaxes(0, 1), lambda x: x.swapaxes(2, 3), lambda x: x[::-1, ::-1]])
def test_one_kernel_among_layers_of_other_sizes(fault):
    shapes = [(8, 3, 3, 3), (8, 8, 3, 3), (16, 1, 3, 3), (16, 16, 1, 1)]
    a = {f"features.{i}.weight": randn(*shape, seed=i) for i, shape in enumerate(shapes)}
    b = {f"Conv_{i}.kernel": array.transpose(2, 3, 1, 0) for i, array in enumerate(a.values())}
    assert samerun.match(a, b)
    b["Conv_1.kernel"] = fault(b["Conv_1.kernel"])
    assert errors(samerun.match(a, b)) == {"irregular": {"Conv_1.kernel"}}


def test_a_reshape_in_place_of_a_transpose():
    a = {"fc.weight": randn(16, 24)}
    assert samerun.match(a, {"kernel": a["fc.weight"].T})
    assert errors(samerun.match(a, {"kernel": a["fc.weight"].reshape(24, 16)})) == {"irregular": {"kernel"}}


def test_a_tensor_that_lands_in_the_next_layer():
    b = as_unknown(A)
    b["h.3.mlp.fc2.weight"] = b.pop("h.2.mlp.fc2.weight")
    assert errors(samerun.match(A, b)) == {"irregular": {"h.3.mlp.fc2.weight"}}


def layered(numbers, *, experts=False):
    """Each role's tensors have the numbers given for it, as those of layers or of one layer's experts."""
    prefix = "h.0.experts" if experts else "h"
    state = {}
    for seed, (role, own) in enumerate(numbers.items()):
        for position, number in enumerate(own):
            state[f"{prefix}.{number}.{role}"] = randn(24, 16, seed=10 * seed + position)
    return state


@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("right", "wrong"), [([1, 2, 3, 4], [2, 3, 4, 5]), ([1, 2, 3, 4], [0, 1, 2, 3]), ([1, 3], [2, 4])], ids=str
)
def test_a_whole_family_is_shifted_by_one(right, wrong, order, experts):
    a = layered({"up": [1, 2, 3, 4], "down": right}, experts=experts)
    all_shifted = layered({"w1": [0, 1, 2, 3], "w2": [number - 1 for number in right]}, experts=experts)
    assert samerun.match(*[a, all_shifted][::order]).findings == []
    one_shifted = layered({"w1": [1, 2, 3, 4], "w2": wrong}, experts=experts)
    [keys] = errors(samerun.match(*[a, one_shifted][::order])).values()
    assert [key.endswith(("w2", "down")) for key in keys] == [True] * len(right)


def test_a_shifted_family_among_fused_ones():
    b = as_unknown(A)
    for layer in (2, 1, 0):
        b[f"h.{layer + 1}.mlp.fc2.weight"] = b.pop(f"h.{layer}.mlp.fc2.weight")
    assert errors(samerun.match(A, b)) == {"irregular": {f"h.{layer}.mlp.fc2.weight" for layer in (1, 2, 3)}}


def test_what_lies_between_layers_may_belong_to_either():
    a = layered({"block": [0, 1, 2, 3], "downsample": [0, 1, 2]})
    [finding] = samerun.match(a, layered({"block": [0, 1, 2, 3], "downsample": [1, 2, 3]})).findings
    assert (finding.cause, finding.severity, len(finding.keys)) == ("irregular", "warning", 3)


@pytest.mark.parametrize(("attention", "mlp"), [([0, 2, 4], [1, 3, 5]), ([0, 1, 2], [3, 4, 5])])
def test_the_parts_of_a_layer_may_get_numbers_of_their_own(attention, mlp):
    a = layered({"attention": [0, 1, 2], "mlp": [0, 1, 2]})
    assert samerun.match(a, layered({"attention": attention, "mlp": mlp})).findings == []


def with_head(factor, is_tied):
    state = {key: array for key, array in A.items() if key != "lm_head.weight"}
    state["positions"] = randn(200, 64, seed=5000)
    if factor:
        state["lm_head.weight"] = factor * A["model.embed_tokens.weight"]
    return state | {"tie_word_embeddings": is_tied}


@pytest.mark.parametrize("factor", [None, 1, 2])
@pytest.mark.parametrize("order", [1, -1])
def test_a_changed_tie_is_a_fault_whatever_the_head_holds(factor, order):
    copies = {"encoder.embed": A["model.embed_tokens.weight"].copy()}
    tied, untied = with_head(None, True) | copies, with_head(factor, False) | copies
    assert samerun.match(tied, tied).findings == []
    assert errors(samerun.match(*[tied, untied][::order]))["config"] == {"tie_word_embeddings"}


def test_a_tie_that_is_changed_on_purpose_can_be_ignored():
    tied, untied = with_head(None, True), with_head(1, False)
    [finding] = samerun.match(tied, untied).findings
    assert finding.fix.endswith("--ignore tie_word_embeddings")
    assert samerun.match(tied, untied, ignore="tie_word_embeddings")


@pytest.mark.parametrize("name", ["tie_word_embeddings", "sliding_window"])
def test_a_nested_config_value_is_compared_and_a_missing_one_is_named(name):
    a = A | {name: 0, "text_config": {name: 0}}
    assert name not in str(samerun.match(a, a).not_covered)
    assert errors(samerun.match(a, a | {"text_config": {name: 1}})) == {"config": {f"text_config.{name}"}}
    assert f"only one side has: {name}, text_config.{name}" in str(samerun.match(a, A).not_covered)


def test_keras_gives_its_first_layer_no_number():
    a, b = {}, {}
    for i, layer in enumerate(["dense", "dense_1", "dense_2"]):
        a[f"net.{2 * i}.weight"], a[f"net.{2 * i}.bias"] = randn(24, 24, seed=i), randn(24, seed=9 + i)
        b[f"layers.{layer}.vars.0"], b[f"layers.{layer}.vars.1"] = a[f"net.{2 * i}.weight"].T, a[f"net.{2 * i}.bias"]
    assert samerun.match(a, b)
    assert samerun.match(b, a)
    first, second = "layers.dense.vars.0", "layers.dense_1.vars.0"
    assert errors(samerun.match(a, b | {first: b[first].T})) == {"irregular": {first}}
    assert errors(samerun.match(a, b | {first: b[second], second: b[first]})) == {"irregular": {first, second}}
