import pytest

from tests.resume.warm import Warm


@pytest.fixture(scope="session")
def compile_cache(tmp_path_factory):
    """Every run of a job compiles the same functions."""
    folder = tmp_path_factory.mktemp("xla")
    return {"JAX_COMPILATION_CACHE_DIR": str(folder), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


@pytest.fixture
def cached(compile_cache, monkeypatch):
    for name, value in compile_cache.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def warm_jax(compile_cache):
    """Not for jobs that use Orbax: tensorstore refuses to work after a fork."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in compile_cache.items():
            patch.setenv(name, value)
        server = Warm("jax", "optax", "flax.nnx")
    yield server
    server.close()
