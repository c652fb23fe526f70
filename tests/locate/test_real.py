"""Trained weights, whose large activations and sharp attention enlarge rounding errors."""

import pytest

from tests.locate.support import errors, locate_functions

pytestmark = pytest.mark.slow
GPT2, SMOLLM = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("model", "dtype", "change", "module"),
    [
        (GPT2, "float32", "--attention=sdpa", None),
        (GPT2, "bfloat16", "--attention=sdpa", None),
        (GPT2, "float32", "--dtype=bfloat16", None),
        (GPT2, "bfloat16", "--scale=0.9", "transformer.h.1.attn"),
        (SMOLLM, "float32", "--attention=sdpa", None),
        (SMOLLM, "bfloat16", "--attention=sdpa", None),
        (SMOLLM, "float32", "--port=right", None),
        (SMOLLM, "float32", "--port=unpermuted", "blocks.0.attention"),
    ],
)
def test_real_weights(model, dtype, change, module):
    from tests.locate import real

    common = [model, f"--dtype={dtype}", "--shape", "1", "48"]
    try:
        report = locate_functions(
            lambda: real.main([*common, "--attention=eager"]), lambda: real.main([*common, change]), range(1, 2)
        )
    except OSError as error:
        pytest.skip(f"{model} could not be downloaded: {error}")
    assert report.verdict == ("fail" if module else "pass"), str(report)
    assert module is None or errors(report)[0] == ("forward", module)
