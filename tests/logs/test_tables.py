import pytest

import samerun
from samerun.logs.folders import split
from tests.logs.support import read, refusal, series_of

CLEAN = "step,loss\n500,2.5\n1000,1234.25\n1500,nan\n"
EXPECTED = {"loss": [[500, 2.5], [1000, 1234.25], [1500, "nan"]]}
SAME = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "grouped, German": "step;loss\n500;2,5\n1.000;1.234,25\n1.500;NaN\n",
    "grouped, English": 'step,loss\n500,2.5\n"1,000","1,234.25"\n"1,500",NaN\n',
    "grouped, French": "step;loss\n500;2,5\n1\u202f000;1\u00a0234,25\n1 500;NaN\n",
    "quoted decimal commas": 'step,loss\n500,"2,5"\n1000,"1234,25"\n1500,nan\n',
    "tabs": CLEAN.replace(",", "\t"),
    "aligned by spaces": "step    loss\n 500     2.5\n1000 1234.25\n1500     nan\n",
    "markdown": "| step | loss |\n|---|---|\n| 500 | 2.5 |\n| 1000 | 1234.25 |\n| 1500 | nan |\n",
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 unmarked": CLEAN.encode("utf-16-le"),
    "Windows-1252": ("Größe\n" + CLEAN).encode("cp1252"),
    "title": "Run 7, exported on 3 May\nlr,0.1\n\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "comments": "# step,loss\n# note\n" + CLEAN.partition("\n")[2],
    "empty rows": CLEAN.replace("\n", "\n,\n\n"),
    "upper-case step": CLEAN.replace("step", " STEP "),
    "steps as floats": CLEAN.replace("00,", "00.0,"),
    "index column": ",step,loss\n0,500,2.5\n1,1000,1234.25\n2,1500,nan\n",
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "no final newline": CLEAN.strip(),
    "header repeated": CLEAN.replace("1000", "step,loss\n1000"),
    "units and totals": CLEAN.replace("500,2.5", "count,nats\n500,2.5") + "Total,9\n",
    "newest first": "step,loss\n1500,nan\n1000,1234.25\n500,2.5\n",
    "placeholders": CLEAN + "1600,N/A\n1700,\n1800,-\n",
    "tensors": CLEAN.replace("2.5", "\"tensor(2.5, device='cuda:0')\""),
    "a row a value": "step,metric,value\n500,loss,2.5\n1000,loss,1234.25\n1500,loss,nan\n",
    "cut last row": CLEAN + "16",
    "restart": "step,loss\n500,2.5\n1000,7\n1500,7\n2000,7\n1000,1234.25\n1500,nan\n",
    "a NaN on one rank": CLEAN + "1500,3\n",
}
REFUSED = {
    "step;loss\n1;1,234\n2;2,345\n": "line 2: '1,234' is ambiguous",
    "step;loss\n1;1,5\n2;2.5\n": "both decimal points and decimal commas",
    "step,loss\n1,2.5\n2,2,5\n": "line 3 has 3 cells",
    "step,loss\n1,2\n2,oops\n3,1\n": "line 3: 'oops' in column 'loss'",
    "step,loss\n1,2\n,3\n3,1\n": "line 3 has values",
    ",step,loss\n0,1,2\n1,2;3\n2,3,1\n": "line 3 has values",
    'step,loss\n1,2\n2,"3\n4"\n3,1\n': "in column 'loss' is not a number",
    "step,loss,loss\n1,2,3\n": "two columns are named 'loss'",
    "step,loss\n0.5,2\n": "not a step",
    "run,step,loss\na,1,2\na,2,2\nb,1,3\nb,2,3\n": "holds 2 runs",
    "1,2\n2,1\n": "no header",
    "step,loss\n": "no header",
    "": "empty",
    "PK\x03\x04": "workbook",
}


@pytest.mark.parametrize("name", SAME)
def test_reads_as_the_clean_file(tmp_path, name):
    assert series_of(read(tmp_path, "m.csv", SAME[name])) == EXPECTED


