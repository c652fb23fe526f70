"""`@pytest.mark.ranks`: the test stands in here, and runs with its fixtures in a pytest of each rank's own."""

import contextlib
import functools
import pickle
import tempfile
from typing import Any

import pytest

from samerun.core.errors import SamerunError
from samerun.launch.ranks import Failure, Launcher, Outcome, imports_of
from samerun.testing.plugin.inside import XFAILED, Request
from samerun.testing.plugin.names import in_rank, name_in_file

_WORK = "samerun.testing.plugin.inside:run_test"
_LAUNCHER = pytest.StashKey[Launcher]()
_FAILED = {"raised": "failed", "died": "died with", "hung": "hung:"}


def send_to_ranks(item: Any, marker: pytest.Mark) -> None:
    """Skip and xfail marks, reports and time-outs work on the item as on any other."""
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
    arguments = ["--no-cov"] * config.pluginmanager.has_plugin("_cov") + list(map(str, invocation.args))
    with tempfile.TemporaryDirectory(prefix="samerun-test-", ignore_cleanup_errors=True) as folder:
        request = Request(arguments, str(item.path), name_in_file(item), folder)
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


def _conclude(item: pytest.Item, outcome: Outcome) -> None:
    for rank, output in enumerate(outcome.output):
        if item.config.getoption("capture") == "no":
            print("".join(f"[rank {rank}] {line}\n" for line in output.splitlines()), end="")
        else:
            item.add_report_section("call", f"output of rank {rank}", output)
    if failure := outcome.failure:
        if failure.reason.startswith(XFAILED):
            pytest.xfail(failure.reason.removeprefix(XFAILED))
        pytest.fail(_told(failure), pytrace=False)
    if skips := [reason for reason in map(pickle.loads, outcome.results) if reason is not None]:
        raise pytest.skip.Exception(skips[0], _use_item_location=True)


def _told(failure: Failure) -> str:
    lines = failure.traceback
    if failure.kind != "raised":
        # A dumped stack begins with the frames of the rank's own pytest. Each is a place and a line of code.
        ours = {i + j for i, line in enumerate(lines) for j in (0, 1) if _is_harness(line)}
        lines = [line for i, line in enumerate(lines) if i not in ours]
    ranks = f"Rank {failure.ranks[0]}" if len(failure.ranks) == 1 else f"Ranks {', '.join(map(str, failure.ranks))}"
    reason = f": {failure.reason}" if failure.kind == "raised" else f" {failure.reason}"
    return "\n".join([f"{ranks} {_FAILED[failure.kind]}{reason}", "", *lines])


def _is_harness(line: str) -> bool:
    return line.startswith('  File "') and any(folder in line for folder in ("/_pytest/", "/pluggy/"))
