"""Fixtures shared by the store contract and the remote tests. The servers start once, whoever asks first."""

import atexit
import functools
import itertools
import shutil
import tempfile

import fsspec
import pytest

from samerun.storage.backends import base
from tests.remote.seaweed import Seaweed
from tests.remote.servers import S3, Web

SERVERS = ["s3", "web", pytest.param("seaweed", marks=pytest.mark.slow)]
_numbers = itertools.count()


@functools.cache
def _s3_server(kind):
    server = kind()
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
    return _fresh_s3(S3, monkeypatch)


@pytest.fixture
def seaweed(monkeypatch):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on PATH")
    return _fresh_s3(Seaweed, monkeypatch)


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return _fresh(_web_server(), monkeypatch)


@pytest.fixture(params=SERVERS)
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def prefix():
    """A folder of this test's own on the shared servers."""
    return f"case{next(_numbers)}"


def _fresh_s3(kind, monkeypatch):
    server = _s3_server(kind)
    # fsspec keeps one client for each set of options, so the endpoint must be among them.
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": server.endpoint})
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)
    return _fresh(server, monkeypatch)


def _fresh(server, monkeypatch):
    monkeypatch.setattr(base, "PAUSES", (0.0,) * len(base.PAUSES))
    server.reset()
    return server
