"""One test, in one rank: pytest runs again with the user's own arguments, and collects only that test."""

import contextlib
import faulthandler
import io
import sys
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from samerun.testing.plugin.names import RANK_PLUGIN, name_in_file

if TYPE_CHECKING:
    from samerun.launch.ranks.rank import Rank


# The pytest that the user started selects, distributes, debugs and reports.
_OVERRIDES: dict[str, object] = {
    **dict.fromkeys(("xmlpath", "htmlpath", "report_log", "log_file", "pastebin", "maxprocesses"), None),
    **dict.fromkeys(("usepdb", "trace", "lf", "stepwise", "stepwise_skip", "cacheclear", "distload"), False),
    **dict.fromkeys(("json_report", "looponfail", "pyargs"), False),
    **dict.fromkeys(("numprocesses", "reruns"), 0),
    "dist": "no",
    "tx": [],
    "keyword": "",
    "markexpr": "",
    "deselect": None,
    "splits": None,
    "group": None,
}


class RankedTest(NamedTuple):
    arguments: list[str]
    file: str
    name: str
    folder: str


def run_test(rank: "Rank", request: RankedTest) -> str | None:
    """Run the test in this rank. Returns the reason if it skipped itself."""
    plugin, chatter = _InRank(rank, request), io.StringIO()
    arguments = list(request.arguments)
    # Plugins were imported before the fork, which pytest would warn of. Ours must come after the user's options.
    end = arguments.index("--") if "--" in arguments else len(arguments)
    arguments[end:end] = ["-s", "-W", "ignore::pytest.PytestAssertRewriteWarning"]
    with contextlib.redirect_stdout(chatter):
        pytest.main(arguments, plugins=[plugin])
    if not plugin.found:
        reason = f"it found no test {request.name}. Is the test's id the same in every process?"
        rank.fail(reason, chatter.getvalue().splitlines())
    elif not plugin.finished:
        rank.fail("pytest stopped before the test had ended", chatter.getvalue().splitlines())
    return plugin.skipped


class _InRank:
    def __init__(self, rank: "Rank", request: RankedTest) -> None:
        self.__name__ = RANK_PLUGIN
        self.found = self.finished = False
        self.skipped: str | None = None
        self._rank, self._request, self._stdout = rank, request, sys.stdout

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update({name: value for name, value in _OVERRIDES.items() if name in config.option})
        config.option.basetemp = f"{self._request.folder}/rank{self._rank.number}"
        config.args = [self._request.file]
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if name_in_file(item) == self._request.name][:1]
        self.found = bool(items)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        # pytest has pointed the handler for crashes elsewhere.
        with open(self._rank.file("stack"), "a") as stack, contextlib.redirect_stdout(self._stdout):
            faulthandler.enable(stack, all_threads=False)
            self._rank.enter("test")
            return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.finished |= report.when == "teardown"
        # A failure is told at once: teardown may wait for ranks that wait for this one.
        if report.skipped and hasattr(report, "wasxfail"):
            self._rank.fail(report.wasxfail.removeprefix("reason: "), [], expected=True)
        elif report.skipped and isinstance(report.longrepr, tuple):
            self.skipped = report.longrepr[2].removeprefix("Skipped: ")
        elif report.failed and not report.longreprtext.startswith("[XPASS(strict)]"):
            crash = getattr(report.longrepr, "reprcrash", None)
            lines = report.longreprtext.splitlines()
            self._rank.fail((crash.message if crash else report.longreprtext).partition("\n")[0], lines)

    @pytest.fixture
    def tmp_path(self) -> Path:
        """One folder for all ranks, as a checkpoint needs."""
        path = Path(self._request.folder, "shared").resolve()
        path.mkdir(exist_ok=True)
        return path
