"""Fixtures shared by the store contract and the remote tests. The servers start once, whoever asks first."""

import atexit
import functools
import itertools
import tempfile

import pytest

from samerun.storage.backends import base
from tests.remote.servers import S3, Web

_numbers = itertools.count()


@functools.cache
def _s3_server():
    server = S3()
    atexit.register(server.stop)
    return server


@functools.cache
def _web_server():
    folder = tempfile.TemporaryDirectory()
    server = Web(folder.name)
    atexit.register(lambda: (server.stop(), folder.cleanup()))
    return server


@pytest.fixture
def s3(monkeypatch):
    server = _s3_server()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)
    return _fresh(server, monkeypatch)


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return _fresh(_web_server(), monkeypatch)


@pytest.fixture(params=["s3", "web"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def prefix():
    """A folder of this test's own on the shared servers."""
    return f"case{next(_numbers)}"


def _fresh(server, monkeypatch):
    monkeypatch.setattr(base, "PAUSES", (0.0,) * len(base.PAUSES))
    server.reset()
    return server
