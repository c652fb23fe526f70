"""Deterministic mode for every test."""

import contextlib
import os
import zlib
from collections.abc import Generator, Iterator

import pytest

from samerun.probe.determinism import deterministic, environment
from samerun.testing.plugin.names import in_rank, name_in_file

_UNDO = pytest.StashKey[contextlib.ExitStack]()


class Determinism:
    def __init__(self, config: pytest.Config) -> None:
        text = str(config.getini("samerun_seed"))
        if not (text.isascii() and text.isdigit() and int(text) < 2**32):
            raise pytest.UsageError(f"samerun_seed must be a whole number from 0 to {2**32 - 1}, not {text!r}")
        self._base = int(text)
        added = environment(self._base, os.environ)
        before = {name: os.environ.get(name) for name in added}
        os.environ.update(added)
        config.add_cleanup(lambda: _restore(before))

    def pytest_report_header(self) -> str:
        return f"samerun: deterministic mode, seed {self._base}"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        # A test for ranks gets the mode there, which spares this process the import of torch.
        elsewhere = item.get_closest_marker("ranks") and not in_rank(item)
        if not elsewhere and not item.get_closest_marker("nondeterministic"):
            item.stash[_UNDO] = deterministic(self._seed(item))
        return (yield)

    @pytest.fixture(autouse=True)
    def _samerun_seed(self, request: pytest.FixtureRequest) -> Iterator[None]:
        """Fixtures of wider scope are made for whichever test comes first, and may draw random numbers."""
        with deterministic(self._seed(request.node)) if _UNDO in request.node.stash else contextlib.nullcontext():
            yield

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        with item.stash.get(_UNDO, contextlib.ExitStack()):
            return (yield)

    def _seed(self, item: pytest.Item) -> int:
        """By the test's name, so that neither the order of tests nor the folder that pytest starts in matters."""
        return (self._base + zlib.crc32(f"{item.path.name}::{name_in_file(item)}".encode())) % 2**32


def _restore(before: dict[str, str | None]) -> None:
    for name, value in before.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
