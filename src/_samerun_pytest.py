"""The pytest plugin's entry point. It imports nothing of samerun until a test suite asks for one of its features."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from samerun.core.report import Report


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("samerun")
    deterministic = "Run every test in deterministic mode, with a seed of its own."
    group.addoption("--samerun-deterministic", action="store_true", help=deterministic)
    group.addoption("--samerun-update", action="store_true", help="Record each test's baseline anew from this run.")
    group.addoption("--samerun-add", action="store_true", help="Add this run to each test's baseline.")
    parser.addini("samerun_deterministic", deterministic, type="bool", default=False)
    parser.addini("samerun_seed", "Added to each test's seed.", default="0")
    parser.addini("samerun_baselines", "The folder of baselines, from each test file's folder.", default="baselines")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # A conftest.py may start CUDA or OpenMP, which read their variables once.
    if early_config.known_args_namespace.samerun_deterministic or early_config.getini("samerun_deterministic"):
        _start_deterministic_mode(early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ranks(world_size, backend='auto', timeout=300): run in fresh real ranks")
    config.addinivalue_line("markers", "nondeterministic: leave this test out of samerun's deterministic mode")
    if config.getoption("samerun_update") and config.getoption("samerun_add"):
        raise pytest.UsageError("--samerun-update and --samerun-add cannot be used together")
    if config.getoption("samerun_deterministic") or config.getini("samerun_deterministic"):
        _start_deterministic_mode(config)  # for a plugin that a conftest.py named, this is the first chance


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if marker := item.get_closest_marker("ranks"):
        from samerun.testing.plugin.ranks import send_to_ranks

        send_to_ranks(item, marker)


@pytest.fixture
def samerun_baseline(request: pytest.FixtureRequest) -> "Callable[..., Report]":
    """`samerun_baseline(run, name=None, **options)` gates a run against this test's stored baseline."""
    from samerun.testing.plugin.baselines import check_against_baseline

    return functools.partial(check_against_baseline, request.node)


def _start_deterministic_mode(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin("samerun-deterministic"):
        from samerun.testing.plugin.determinism import Determinism

        config.pluginmanager.register(Determinism(config), "samerun-deterministic")
