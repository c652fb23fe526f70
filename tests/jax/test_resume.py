"""Planted faults and their healthy twins, in plain JAX, NNX and Linen."""

import sys
from pathlib import Path

import pytest

import samerun

pytestmark = pytest.mark.slow
JOBS = Path(__file__).parent / "jobs"


def errors(report):
    return [finding for finding in report["findings"] if finding["severity"] == "error"]


def assert_proved(report, cause, key):
    assert [(error["cause"], error["confirmed"]) for error in errors(report)] == [(cause, True)], report["findings"]
    assert key is None or key in errors(report)[0]["keys"]


def with_orbax(*flags, **options):
    return samerun.resume([sys.executable, str(JOBS / "with_linen.py"), "{out}", *flags], **options).to_dict()


@pytest.mark.parametrize(
    "job",
    [
        "plain",
        "plain sharded ahead",
        "plain split",
        "plain eager",
        "plain pmap",
        "plain warm-up",
        "with_nnx",
        "with_nnx tree-mode",
    ],
)
def test_a_healthy_job_passes(warm_jax, job):
    name, *flags = job.split()
    report = warm_jax("resume", JOBS / f"{name}.py", *flags, after=[4])
    assert (report["verdict"], report["steps"]) == ("pass", 12), report["findings"]


@pytest.mark.parametrize("form", ["bare", "numpy", "snapshots", "late", "best"])
def test_an_average_in_any_form_must_be_saved(warm_jax, form):
    assert warm_jax("resume", JOBS / "averages.py", form, "saved", after=[8])["verdict"] == "pass"
    report = warm_jax("resume", JOBS / "averages.py", form, after=[8])
    assert [error["cause"] for error in errors(report)] == ["weights"], report["findings"]
    assert {key.partition(".")[0] for key in errors(report)[0]["keys"]} == {"kept"}


@pytest.mark.parametrize(
    ("job", "cause", "key"),
    [
        ("plain key-lost", "rng", "key"),
        ("plain momentum-lost", "optimizer", "momentum.w1"),
        ("plain weights-rounded", "weights", "params.w1"),
        ("plain average-lost", "weights", "average.w1"),
        ("plain sampler-lost", "rng", "sampler"),
        ("plain schedule-lost", "hyperparameters", "train_step.lr"),
        ("plain sharded ahead momentum-lost", "optimizer", "momentum.w1"),
        ("plain split momentum-lost", "optimizer", "momentum.w1"),
        ("plain split key-lost", "rng", "main.key"),
        ("plain eager momentum-lost", "optimizer", "momentum.w1"),
        ("plain pmap key-lost", "rng", "main.key"),
        ("plain scan momentum-lost", "optimizer", "momentum.w1"),
        ("plain warm-up key-lost", "rng", "key"),
        ("with_nnx count", "rng", "model.dropout.rngs.count"),
        ("with_nnx optimizer", "optimizer", "optimizer.opt_state.0.mu.first.kernel"),
        ("with_nnx statistics", "buffers", "model.norm.mean"),
        ("with_nnx params", "weights", "model.first.kernel"),
        ("with_nnx tree-mode count", "rng", "model.dropout.rngs.count"),
    ],
)
def test_a_fault_is_named_and_proved(warm_jax, job, cause, key):
    name, *flags = job.split()
    assert_proved(warm_jax("resume", JOBS / f"{name}.py", *flags, after=[4]), cause, key)


def test_two_faults_are_both_proved(warm_jax):
    report = warm_jax("resume", JOBS / "plain.py", "key-lost", "momentum-lost", after=[4])
    assert [(error["cause"], error["confirmed"]) for error in errors(report)] == [("optimizer", True), ("rng", True)]


def test_steps_inside_a_scan_are_said_to_be_hidden(warm_jax):
    report = warm_jax("resume", JOBS / "plain.py", "scan", after=[4])
    assert report["verdict"] == "pass"
    assert any("lax.scan" in note for note in report["not_covered"])


@pytest.mark.parametrize(
    ("flags", "options", "causes"),
    [
        ([], {"kill": "sigterm"}, set()),
        (["key-lost"], {"kill": "sigterm"}, {"rng"}),
        ([], {"kill": "during-save"}, set()),
        (["in-place"], {"kill": "during-save"}, {"checkpoint"}),
        ([], {"kills": 2}, set()),
        ([], {"steps": 2, "after": [4]}, set()),
    ],
)
def test_each_kind_of_kill(warm_jax, flags, options, causes):
    report = warm_jax("resume", JOBS / "plain.py", *flags, **options)
    assert report["verdict"] == ("fail" if causes else "pass"), report["findings"]
    assert {error["cause"] for error in errors(report)} == causes


@pytest.mark.parametrize(("flags", "causes"), [([], []), (["unseeded"], ["rng"])])
def test_repeat(warm_jax, flags, causes):
    report = warm_jax("repeat", JOBS / "plain.py", *flags)
    assert report["verdict"] == ("fail" if causes else "pass")
    assert [error["cause"] for error in errors(report)] == causes


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["eager-optax"], {"after": [6]}),
        ([], {"kills": 2, "after": [3]}),
        ([], {"kill": "during-save"}),
        ([], {"kill": "sigterm", "after": [4]}),
    ],
)
def test_linen_with_asynchronous_saves_passes(cached, flags, options):
    report = with_orbax(*flags, **options)
    assert report["verdict"] == "pass", report["findings"]
    if "kills" in options:
        assert [trial["resumed_step"] for trial in report["comparisons"]] == [3, 6]


@pytest.mark.parametrize(
    ("flags", "cause", "key"),
    [
        ("key", "rng", "state.key"),
        ("position", "data", None),
        ("batch_stats", "buffers", "state.batch_stats.BatchNorm_0.mean"),
        ("average", "weights", "state.average.Dense_0.kernel"),
        ("eager-optax opt_state", "optimizer", "opt_state.0.mu.Dense_0.kernel"),
    ],
)
def test_linen_with_asynchronous_saves_fails(cached, flags, cause, key):
    assert_proved(with_orbax(*flags.split(), after=[6]), cause, key)
