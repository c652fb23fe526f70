import json
import sys
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import save_file

from samerun.cli.main import main


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def report(self):
        return json.loads(self.out)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current folder: `b` is `a` but for a millionth in `bias`."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    for name in ("NO_COLOR", "FORCE_COLOR", "GITHUB_STEP_SUMMARY"):
        monkeypatch.delenv(name, raising=False)
    state = {"weight": np.arange(12.0).reshape(3, 4), "bias": np.ones(4)}
    save_file(state, "a.safetensors")
    save_file(state | {"bias": state["bias"] + 1e-6}, "b.safetensors")
    return tmp_path


@pytest.fixture
def samerun(project, monkeypatch, capsys):
    """Runs the command line in this process, which is quicker than `tests.support.cli`."""

    def run(line, *more):
        monkeypatch.setattr(sys, "argv", ["samerun", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as exited:
            main()
        return Done(exited.value.code or 0, *capsys.readouterr())

    return run
