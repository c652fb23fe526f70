"""Planted faults, and their healthy twins, where no convention applies."""

import numpy as np
import pytest

import samerun
from tests.match.models import HIDDEN, as_megatron, as_unknown, configured, errors, llama, randn, rotary

A = llama()
QKV, BIAS, FC1, FC2 = (
    "h.1.self_attention.qkv.weight",
    "h.1.self_attention.qkv.bias",
    "h.1.mlp.fc1.weight",
    "h.1.mlp.fc2.weight",
)
PROJ, NORM, TABLE = "h.1.self_attention.proj.weight", "h.1.mlp.fc1.layer_norm_weight", "output_layer.weight"


def edit(key, change):
    return lambda b: b.update({key: change(b[key])})


def at(key, index, value):
    return lambda b: b[key].__setitem__(index, value(b[key]) if callable(value) else value)


def exchange(first, second):
    return lambda b: b.update({first: b[second], second: b[first]})


def concatenate_biases(b):
    for layer in range(3):
        biases = [A[f"model.layers.{layer}.self_attn.{x}_proj.bias"] for x in "qkv"]
        b[f"h.{layer}.self_attention.qkv.bias"] = np.concatenate(biases)


PLANTED = {
    "a square is transposed": (edit(PROJ, np.transpose), {"irregular": {PROJ}}),
    "halves are swapped": (edit(FC1, lambda x: np.roll(x, len(x) // 2, 0)), {"irregular": {FC1}}),
    "one layer is scaled": (edit(FC2, lambda x: x * 1.01), {"irregular": {FC2}}),
    "one norm has 1 added": (edit(NORM, lambda x: x + 1), {"irregular": {NORM}}),
    "one norm is reordered": (edit(NORM, lambda x: rotary(x, 4)), {"irregular": {NORM}}),
    "one layer went through float16": (edit(FC2, lambda x: x.astype("f2").astype("f4")), {"irregular": {FC2}}),
    "layers are crossed": (exchange(FC2, "h.2.mlp.fc2.weight"), {"irregular": {FC2, "h.2.mlp.fc2.weight"}}),
    "norms are swapped": (
        exchange(NORM, QKV[:-6] + "layer_norm_weight"),
        {"irregular": {NORM, QKV[:-6] + "layer_norm_weight"}},
    ),
    "no bias follows": (concatenate_biases, {"irregular": {BIAS.replace("1", layer) for layer in "012"}}),
    "two rows of a table are swapped": (at(TABLE, [3, 9], lambda x: x[[9, 3]]), {"irregular": {TABLE}}),
    "a table is shuffled": (
        at(TABLE, slice(50), lambda x: np.random.default_rng(0).permutation(x[:50])),
        {"irregular": {TABLE}},
    ),
    "one element": (at(QKV, (70, 5), 0.25), {"changed": {QKV}}),
    "the first element": (at(QKV, (0, 0), 9.0), {"changed": {QKV}}),
    "a NaN": (at(BIAS, 70, np.nan), {"changed": {BIAS}}),
    "one row is noise": (at(FC1, 100, randn(HIDDEN, seed=-1 % 2**32)), {"changed": {FC1}}),
    "all zeros": (edit(FC2, np.zeros_like), {"changed": {FC2}}),
    "noise": (edit(FC2, lambda x: x + randn(*x.shape, seed=5000, size=1e-3)), {"changed": {FC2}}),
    "an update": (edit(FC2, lambda x: x + randn(HIDDEN, 3) @ randn(3, 96)), {"low_rank": {FC2}}),
    "padding is not zero": (at(TABLE, slice(50, None), randn(14, HIDDEN, seed=5000)), {"only_b": {TABLE}}),
    "rows are cut off": (edit(TABLE, lambda x: x[:48]), {"only_a": {"lm_head.weight"}}),
    "a tensor is dropped": (lambda b: b.pop(FC2), {"only_a": {"model.layers.1.mlp.down_proj.weight"}}),
    "a tensor is new": (lambda b: b.update(extra=randn(8, 8, seed=5000)), {"only_b": {"extra"}}),
    "a tensor was never loaded": (
        edit(FC2, lambda x: randn(*x.shape, seed=5000)),
        {"only_b": {FC2}, "only_a": {"model.layers.1.mlp.down_proj.weight"}},
    ),
}


def test_the_healthy_twin_passes_and_says_that_the_layout_is_not_checked():
    report = samerun.match(A, as_unknown(A))
    assert (report.verdict, report.convention, report.findings) == ("pass", None, [])
    assert report.summary.startswith("the same numbers; layout not checked")
    [entry] = [entry for entry in report.map if entry["key"] == QKV]
    assert (entry["transform"], entry["exact"], entry["rel_l2"]) == ("interleaved in 2 groups", True, 0)


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault(name):
    plant, wanted = PLANTED[name]
    b = as_unknown(A)
    plant(b)
    assert errors(samerun.match(A, b)) == wanted


@pytest.mark.parametrize(
    "name", ["a square is transposed", "halves are swapped", "layers are crossed", "no bias follows"]
)
def test_a_planted_fault_is_found_on_the_way_back(name):
    b = as_unknown(A)
    assert samerun.match(b, A)
    PLANTED[name][0](b)
    assert set(errors(samerun.match(b, A))) == {"irregular"}


def test_a_fresh_model_has_its_constants_settled_by_name():
    a = llama(fresh=True)
    b = as_unknown(a)
    report = samerun.match(a, b)
    assert (report.verdict, "settled by name" in str(report.not_covered)) == ("pass", True)
    del b[NORM]
    assert set(errors(samerun.match(a, b))) == {"only_a"}


def stacked(state):
    """As a scan over the layers stores it."""
    rest = {key: array for key, array in state.items() if not key.startswith("h.")}
    names = [key[4:] for key in state if key.startswith("h.0.")]
    return rest | {f"scan.{name}": np.stack([state[f"h.{i}.{name}"].T for i in range(3)]) for name in names}


@pytest.mark.parametrize("fresh", [False, True])
def test_layers_are_stacked_and_unstacked(fresh):
    a = llama(fresh=fresh)
    assert samerun.match(a, stacked(as_unknown(a)))
    assert samerun.match(stacked(as_unknown(a)), a)


@pytest.mark.parametrize(
    "name", ["a square is transposed", "halves are swapped", "layers are crossed", "one layer is scaled"]
)
def test_a_fault_within_a_stack(name):
    b = as_unknown(A)
    PLANTED[name][0](b)
    assert set(errors(samerun.match(A, stacked(b)))) == set(errors(samerun.match(stacked(b), A))) == {"irregular"}


def tensor_parallel(state):
    ranks = {}
    for rank in range(2):
        for key, array in state.items():
            blocks = np.split(array, 2 if "fc1.weight" in key else 1)
            axis = int(key.endswith(("proj.weight", "fc2.weight")))
            own = np.concatenate([np.split(block, 2, axis)[rank] for block in blocks])
            ranks[f"mp_rank_0{rank}.{key}"] = array if "norm" in key else own
    return ranks


@pytest.mark.parametrize("fresh", [False, True])
def test_tensor_parallel_shards_are_joined(fresh):
    a = llama(fresh=fresh)
    ranks = tensor_parallel(as_megatron(a))
    assert samerun.match(a, ranks)
    ranks["mp_rank_01.output_layer.weight"][-14:] = randn(14, HIDDEN, seed=5000)
    assert samerun.match(ranks, configured(a))
    exchange(*(f"mp_rank_0{rank}.decoder.layers.1.mlp.linear_fc2.weight" for rank in range(2)))(ranks)
    assert errors(samerun.match(ranks, configured(a))) == {"irregular": {"model.layers.1.mlp.down_proj.weight"}}


def test_a_flat_buffer_of_all_tensors():
    flat = {"flat": np.concatenate([array.reshape(-1) for array in A.values()])}
    assert samerun.match(A, flat)
    assert samerun.match(flat, A)
    flat["flat"][20_000] += 1
    assert errors(samerun.match(A, flat)) == {"changed": {"flat"}}


def relabelled(state, pattern):
    numbers = np.random.default_rng(0).permutation(len(state))
    return {pattern.format(number): array for number, array in zip(numbers, state.values(), strict=True)}


@pytest.mark.parametrize("pattern", ["t{}", "tensor_{}", "m.{}.weight", "x{}x"])
@pytest.mark.parametrize("order", [1, -1])
def test_names_that_say_nothing_raise_no_alarm_and_hide_no_fault(pattern, order):
    b = as_unknown(A)
    assert samerun.match(*[A, relabelled(b, pattern)][::order])
    for key in (PROJ, FC2):
        faulty = relabelled(b | {key: b[key].T}, pattern)
        assert set(errors(samerun.match(*[A, faulty][::order]))) == {"irregular"}


@pytest.mark.parametrize("pattern", ["blk{}.", "layer_{}_", "h_{}/", "L{}_"])
def test_crossed_layers_under_any_spelling(pattern):
    def respelled(order):
        layers = {key: array for key, array in as_unknown(A).items() if key.startswith("h.")}
        rest = {key: array for key, array in as_unknown(A).items() if key not in layers}
        return rest | {pattern.format(order[int(key[2])]) + key[4:]: array for key, array in layers.items()}

    assert samerun.match(A, respelled([0, 1, 2]))
    assert set(errors(samerun.match(A, respelled([0, 2, 1])))) == {"irregular"}


@pytest.mark.parametrize("value", [0, 2, 0.5])
def test_one_constant_norm_is_another_constant(value):
    a = llama(fresh=True)
    for b, key in ((as_unknown(a), NORM), (dict(a), "model.norm.weight")):
        assert samerun.match(a, b | {key: np.full_like(b[key], value)}).verdict == "fail"


def test_added_tables_and_odd_layers_are_only_warnings():
    angles = np.outer(np.arange(16), 0.5 ** np.arange(8)).astype("f4")
    b = {key: array.T if ".layers." in key and "o_proj" not in key else array for key, array in A.items()}
    b |= {"cos": np.cos(angles), "sin": np.sin(angles), "steps": angles[1]}
    b["model.layers.1.mlp.up_proj.weight"] = b["model.layers.1.mlp.up_proj.weight"].astype("f2")
    report = samerun.match(A, b)
    assert (report.verdict, [len(finding.keys) for finding in report.findings]) == ("pass", [4, 3])


def test_a_head_that_is_dropped_must_be_tied():
    tied = A | {"lm_head.weight": A["model.embed_tokens.weight"]}
    b = {key: array for key, array in A.items() if key != "lm_head.weight"}
    verdicts = [samerun.match(tied, b | {"tie_word_embeddings": is_tied}).verdict for is_tied in (True, False)]
    assert verdicts == ["pass", "fail"]


def test_keys_that_change_places_in_every_layer():
    b = {key.replace("gate_", "X").replace("up_", "gate_").replace("X", "up_"): array for key, array in A.items()}
    assert len(errors(samerun.match(A, b))["irregular"]) == 6


def test_layers_that_really_differ_pass():
    a, b = {}, {}
    for layer, heads in enumerate([2, 4, 4, 3]):
        a[f"layers.{layer}.q.weight"] = randn(16 * heads, 32, seed=layer)
        b[f"blk.{layer + 1}.wq"] = rotary(a[f"layers.{layer}.q.weight"], heads)
        a[f"layers.{layer}.norm.weight"] = b[f"blk.{layer + 1}.{'moe' if layer % 2 else 'mlp'}_norm"] = randn(
            32, seed=9 + layer
        )
    assert samerun.match(a, b)
    b["blk.4.wq"] = a["layers.3.q.weight"]
    assert errors(samerun.match(a, b)) == {"irregular": {"blk.4.wq"}}


def test_an_order_with_no_pattern_passes_if_another_matrix_follows_it():
    order = np.random.default_rng(0).permutation(96)
    a = {"up.weight": randn(96, 32), "up.bias": randn(96, seed=1), "down.weight": randn(32, 96, seed=2)}
    b = {"up.weight": a["up.weight"][order], "up.bias": a["up.bias"][order], "down.weight": a["down.weight"][:, order]}
    assert samerun.match(a, b)
    assert "up.weight" in errors(samerun.match(a, {**b, "down.weight": a["down.weight"]}))["irregular"]


def test_rows_that_are_zero_or_equal_follow_the_pattern():
    a = {f"{layer}.q": randn(64, 32, seed=layer) for layer in range(2)}
    a["0.q"][[0, 1, 17]], a["0.q"][40:50] = 0, a["0.q"][40]
    report = samerun.match(a, {f"{key}r": rotary(array, 4) for key, array in a.items()})
    assert [rule["transform"] for rule in report.rules] == ["rotary pairs in 4 heads"]


def test_a_tied_head_may_be_copied_or_dropped_but_must_be_whole():
    table = randn(50, 32)
    once, twice = {"embed": table}, {"wte": table, "head": table.copy()}
    assert samerun.match(once, twice)
    assert samerun.match(twice, once)
    assert errors(samerun.match(once, {**twice, "head": table[:48]})) == {"only_a": {"embed"}}
    twice["head"][-1] = 0
    assert samerun.match(once, twice).verdict == samerun.match(twice, once).verdict == "fail"


def test_optimizer_state_and_buffers_are_listed_and_no_error():
    moments = {key: randn(*array.shape, seed=5000) for key, array in A.items()}
    buffers = {"rotary.inv_freq": randn(8, seed=5001), "ids": np.arange(512)[None]}
    report = samerun.match({"model": A | buffers, "optimizer": {"exp_avg": moments}}, as_unknown(A))
    assert (report.verdict, "optimizer.exp_avg" in str(report.not_covered)) == ("pass", True)
    assert errors(samerun.match({"model": A, "scale": np.float32([2.5])}, as_unknown(A))) == {"only_a": {"scale"}}


def test_small_and_odd_tensors():
    a = {"t": np.array(2.5, "f4"), "pair": np.float32([1, 3]), "z": np.complex64([1 + 2j] * 3 + [2j] * 9)}
    a |= {"big": np.int64([2**62, 2**62 + 1] * 8), "none": np.empty(0, "f4"), "inf": np.float32([np.inf, np.nan, 1])}
    b = {f"{key}x": array.copy() for key, array in a.items()}
    assert samerun.match(a, b)
    for key, other in {
        "tx": b["tx"] * 2,
        "pairx": b["pairx"][::-1],
        "zx": b["zx"].conj(),
        "bigx": b["bigx"] + 1,
    }.items():
        assert samerun.match(a, {**b, key: np.array(other)}).verdict == "fail", key


def test_another_model_is_no_match():
    assert set(errors(samerun.match(A, as_unknown(llama(seed=1))))) >= {"only_a", "only_b"}


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({"ignore": FC2}, True),
        ({"ignore": "*.1.mlp.down_proj"}, True),
        ({"only": "h.0"}, True),
        ({"only": "model.layers.0"}, True),
        ({"only": "model.layers.1.mlp"}, False),
        ({"only": "h.1.*"}, False),
        ({"ignore": "h.0"}, False),
    ],
)
def test_only_and_ignore_take_keys_of_either_side(options, passes):
    b = as_unknown(A)
    b[FC2][3, 3] += 1
    assert samerun.match(A, b, **options).verdict == ("pass" if passes else "fail")


def test_roots_choose_among_a_model_and_its_average():
    a = {"model": A, "ema": llama(seed=1)}
    assert set(errors(samerun.match(a, as_unknown(A)))) == {"only_a"}
    assert samerun.match(a, {"export": as_unknown(A)}, a_root="model", b_root="export")


@pytest.mark.parametrize("options", [{"only": "nothing"}, {"ignore": "*"}, {"a_root": "nothing"}])
def test_comparing_nothing_is_never_a_pass(options):
    assert samerun.match(A, A, **options).verdict == "inconclusive"
