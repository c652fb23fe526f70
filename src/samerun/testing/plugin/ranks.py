"""`@pytest.mark.ranks`: the test stands in here, and runs with its fixtures in a pytest of each rank's own."""

import contextlib
import functools
import pickle
import tempfile
from typing import Any

import pytest

from samerun.core.errors import SamerunError
from samerun.launch.ranks import Failure, JobOutcome, Launcher, imports_of
from samerun.testing.plugin.inside import RankedTest
from samerun.testing.plugin.names import in_rank, name_in_file

_WORK = "samerun.testing.plugin.inside:run_test"
_LAUNCHER = pytest.StashKey[Launcher]()
_FAILED = {"raised": "failed", "died": "died with", "hung": "hung:"}


def send_to_ranks(item: Any, marker: pytest.Mark) -> None:
    """Make the item run its test in ranks. Skip and xfail marks, reports and time-outs work on it as on any other."""
    if not in_rank(item):
        item.setup = item.teardown = lambda: None
        item.runtest = functools.partial(_run, item, marker)


def _options(world_size: int, *, backend: str | None = "auto", timeout: float = 300) -> dict[str, Any]:
    if type(world_size) is not int or world_size < 1 or not timeout > 0:
        raise TypeError("the world size must be a whole number of 1 or more, and the time-out positive")
    return {"world": world_size, "backend": backend, "timeout": timeout}


def _run(item: pytest.Item, marker: pytest.Mark) -> None:
    try:
        options = _options(*marker.args, **marker.kwargs)
    except TypeError as error:
        problem = str(error).removeprefix("_options() ")
        raise pytest.fail.Exception(f"Wrong use of @pytest.mark.ranks: {problem}", pytrace=False) from None
    config, invocation = item.config, item.config.invocation_params
    arguments = list(map(str, invocation.args))
    if config.pluginmanager.has_plugin("_cov"):
        arguments.insert(0, "--no-cov")
    with tempfile.TemporaryDirectory(prefix="samerun-test-", ignore_cleanup_errors=True) as folder:
        request = RankedTest(arguments, str(item.path), name_in_file(item), folder)
        try:
            with contextlib.chdir(invocation.dir):
                outcome = _launcher(config).run(_WORK, request, imports=imports_of(item.path), **options)
        except SamerunError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
    _conclude(item, outcome)


def _launcher(config: pytest.Config) -> Launcher:
    if _LAUNCHER not in config.stash:
        config.stash[_LAUNCHER] = Launcher()
        config.add_cleanup(config.stash[_LAUNCHER].close)
    return config.stash[_LAUNCHER]


def _conclude(item: pytest.Item, outcome: JobOutcome) -> None:
    for rank, output in enumerate(outcome.output):
        if item.config.getoption("capture") == "no":
            print("".join(f"[rank {rank}] {line}\n" for line in output.splitlines()), end="")
        else:
            item.add_report_section("call", f"output of rank {rank}", output)
    failure = outcome.failure
    if failure:
        if failure.expected:
            pytest.xfail(failure.reason)
        pytest.fail(_failure_text(failure), pytrace=False)
    for reason in map(pickle.loads, outcome.results):
        if reason is not None:
            raise pytest.skip.Exception(reason, _use_item_location=True)


def _failure_text(failure: Failure) -> str:
    lines = failure.traceback
    if failure.kind != "raised":
        # A dumped stack begins with the frames of the rank's own pytest. Each is a place and a line of code.
        places = {i for i, line in enumerate(lines) if _is_harness(line)}
        lines = [line for i, line in enumerate(lines) if i not in places and i - 1 not in places]
    ranks = f"Rank {failure.ranks[0]}" if len(failure.ranks) == 1 else f"Ranks {', '.join(map(str, failure.ranks))}"
    reason = f": {failure.reason}" if failure.kind == "raised" else f" {failure.reason}"
    return "\n".join([f"{ranks} {_FAILED[failure.kind]}{reason}", "", *lines])


def _is_harness(line: str) -> bool:
    return line.startswith('  File "') and any(folder in line for folder in ("/_pytest/", "/pluggy/"))
