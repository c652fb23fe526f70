import os
import subprocess
import sys
import textwrap
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

from tests.roundtrip.leaks import no_leaks, nothing_left  # noqa: F401


class Run(NamedTuple):
    status: int
    output: str
    outcomes: dict
    """Each test's name, with "passed", "failure", "error", "skipped" or "xfail"."""
    texts: dict


def run_pytest(folder, *arguments, plugins=("_samerun_pytest",), **files):
    """A real pytest on these files, in a fresh process with only the named plugins."""
    for name, text in {"pytest.ini": "[pytest]", **files}.items():
        (folder / (name if "." in name else f"{name}.py")).write_text(textwrap.dedent(text))
    unwanted = ("PYTEST_", "CUBLAS_", "PYTHONHASHSEED")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    command = [sys.executable, "-m", "pytest", *(f"-p{name}" for name in plugins), "--junitxml=out.xml", *arguments]
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    (folder / "out.xml").unlink(missing_ok=True)
    with nothing_left():
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    outcomes, texts = {}, {}
    for case in ElementTree.parse(folder / "out.xml").iter("testcase") if (folder / "out.xml").exists() else ():
        name, result = case.get("name"), next(iter(case), None)
        outcomes[name] = "passed" if result is None else "xfail" if result.get("type") == "pytest.xfail" else result.tag
        texts[name] = "" if result is None else f"{result.get('message')}\n{result.text}"
    return Run(done.returncode, done.stdout + done.stderr, outcomes, texts)


@pytest.fixture
def suite(tmp_path):
    return lambda *arguments, **files: run_pytest(tmp_path, *arguments, **files)
