import json

import pytest

import samerun
from tests.logs.support import read, refusal, series_of

LINES = '{"step": 1, "loss": 2.5}\n{"step": 2, "loss": NaN}\n'
EXPECTED = {"loss": [[1, 2.5], [2, "nan"]]}
SAME = {
    "a.jsonl": LINES,
    "lines.json": LINES,
    "lines.log": LINES,
    "windows.jsonl": ("\n" + LINES).replace("\n", "\r\n").encode("utf-16"),
    "set-up.jsonl": '{"lr": 0.1}\n' + LINES,
    "cut.jsonl": LINES + '{"step": 3, "loss": 1.',
    "quoted.jsonl": '{"Step": "1", "loss": "2.5"}\n{"Step": "2", "loss": "NaN"}\n{"Step": 3, "loss": null}\n',
    "named.jsonl": '{"step": 1, "name": "loss", "value": 2.5}\n{"step": 2, "name": "loss", "value": NaN}\n',
    "array.json": f"[{LINES.replace('}', '},', 1)}]",
    "columns.json": '{"step": [1, 2], "loss": [2.5, NaN]}',
    "ours.json": json.dumps({"series": EXPECTED}),
}
REFUSED = {
    '{"step": 1, "lo\n' + LINES: "line 1 is not valid JSON",
    LINES + "[1]\n" + LINES: "line 3 is not a JSON object",
    LINES + '{"step": 3, "loss": "oops"}\n': "'oops' in 'loss'",
    LINES + '{"step": 3, "loss": 1, "loss": 2}\n': "two values",
    '{"step": 1.5, "loss": 1}\n': "not a step",
    '{"a":' * 100_000 + "1" + "}" * 100_000: "nested too deeply",
}


@pytest.mark.parametrize("name", SAME)
def test_reads_as_the_clean_file(tmp_path, name):
    assert series_of(read(tmp_path, name, SAME[name])) == EXPECTED


@pytest.mark.parametrize("text", REFUSED, ids=REFUSED.values())
def test_refuses_with_the_cause(tmp_path, text):
    assert REFUSED[text] in refusal(read(tmp_path, "a.jsonl", text))


def test_a_null_may_be_a_nan(tmp_path):
    assert "null for NaN (loss)" in str(read(tmp_path, "a.jsonl", LINES + '{"step": 3, "loss": null, "val": null}'))


def test_nested_keys_and_phases(tmp_path):
    text = '{"iter": 1, "mode": "train", "m": {"loss": 1}}\n{"iter": 1, "mode": "val", "m": {"loss": 2}}\n'
    assert series_of(read(tmp_path, "a.jsonl", text)) == {"train/m/loss": [[1, 1]], "val/m/loss": [[1, 2]]}


def test_a_trainer_folder_is_read_from_its_newest_checkpoint(tmp_path):
    for step in (9, 10):
        (tmp_path / f"checkpoint-{step}").mkdir()
        state = {"log_history": [{"step": step, "loss": 1}]}
        (tmp_path / f"checkpoint-{step}" / "trainer_state.json").write_text(json.dumps(state))
    assert series_of(samerun.metrics(tmp_path)) == {"loss": [[10, 1]]}


@pytest.mark.parametrize("loss", [[[1, 2.5], [2, "nan"]], {1: 2.5, 2: float("nan")}, [2.5, float("nan")]])
def test_series_in_memory(loss):
    assert series_of(samerun.metrics({"loss": loss})) == EXPECTED


def test_columns_take_a_named_step(tmp_path):
    columns = {"t": [5, 9], "loss": [2, 1]}
    for report in (samerun.metrics(columns, step="t"), read(tmp_path, "a.json", json.dumps(columns), step="t")):
        assert series_of(report) == {"loss": [[5, 2], [9, 1]]}


@pytest.mark.parametrize("run", [{"loss": [[1, 2, 3]]}, {"loss": 3}, {"loss": ["x"]}, {"loss": []}, 7])
def test_bad_series_in_memory(run):
    assert refusal(samerun.metrics(run))