@pytest.mark.parametrize("text", REFUSED)
def test_refuses_with_the_cause(tmp_path, text):
    message = refusal(read(tmp_path, "m.csv", text))
    assert REFUSED[text] in message and "m.csv" in message


@pytest.mark.parametrize(("mark", "value"), [(",", 1.234), (".", 1234)])
def test_the_decimal_mark_comes_from_an_option_or_another_column(tmp_path, mark, value):
    assert series_of(read(tmp_path, "m.csv", "step;loss\n1;1,234\n", decimal=mark))["loss"] == [[1, value]]
    assert series_of(read(tmp_path, "m.csv", f"step;loss;lr\n1;1,234;0{mark}5\n"))["loss"] == [[1, value]]


def test_steps_that_start_again_with_each_epoch_are_counted_on(tmp_path):
    text = "epoch,step,loss\n0,1,4\n0,2,3\n1,1,2\n1,2,1\n"
    assert series_of(read(tmp_path, "m.csv", text))["loss"] == [[1, 4], [2, 3], [3, 2], [4, 1]]


def test_phases_do_not_overwrite_each_other(tmp_path):
    found = series_of(read(tmp_path, "m.csv", "step,split,loss\n1,train,4\n1,val,5\n"))
    assert found == {"train/loss": [[1, 4]], "val/loss": [[1, 5]]}


def test_the_step_column_is_named_or_rows_are_counted(tmp_path):
    assert series_of(read(tmp_path, "m.csv", "t,loss\n5,2\n", step="T")) == {"loss": [[5, 2]]}
    report = read(tmp_path, "m.csv", "t,loss\n5,2\n")
    assert series_of(report)["loss"] == [[1, 2]] and "rows are counted" in str(report)


@pytest.mark.parametrize(
    ("names", "runs"),
    [
        (["a.csv", "b.csv"], ["a.csv", "b.csv"]),
        (["metrics.csv", "predictions.csv"], [""]),
        (["job.out", "job.err"], [""]),
        (["rank0.log", "rank1.log"], [""]),
        (["logs/version_0/metrics.csv", "logs/version_1/metrics.csv"], ["logs/version_0", "logs/version_1"]),
        (["a/trainer_state.json", "b/trainer_state.json", "c/runs/events.out.tfevents.1"], ["a", "b", "c"]),
        (["a/trainer_state.json", "b/runs/events.out.tfevents.1"], ["a", "b"]),
        (["trainer_state.json", "checkpoint-1/trainer_state.json", "runs/x/events.out.tfevents.1"], [""]),
        (["checkpoint-1/trainer_state.json", "runs/x/events.out.tfevents.1"], [""]),
        (["tb/events.out.tfevents.1", "csv/metrics.csv", "wandb/run-1/a.wandb"], [""]),
    ],
)
def test_which_files_are_runs_apart(names, runs):
    assert split(names) == runs


def test_a_table_by_any_name(tmp_path):
    assert series_of(read(tmp_path, "metrics.txt", CLEAN)) == EXPECTED


def test_a_folder_is_one_run_in_parts_but_not_two_runs(tmp_path):
    for name in ("train.csv", "val.csv"):
        (tmp_path / name).write_text(CLEAN)
    assert list(series_of(samerun.metrics(tmp_path))) == ["train/loss", "val/loss"]
    for name in ("train.csv", "val.csv"):
        (tmp_path / name).rename(tmp_path / f"seed-{len(name)}.csv")
    assert "several runs" in refusal(samerun.metrics(tmp_path))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", "step,global_step,loss\n1,,3\n2,2,2\n3,,1\n"),
        ("m.jsonl", '{"step":1,"loss":3}\n{"step":2,"global_step":2,"loss":2}\n{"step":3,"loss":1}\n'),
    ],
)
def test_a_counter_that_few_rows_have_is_not_the_step(tmp_path, name, text):
    assert series_of(read(tmp_path, name, text))["loss"] == [[1, 3], [2, 2], [3, 1]]
