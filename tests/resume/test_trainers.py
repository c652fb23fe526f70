"""The table of docs/trainers.md."""

import pytest

from tests.resume.warm import Warm
from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def warm_trainers():
    server = Warm("transformers.trainer", "lightning", "accelerate", "torchdata.stateful_dataloader")
    yield server
    server.close()


@pytest.mark.parametrize(
    ("example", "mid_epoch", "epochs_end", "causes"),
    [
        ("hf_trainer", "pass", "pass", set()),
        ("hf_trainer --augment", "fail", "pass", {"rng"}),
        ("hf_trainer --augment --fixed", "pass", "pass", set()),
        ("lightning", "fail", "fail", {"rng", "data"}),
        ("lightning --fixed", "pass", "pass", set()),
        ("accelerate", "fail", "pass", {"data"}),
        ("accelerate --fixed", "pass", "pass", set()),
        ("stateful_loader", "fail", "fail", {"rng"}),
        ("stateful_loader --fixed", "pass", "pass", set()),
    ],
)
def test_what_each_trainer_loses(warm_trainers, example, mid_epoch, epochs_end, causes):
    name, *flags = example.split()
    report = warm_trainers("resume", ROOT / f"examples/resume/trainers/with_{name}.py", *flags, after=[8, 12])
    assert [trial["verdict"] for trial in report["comparisons"]] == [mid_epoch, epochs_end], report["findings"]
    assert {finding["cause"] for finding in report["findings"]} == causes
