import sys
from pathlib import Path

import pytest

import samerun

pytestmark = pytest.mark.slow


def command(arguments):
    return [sys.executable, str(Path(__file__).parent / "jobs/port.py"), *arguments.split()]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("torch", "linen", []),
        ("nnx train", "torch train", []),
        ("torch train", "linen train epsilon", [("forward", "norm")]),
        ("linen", "nnx tanh-gelu", [("forward", "")]),
        ("nnx", "linen weight", [("weights", "down")]),
    ],
)
def test_a_port_is_proved_or_its_fault_located(cached, a, b, expected):
    report = samerun.locate(command(a), command(b))
    errors = [(each.cause, each.details.get("module")) for each in report.findings if each.severity == "error"]
    assert (report.verdict, errors) == ("fail" if expected else "pass", expected), report.findings
