"""Formats from another package: the examples of docs/adding-a-format.md, as they stand there."""

import gzip
import json
import re
import sys

import numpy as np
import pytest

import samerun
from samerun.formats import registry
from tests.formats.support import description, only_fault, refusal
from tests.formats.test_files import tar_of
from tests.formats.test_folders import fill
from tests.support import ROOT

ONE_FILE, FOLDER = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "adding-a-format.md").read_text())
WEIGHT = np.arange(6, dtype="f4").reshape(3, 2)
ROWS = b'ROWS\x1d\0\0\0 {"step": 3, "shape": [3, 2]}' + WEIGHT.tobytes()


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source):
        files = {
            "rows_format.py": source,
            "rows-1.dist-info/METADATA": "Name: rows\nVersion: 1\n",
            "rows-1.dist-info/entry_points.txt": "[samerun.formats]\nrows = rows_format\n",
        }
        monkeypatch.syspath_prepend(fill(tmp_path / "site", files))
        registry._plugins.cache_clear()

    yield install
    sys.modules.pop("rows_format", None)
    registry._plugins.cache_clear()


def test_a_file_alone_and_in_archives(install, tmp_path):
    install(ONE_FILE)
    files = {"a.rows": ROWS, "a.gz": gzip.compress(ROWS), "a.tar": tar_of({"a.rows": ROWS})}
    fill(tmp_path, files | {"cut.rows": ROWS[:-1]})
    for name in files:
        assert samerun.diff(tmp_path / name, {"weight": WEIGHT, "step": 3}), name
    only_fault(tmp_path / "cut.rows", "truncated", "cut short")


def test_a_folder(install, tmp_path):
    install(FOLDER)
    index = json.dumps({"shape": [3, 2], "shards": [["0.bin", 0, 1], ["1.bin", 1, 2]]})
    folder = fill(tmp_path / "run", {"rows.json": index, "0.bin": WEIGHT[:1].tobytes(), "1.bin": WEIGHT[1:].tobytes()})
    assert description(folder) == description({"weight": WEIGHT})
    (folder / "1.bin").unlink()
    only_fault(folder, "missing", "1.bin")


@pytest.mark.parametrize("test", ["file.read(1 << 30, 4)", "int(file.head())"])
def test_a_detect_that_trips_over_other_formats_does_not_call_them_damaged(install, samples, test):
    install(ONE_FILE + f"\n\ndef detect(file):\n    return {test}\n")
    assert samerun.verify(samples["zip.pt"])


@pytest.mark.parametrize("source", ["", "def describe(file): ...", "import absent_module"])
def test_a_broken_plugin_is_named_and_the_file_is_not_blamed(install, samples, source):
    install(source)
    assert refusal(samples["zip.pt"], "the format 'rows' .* cannot be loaded").cause == "usage"
