"""Pairing keys, and plain values."""

import pytest
import torch

import samerun
from tests.diff.states import edited, keywords, model, randn
from tests.support import causes

MODEL = model()
OPTIMIZER = {"state": {0: {"exp_avg": randn(20, 8, seed=99)}}, "param_groups": [{"lr": 0.1}]}


def prefixed(prefix, state=MODEL):
    return {prefix + key: tensor for key, tensor in state.items()}


def replaced(old, new, state=MODEL):
    return {key.replace(old, new): tensor for key, tensor in state.items()}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("a", "b", "fix"),
    [
        (prefixed("module."), MODEL, "--rename module.="),
        (prefixed("module._orig_mod."), prefixed("module."), "--rename _orig_mod.="),
        (prefixed("_orig_mod."), prefixed("module."), "--rename module.= --rename _orig_mod.="),
        ({"model": prefixed("module."), "step": 3}, {"model": MODEL, "step": 3}, "--rename module.="),
        (replaced(".up", "._checkpoint_wrapped_module.up"), MODEL, "--rename _checkpoint_wrapped_module.="),
        (prefixed("base_model.model."), MODEL, "--rename base_model.model.="),
        (replaced("norm.weight", "norm.gamma"), MODEL, "--rename gamma=weight"),
        (prefixed("model.model."), prefixed("model."), None),
        (prefixed("transformer."), prefixed("model."), None),
        (replaced("layers", "blocks"), MODEL, None),
        (replaced("embed", "wte"), MODEL, None),
        (replaced("up.bias", "fc1.b"), MODEL, None),
    ],
)
def test_renamed_keys_are_one_error_whose_fix_accepts_them(a, b, fix, reverse):
    a, b = (b, a) if reverse else (a, b)
    (finding,) = samerun.diff(a, b).findings
    assert (finding.cause, finding.severity, finding.fix) == ("renamed", "error", fix or finding.fix)
    report = samerun.diff(a, b, **keywords(finding.fix))
    assert (report.verdict, len(report.equal)) == ("pass", len(MODEL))


def test_renamed_keys_are_still_compared():
    b = {**MODEL, "embed.weight": MODEL["embed.weight"] * 2}
    report = samerun.diff(prefixed("module."), b)
    assert causes(report) == ["renamed", "scaled"]
    assert causes(samerun.diff(prefixed("module."), b, **keywords(report.findings[0].fix))) == ["scaled"]


def test_unrelated_keys_are_not_paired():
    shared = {"shared.weight": randn(4)}
    report = samerun.diff({**shared, "old.weight": randn(4, seed=1)}, {**shared, "new.weight": randn(4, seed=2)})
    assert [(f.cause, f.keys) for f in report.findings] == [("only_a", ["old.weight"]), ("only_b", ["new.weight"])]


def test_a_missing_layer_is_not_a_rename():
    report = samerun.diff(model(layers=3), model(layers=2))
    assert (causes(report), len(report.findings[0].keys)) == (["only_a"], 3)


@pytest.mark.parametrize(
    ("a", "b", "fix"),
    [
        ({"ema": model(seed=5), "model": MODEL, "optimizer": OPTIMIZER}, MODEL, "--a-root model"),
        (MODEL, {"state": {"model": prefixed("module.")}, "step": 3}, "--b-root state.model.module"),
        ({"model": MODEL, "step": 3}, {**MODEL, "config": {"layers": 3}}, "--a-root model --tensors-only"),
        ({"model": MODEL, "step": 3}, {"state_dict": MODEL, "epoch": 1}, "--a-root model --b-root state_dict"),
    ],
)
def test_a_subtree_is_recognised(a, b, fix):
    report = samerun.diff(a, b)
    assert (report.verdict, report.findings[0].cause, report.findings[0].fix) == ("fail", "renamed", fix)
    assert "subtree" in report.findings[0].message
    accepted = samerun.diff(a, b, **keywords(fix))
    assert accepted.verdict == "pass"
    assert any("outside" in line for line in accepted.not_covered)


