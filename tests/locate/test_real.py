"""Trained weights, whose large activations and sharp attention enlarge rounding errors."""

import functools
import os
import subprocess
import sys

import pytest

from tests.locate.support import errors, locate_functions

pytestmark = pytest.mark.slow
GPT2, SMOLLM = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
DOWNLOAD = """
import sys, huggingface_hub
print(huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.txt", "model.safetensors"]))
"""


@functools.cache
def downloaded(model):
    """The model's folder. This process is kept offline, so another one fetches it."""
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    done = subprocess.run([sys.executable, "-c", DOWNLOAD, model], env=online, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"{model} could not be downloaded")
    return done.stdout.strip()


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

    common = [downloaded(model), f"--dtype={dtype}", "--shape", "1", "48"]
    a, b = [*common, "--attention=eager"], [*common, change]
    report = locate_functions(lambda: real.main(a), lambda: real.main(b), range(1, 2))
    assert report.verdict == ("fail" if module else "pass"), str(report)
    assert module is None or errors(report)[0] == ("forward", module)
