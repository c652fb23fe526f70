"""A restart on another world size."""

import pytest

from tests.render.schema import validate
from tests.resume.cases import Case


def slow(*row):
    return pytest.param(*row, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("switches", "ranks", "verdict", "causes"),
    [
        ("", 1, "pass", []),
        ("lose-optimizer", 1, "fail", ["optimizer"]),
        slow("", 3, "pass", []),
        slow("lose-weights", 1, "fail", ["weights"]),
        slow("lose-position", 3, "fail", ["data"]),
        slow("lose-schedule", 1, "fail", ["hyperparameters"]),
        slow("dropout", 1, "inconclusive", []),
        slow("batch-per-rank", 1, "inconclusive", []),
        slow("fsdp", 3, "pass", []),
        slow("fsdp", 1, "pass", []),
        slow("fsdp lose-optimizer", 3, "fail", ["optimizer"]),
        slow("fsdp lose-weights", 3, "fail", ["weights"]),
    ],
)
def test_a_restart_on_another_world_size(warm, switches, ranks, verdict, causes):
    report = Case("elastic", f"ranks=2 {switches}").run(warm, restart_args=f"ranks={ranks}")
    validate(report)
    errors = [finding["cause"] for finding in report["findings"] if finding["severity"] == "error"]
    assert (report["verdict"], errors) == (verdict, causes), report["findings"]
    assert report["comparisons"][0]["ranks"] == ranks