@pytest.mark.parametrize("head", [MODEL["embed.weight"], MODEL["embed.weight"].clone()])
def test_a_tied_weight_that_one_side_stores_once(head):
    a = {**MODEL, "head.weight": head}
    (finding,) = samerun.diff(a, MODEL).findings
    assert (finding.cause, finding.fix) == ("only_a", "--ignore head.weight")
    assert "head.weight is tied to embed.weight" in finding.message
    assert samerun.diff(a, MODEL, **keywords(finding.fix))


def test_an_untied_head_is_not_called_tied():
    (finding,) = samerun.diff(MODEL, {**MODEL, "head.weight": edited(MODEL["embed.weight"], (19, 7), 3)}).findings
    assert (finding.cause, finding.fix) == ("only_b", None)


def test_only_and_ignore():
    b = {**MODEL, "embed.weight": randn(20, 8, seed=7)}
    assert samerun.diff(MODEL, b, only="layers.*").not_covered == ["1 key (--only)"]
    assert samerun.diff(MODEL, b, only="layers")
    assert samerun.diff(MODEL, b, ignore=["embed.*"])
    assert samerun.diff(MODEL, b, only="*.weight").verdict == "fail"
    assert samerun.diff(MODEL, b, ignore="layers").verdict == "fail"


@pytest.mark.parametrize(
    ("options", "wording"),
    [
        ({"only": ["layers.*", "embd.*"]}, "--only embd.* matches no key. Keys start with: embed, layers"),
        ({"ignore": "*"}, "no tensors to compare"),
        ({"a_root": "model"}, "A has nothing under model. It has: embed, layers"),
        ({"rename": "module"}, "OLD=NEW"),
        ({"rtol": float("nan")}, "--rtol"),
        ({"atol": -1}, "--atol"),
        ({"norm": -1}, "--norm"),
    ],
)
def test_options_that_make_no_sense_never_pass(options, wording):
    report = samerun.diff(MODEL, MODEL, **options)
    assert report.verdict == "inconclusive"
    assert wording in report.summary


def test_values_alone_never_pass():
    assert samerun.diff({"step": 1}, {"step": 1}).verdict == "inconclusive"
    assert samerun.diff({"step": 1}, {"step": 2}).verdict == "fail"


def test_a_rule_that_matches_nothing_warns():
    report = samerun.diff(MODEL, MODEL, rename={"attn": "attention"})
    assert (report.verdict, report.findings[0].severity) == ("pass", "warning")


def test_a_rule_that_merges_two_keys_loses_neither():
    a = {"module.w": randn(4), "w": randn(4, seed=1)}
    assert causes(samerun.diff(a, {"w": a["w"]}, rename="module.=")) == ["only_a"]


def test_keys_that_collide_are_all_compared():
    x, y = randn(8), randn(8, seed=1)
    assert samerun.diff({1: x, "1": y, "a.b": x, "a": {"b": y}}, {"1": y, 1: x, "a": {"b": y}, "a.b": x})
    assert samerun.diff({1: x, "1": y}, {1: y, "1": x}).verdict == "fail"
    assert samerun.diff({1: x, "1": y}, {1: x, "1": x}).verdict == "fail"
    assert samerun.diff({1: x, "1": x}, {1: x}).verdict == "fail"


@pytest.mark.parametrize(
    ("a", "b"),
    [({0: 1}, {"0": 1}), ((1, 2), [1, 2]), ({"x": {}}, {}), ([], {}), (float("nan"), float("nan")), (None, None)],
)
def test_what_a_format_cannot_keep_is_no_difference(a, b):
    assert samerun.diff({**MODEL, "v": a}, {**MODEL, "v": b})


@pytest.mark.parametrize(
    ("a", "b"),
    [(1, 2), (1, 1.0), (1, True), (0.0, -0.0), ("a", b"a"), (None, {}), (0.1, 0.1 + 1e-16), (5, torch.tensor(5))],
)
def test_values_that_differ(a, b):
    report = samerun.diff({**MODEL, "v": a}, {**MODEL, "v": b})
    assert [(finding.cause, finding.keys) for finding in report.findings] == [("value", ["v"])]


