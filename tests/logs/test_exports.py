import json

import pytest

from tests.logs.support import read, refusal, series_of

EXPECTED = {"loss": [[0, 2.5], [1, 1.5]]}
WANDB = '"Step"{}\n"0"{}\n"1"{}\n'


PANDAS = {
    "columns": '{"loss":{"0":2.5,"1":1.5}}',
    "columns, with a step": '{"step":{"7":0,"8":1},"loss":{"7":2.5,"8":1.5}}',
    "index": '{"0":{"loss":2.5},"1":{"loss":1.5}}',
    "split": '{"columns":["loss"],"index":[0,1],"data":[[2.5],[1.5]]}',
}


@pytest.mark.parametrize("orient", PANDAS)
def test_pandas(tmp_path, orient):
    assert series_of(read(tmp_path, "a.json", PANDAS[orient])) == EXPECTED


@pytest.mark.parametrize(
    ("name", "tag"), [("run-a-tag-nll (1).json", "nll"), ("loss.json", "loss"), ("a.json", "value")]
)
def test_tensorboards_download(tmp_path, name, tag):
    report = read(tmp_path, name, json.dumps([[1.7e9, 0, 2.5], [1.7e9 + 3, 1, "NaN"]]))
    assert series_of(report) == {tag: [[0, 2.5], [1, "nan"]]} and report.e2e_seconds == 3


def wandb_export(*runs):
    names = "".join(f',"{run} - loss{bound}"' for run in runs for bound in ("", "__MIN", "__MAX"))
    return WANDB.format(names, ',"2.5"' * 3 * len(runs), ',"1.5"' * 3 * len(runs))


def test_wandb_columns_lose_the_runs_name(tmp_path):
    assert series_of(read(tmp_path, "a.csv", wandb_export("calm - lake-1"))) == EXPECTED


def test_one_run_of_a_wandb_export(tmp_path):
    text = wandb_export("a", "b")
    assert "holds 2 runs" in str(read(tmp_path, "a.csv", text))
    assert series_of(read(tmp_path, "a.csv", text, run_id="b")) == EXPECTED
    assert "no run is named 'c'" in refusal(read(tmp_path, "a.csv", text, run_id="c"))
