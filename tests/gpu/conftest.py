import functools

import pytest

from tests.gpu import stand_in


@pytest.fixture
def pretend_gpus(monkeypatch):
    """Call it to become a process with two GPUs, in which CUDA has not started."""
    return functools.partial(stand_in.install, functools.partial(monkeypatch.setattr, raising=False))
