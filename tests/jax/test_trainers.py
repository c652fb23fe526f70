"""The JAX and Keras rows of docs/trainers.md."""

import sys

import pytest

import samerun
from tests.support import ROOT

pytestmark = pytest.mark.slow


def causes_of(example, *flags, **options):
    command = [sys.executable, str(ROOT / f"examples/resume/trainers/with_{example}.py"), "{out}", *flags]
    report = samerun.resume(command, **options)
    assert report.verdict != "inconclusive", report.findings
    return {finding.cause for finding in report.findings if finding.severity == "error"}


@pytest.mark.parametrize(
    ("example", "causes"), [("flax", {"rng"}), ("flax --fixed", set()), ("grain", {"data"}), ("grain --fixed", set())]
)
def test_what_a_job_with_orbax_loses(cached, example, causes):
    assert causes_of(*example.split(), after=[8, 12]) == causes


@pytest.mark.parametrize("backend", ["jax", "torch"])
@pytest.mark.parametrize("callback", [[], ["--model-checkpoint"]])
@pytest.mark.parametrize(("flags", "causes"), [([], {"rng", "data"}), (["--fixed"], set())])
def test_what_keras_loses(cached, monkeypatch, backend, callback, flags, causes):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    assert causes_of("keras", *callback, *flags, after=[8]) == causes
