import importlib

import pytest


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(importlib.import_module("samerun.checks.seal"), "QUIET_SECONDS", 0)
    monkeypatch.delenv("SAMERUN_REQUIRE_SEAL", raising=False)
