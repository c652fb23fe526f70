"""A stored baseline for each test."""

import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

import pytest

import samerun
from samerun.core.report import Report
from samerun.testing.assertions import require
from samerun.testing.plugin.names import in_rank, name_in_file

__tracebackhide__ = True

_LOSS_RULES = ("exact", "rtol", "atol", "max_final_loss")
_LONGEST_NAME = 150
_USED = pytest.StashKey[set[Path]]()


def check_against_baseline(item: pytest.Item, run: Any, *, name: str | None = None, **options: Any) -> Report:
    """`run` and the options are those of `samerun.gate`. A test with several runs gives each a `name`."""
    file, used = _file_for(item, name), item.stash.setdefault(_USED, set())
    add = item.config.getoption("samerun_add")
    if add or item.config.getoption("samerun_update"):
        if file in used:
            raise AssertionError(f"This test records {file} twice. Give each run a name=.")
        used.add(file)
        writes = not in_rank(item) or os.environ["RANK"] == "0"
        # Other ranks only check that the run could be recorded.
        output: dict[str, Any] = {"output": file, "add": add and file.exists()} if writes else {}
        return require(samerun.baseline([run], **output, **options))
    if not file.exists():
        raise AssertionError(f"There is no baseline at {file}. Record one with --samerun-update, and commit it.")
    if _has_one_run(file) and all(options.get(rule) is None for rule in _LOSS_RULES):
        options["exact"] = True  # one run shows no noise to allow for
    try:
        return require(samerun.gate(file, run, **options))
    except AssertionError as error:
        error.add_note("If the change is meant, record the baseline again with --samerun-update.")
        raise


def _file_for(item: pytest.Item, name: str | None) -> Path:
    title = name_in_file(item).replace("::", ".") + (f".{name}" if name else "")
    safe = re.sub(r"[^\w.\[\]=,+-]", "_", title)[:_LONGEST_NAME]
    if safe != title:
        safe += f"-{zlib.crc32(title.encode()):08x}"  # two titles may have become one
    return item.path.parent / str(item.config.getini("samerun_baselines")) / item.path.stem / f"{safe}.json"


def _has_one_run(file: Path) -> bool:
    try:
        return len(json.loads(file.read_bytes())["runs"]) == 1
    except (ValueError, LookupError, TypeError):
        return False  # the gate says what is wrong with it
