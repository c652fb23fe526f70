from pathlib import Path

import pytest

from samerun.roundtrip.layouts import parse_layouts
from samerun.roundtrip.matrix import start_hosts
from samerun.roundtrip.run import run_case
from tests.roundtrip.leaks import no_leaks, nothing_left  # noqa: F401

CASES = Path(__file__).parent / "cases"


@pytest.fixture(scope="package")
def hosts():
    with nothing_left(), start_hosts() as running:
        yield running


@pytest.fixture
def check(hosts, monkeypatch):
    """Run a case on hosts that all tests share. Upper-case keywords are environment variables for the case."""

    def run(case, save=(), load=(), *, steps=3, timeout=300, ignore=(), **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return run_case(hosts, CASES / case, parse_layouts(save), parse_layouts(load), steps, timeout, ignore)

    return run
