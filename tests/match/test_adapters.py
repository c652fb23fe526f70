"""LoRA merges."""

import ml_dtypes
import numpy as np
import pytest

import samerun
from tests.match.models import as_gguf, as_unknown, configured, errors, llama, randn, write_gguf

BASE = {key: array.astype(ml_dtypes.bfloat16) for key, array in llama().items()}
ADAPTED = [key for key in BASE if key.endswith(("q_proj.weight", "down_proj.weight"))]
RANK = 4


def adapter(size=0.05, **config):
    state = {"adapter_config": {"r": RANK, **config}}
    for number, key in enumerate(ADAPTED):
        module, (outputs, inputs) = f"base_model.model.{key.removesuffix('.weight')}", BASE[key].shape
        state[f"{module}.lora_A.weight"] = randn(RANK, inputs, seed=5000 + number, size=size)
        state[f"{module}.lora_B.weight"] = randn(outputs, RANK, seed=6000 + number, size=size)
    return state


def merged(scale, size=0.05):
    factors, state = adapter(size), dict(BASE)
    for key in ADAPTED:
        up, down = (factors[f"base_model.model.{key.removesuffix('.weight')}.lora_{x}.weight"] for x in "BA")
        # The update is rounded before it is added, as some mergers do.
        state[key] = BASE[key] + (scale * up @ down).astype(ml_dtypes.bfloat16)
    return state


@pytest.mark.parametrize(
    ("config", "scale"), [({"lora_alpha": 8}, 2), ({"lora_alpha": 6, "use_rslora": True}, 3), ({}, 0.75)]
)
@pytest.mark.parametrize("convert", [dict, as_unknown])
def test_a_merge_passes_and_the_base_does_not(config, scale, convert):
    report = samerun.match(BASE, convert(merged(scale)), adapter=adapter(**config))
    assert (report.verdict, f"LoRA merged at scale {scale}" in str(report.rules)) == ("pass", True)
    report = samerun.match(BASE, convert(BASE), adapter=adapter(**config))
    assert (set(errors(report)), "update is not in it" in str(report)) == ({"low_rank"}, True)


def test_another_scale_or_no_adapter_fails():
    assert errors(samerun.match(BASE, merged(1), adapter=adapter(lora_alpha=8))) == {"low_rank": set(ADAPTED)}
    assert errors(samerun.match(BASE, merged(1))) == {"low_rank": set(ADAPTED)}


def test_an_update_smaller_than_the_quantization_error_must_still_be_there(tmp_path):
    def judged(state):
        path = write_gguf(
            tmp_path / "b.gguf", as_gguf({key: array.astype("f4") for key, array in state.items()}), "Q4_0"
        )
        return samerun.match(configured(BASE), path, adapter=adapter(0.02, lora_alpha=8))

    assert judged(merged(2, 0.02))
    assert set(errors(judged(BASE))) == {"low_rank"}


@pytest.mark.parametrize(
    "state",
    [
        {"weight": np.ones(3)},
        {"other.lora_A.weight": np.ones((2, 3)), "other.lora_B.weight": np.ones((3, 2))},
        {"lm_head.lora_A.weight": np.ones((2, 3)), "lm_head.lora_B.weight": np.ones((3, 2))},
        adapter() | {"x.lora_magnitude_vector": np.ones(3)},
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(state):
    assert samerun.match(BASE, BASE, adapter=state).verdict == "inconclusive"