def test_tensors_only_leaves_values_out():
    a, b = {**MODEL, "step": 3}, MODEL
    assert samerun.diff(a, b).findings[0].fix == "--tensors-only"
    assert samerun.diff(a, b, tensors_only=True).not_covered == ["plain values (--tensors-only)"]


def test_a_tolerance_never_excuses_a_counter():
    def verdict(a, b):
        return samerun.diff({**MODEL, "v": a}, {**MODEL, "v": b}, rtol=0.01).verdict

    assert verdict(0.1, 0.1001) == verdict(torch.tensor(0.1), torch.tensor(0.1001)) == "pass"
    assert verdict(1000, 1001) == verdict(torch.tensor(1000), torch.tensor(1001)) == verdict(0.1, 0.2) == "fail"


def test_a_value_that_only_the_tolerance_excuses_is_named():
    a, b = {**MODEL, "lr": 1e-5, "eps": 1e-8}, {**MODEL, "lr": 2e-5, "eps": 1e-8}
    assert samerun.diff(a, b, atol=1e-4).summary.endswith("it also excuses lr")


def test_long_texts_are_shown_where_they_part():
    (finding,) = samerun.diff({**MODEL, "v": "x" * 500 + "cat"}, {**MODEL, "v": "x" * 500 + "dog"}).findings
    assert "xcat' in A" in finding.message and "xdog' in B" in finding.message


def test_what_is_ignored_stays_so_under_a_guess():
    assert causes(samerun.diff(MODEL, prefixed("module."), ignore="embed")) == ["renamed"]


def test_a_guessed_subtree_does_not_hide_what_was_asked_for():
    assert causes(samerun.diff({"model": MODEL, "optimizer": OPTIMIZER}, MODEL, only="optimizer")) == ["only_a"]


def test_what_lies_outside_a_guessed_subtree_is_reported():
    report = samerun.diff({"state": {"model": MODEL, "step": 3}, "other": 1}, MODEL, a_root="state")
    assert [(f.cause, f.keys) for f in report.findings][1:] == [("only_a", ["step"])]


def test_a_tolerated_dtype_does_not_excuse_another():
    a = {"w": randn(8), "n": torch.arange(8)}
    assert samerun.diff(a, {"w": a["w"].double(), "n": a["n"].int()}, rtol=0.01).verdict == "fail"


@pytest.mark.parametrize(("a", "b"), [(1.0, float("inf")), (1 + 2j, 1 + 3j)])
def test_values_that_a_tolerance_does_not_reach(a, b):
    assert causes(samerun.diff({**MODEL, "v": a}, {**MODEL, "v": b}, rtol=0.01)) == ["value"]


@pytest.mark.parametrize("value", [0, False, None, ""])
def test_a_falsy_value_is_not_an_empty_container(value):
    assert causes(samerun.diff({**MODEL, "v": value}, MODEL)) == ["only_a"]


def test_a_root_is_whole_parts_of_a_key():
    assert samerun.diff({"model": MODEL, "model_ema": MODEL}, MODEL, a_root="model")


def test_any_number_of_experts_is_paired_by_a_few_rules():
    a, b = {}, {}
    for expert in range(100):
        for ours, theirs in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")):
            weight = torch.randn(8, 8, generator=torch.Generator().manual_seed(len(a)))
            a[f"layers.0.mlp.experts.{expert}.{ours}.weight"] = weight
            b[f"h.0.moe.experts.{expert}.{theirs}.weight"] = weight
    (finding,) = samerun.diff(a, b).findings
    assert (finding.cause, len(finding.keys), finding.fix.count("--rename")) == ("renamed", 300, 5)
    assert samerun.diff(a, b, **keywords(finding.fix))


def test_keys_that_share_nothing_point_to_match():
    q, k = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
    assert "samerun match" in samerun.diff({"q": q, "k": k}, {"qk": torch.cat([q, k])}).summary
    assert "samerun match" not in samerun.diff({"q": q, "k": k}, {"q": q, "v": -k}).summary
