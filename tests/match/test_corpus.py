"""Conversions by the real converters, each with its true map."""

import json

import pytest

import samerun
from tests.match.models import errors
from tests.render.schema import validate
from tests.support import CORPUS, needs_corpus

FOLDER = CORPUS / "conversions"
CAUSES = {
    "bert-onnx-faulty": "only_a", "bert-onnx-npz-faulty": "only_a", "vit-flax-faulty": "only_b",
    "gemma-gguf-plus-2-faulty": "layout", "llama-gguf-norms-faulty": "layout", "llama-gguf-unpermuted-faulty": "layout",
    "llama-megatron-concatenated-faulty": "layout", "llama-gguf-rope-faulty": "config",
    "llama-fp8-block-faulty": "quantization", "llama-lora-merged": "low_rank",
}  # fmt: skip
pytestmark = needs_corpus


def judged(name, *, reverse=False):
    truth = json.loads((FOLDER / f"{name}.truth.json").read_text())
    return truth, samerun.match(*[FOLDER / truth["a"], FOLDER / truth["b"]][:: -1 if reverse else 1])


@pytest.mark.parametrize("name", sorted(path.name.removesuffix(".truth.json") for path in FOLDER.glob("*.truth.json")))
def test_each_pair_is_judged_right_with_its_true_map(name):
    truth, report = judged(name)
    validate(report.to_dict())
    found = {entry["key"]: set(entry["sources"]) for entry in report.map}
    assert {key: found[key] for key in truth["map"]} == {key: set(own) for key, own in truth["map"].items()}
    if truth["faulty"] or name in CAUSES:
        assert (report.verdict, report.findings[0].cause) == ("fail", CAUSES.get(name, "irregular"))
        assert set(truth["fault_keys"]) <= set(report.findings[0].keys)
    else:
        assert report, str(report)


def test_rows_that_an_export_folds_away_are_named():
    _, report = judged("bert-onnx-dynamo")
    [finding] = [finding for finding in report.findings if finding.cause == "only_a"]
    assert ("position_embeddings" in finding.message, "rows 8:16" in finding.message) == (True, True)


@pytest.mark.parametrize("name", ["llama-megatron", "llama-litgpt", "mixtral-gguf-f16", "vit-flax", "mixtral-stacked"])
def test_the_way_back_passes_too(name):
    _, report = judged(name, reverse=True)
    # float16 has rounded some tiny elements, which bfloat16 cannot get back.
    assert report or ("gguf" in name and set(errors(report)) == {"changed"}), str(report)


@pytest.mark.parametrize("name", ["llama-megatron-faulty", "llama-megatron-concatenated-faulty", "gpt2-linear-faulty"])
def test_the_way_back_fails_too(name):
    assert set(errors(judged(name, reverse=True)[1])) == {CAUSES.get(name, "irregular")}
