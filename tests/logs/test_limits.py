"""Each limit refuses what is past it, and lets through what is not."""

import json

import pytest

import samerun
from samerun.logs import limits
from tests.logs.support import read, refusal, series_of


def names(count):
    return [chr(ord("a") + i // 26) + chr(ord("a") + i % 26) + "x" for i in range(count)]


LOGS = [
    ("BYTES", "a.log", lambda n: "a=1\n" + " " * n),
    ("LINES", "a.log", lambda n: "a=1" + "\r" * n),
    ("VALUES", "a.log", lambda n: "a=1 " * n),
    ("VALUES", "a.csv", lambda n: "step,a\n1,2" + "," * n),
    ("VALUES", "a.csv", lambda n: "step a\n" + "1     2\n" * n),
    ("VALUES", "a.csv", lambda n: "step,a,b,c\n1,2,3,4\n" + "1\n" * (n // 3)),
    ("VALUES", "a.jsonl", lambda n: '{"a": 1}\n' * n),
    ("VALUES", "a.json", lambda n: json.dumps({"a": [1] * n})),
    ("SERIES", "a.log", lambda n: " ".join(f"{name}=1" for name in names(n))),
    ("SERIES", "a.csv", lambda n: ",".join(names(n)) + "\n" + "1," * n),
    ("SERIES", "a.csv", lambda n: "step,metric,value\n" + "".join(f"1,{name},2\n" for name in names(n))),
    ("SERIES", "a.jsonl", lambda n: json.dumps(dict.fromkeys(names(n), 1))),
    ("SERIES", "a.jsonl", lambda n: "\n".join(json.dumps({"mode": name, "a": 1}) for name in names(n))),
    ("SERIES", "a.json", lambda n: json.dumps(dict.fromkeys(names(n), (1, 2)))),
    ("WORDING", "a.log", lambda n: "".join(f"{name} a=1\n" for name in names(n // 3))),
]


def lower(monkeypatch, limit):
    monkeypatch.setattr(limits, limit, getattr(limits, limit)._replace(default=100))


@pytest.mark.parametrize(("limit", "name", "text"), LOGS)
def test_limits(tmp_path, monkeypatch, limit, name, text):
    lower(monkeypatch, limit)
    assert read(tmp_path, name, text(9))
    assert f"{name}: the file is past the limit of 100 " in refusal(read(tmp_path, name, text(101)))
    monkeypatch.setenv("SAMERUN_LOG_LIMITS", "100")
    assert "limit" not in read(tmp_path, name, text(101)).summary.replace(str(tmp_path), "")


def test_a_line_that_repeats_but_for_its_digits_counts_once(tmp_path, monkeypatch):
    lower(monkeypatch, "WORDING")
    text = "".join(f"step {step} loss: {step}\n" for step in range(100, 1000))
    assert len(series_of(read(tmp_path, "a.log", text))["loss"]) == 900


def test_a_baseline_that_could_not_be_read_is_not_written(tmp_path, monkeypatch):
    lower(monkeypatch, "VALUES")
    assert "limit" in refusal(samerun.baseline({"loss": range(1, 200)}, output=tmp_path / "b.json"))
    assert not list(tmp_path.iterdir())
