"""Phases, epochs and units in the layouts of well-known trainers; and that every number is accounted for."""

import json

import pytest

import samerun
from samerun.logs import Reading, read_run
from tests.logs.support import read, scalar, series_of, write_events

# A training line, with the epoch, the step within it and a loss; and what is printed after each epoch.
EPOCHS = {
    "mmengine": ("Epoch(train) [{e}][{i}/4]  time: 0.3  loss: {loss}", "Epoch(val) [{e}][2/2]  time: 0.1  loss: 99"),
    "torchvision": ("Epoch: [{e}]  [{i}/4]  loss: {loss} (7.0)", "Test:  [0/9]  loss: 99\nTest:  [8/9]  loss: 99"),
    "timm": ("Train: {e} [   {i}/4 ( 52%)]  Loss: {loss} (7.0)", "Test: [   9/9]  Loss: 99 (7.0)"),
    "swin": ("(main.py 186): INFO Train: [{e}/3][{i}/4]\teta 0:00:03\tloss {loss}", "Test: [0/2]\tLoss 99"),
    "mnist": ("Train Epoch: {e} [{i}/4 (33%)]\tLoss: {loss}", "Test set: Average loss: 99"),
    "tutorial": ("[{e},     {i}] loss: {loss}", "Accuracy: 55 %"),
    "keras": (" {i}/4 ━━━━ 0s 3ms/step - loss: {loss}", "Epoch {next}/3"),
    "bar": ("Epoch {e}: 25%|█ | {i}/4 [00:01, 9.00it/s, loss={loss}]", "Epoch {e}: 0%| | 0/4 [?it/s, loss={loss}]"),
    "no epoch": ("step {i} loss {loss}", "saved"),
    "no word for the phase": ("Epoch {e} step {i} loss: {loss} lr: 0.1", "Holdout {e} step 2 loss: 99 acc: 0.5"),
    "sentences": ("Epoch {e}, Step {i}, loss is {loss}.", "Epoch {e}, val loss is 99."),
    "mmcv": ('{{"epoch": {e}, "iter": {i}, "loss": {loss}}}', '{{"epoch": {e}, "iter": 3, "loss": 99, "ap": 1}}'),
}  # fmt: skip
LOSSES = [[step, 20.5 - step] for step in range(1, 13)]


def epochs(layout, losses=LOSSES):
    train, after = EPOCHS[layout]
    lines = ["Epoch 1/3"] if layout == "keras" else []
    for step, loss in losses:
        epoch, i = divmod(step + 3, 4)
        lines.append(train.format(e=epoch, i=i + 1, loss=loss))
        if i == 3:
            lines.append(after.format(e=epoch, next=epoch + 1, loss=loss))
    return "\n".join(lines) + "\n"


def run_of(folder, name, text):
    (folder / name).write_text(text)
    return read_run(folder / name, Reading())


@pytest.mark.parametrize("layout", EPOCHS)
def test_every_epoch_is_kept_and_validation_stays_apart(tmp_path, layout):
    assert series_of(read(tmp_path, "a.log", epochs(layout)))["loss"] == LOSSES


@pytest.mark.parametrize("layout", EPOCHS.keys() - {"mmcv", "sentences"})
def test_gate_sees_a_nan_in_an_early_epoch(tmp_path, layout):
    (tmp_path / "good.log").write_text(epochs(layout))
    (tmp_path / "bad.log").write_text(epochs(layout, [[s, "nan" if s == 6 else v] for s, v in LOSSES]))
    assert samerun.baseline(tmp_path / "good.log", output=tmp_path / "b.json", loss="loss")
    assert samerun.gate(tmp_path / "b.json", tmp_path / "good.log", rtol=0.2).verdict == "pass"
    assert samerun.gate(tmp_path / "b.json", tmp_path / "bad.log", rtol=0.2).verdict == "fail"


def test_a_restart_into_an_earlier_epoch(tmp_path):
    abandoned = epochs("mmengine", [*LOSSES[:6], *([step, 77] for step in range(7, 11))])
    run = run_of(tmp_path, "a.log", abandoned + epochs("mmengine", LOSSES[6:]))
    assert run.series["loss"].points() == LOSSES
    assert ("superseded", "loss", 4, 0, 7) in run.dropped
    assert any("loss: 4 of 16 superseded" in note for note in run.notes)


def test_a_global_step_is_not_counted_on_whatever_the_epochs_say(tmp_path):
    lines = [f"Beginning of Epoch {s // 4 + 1}\nepoch={s // 4}/global_step={s}, loss={loss}\n" for s, loss in LOSSES]
    assert series_of(read(tmp_path, "a.log", "".join(lines)))["loss"] == LOSSES


@pytest.mark.parametrize("step", [20, 25])
def test_a_validation_line_with_the_same_fields(tmp_path, step):
    text = f"step: 10 loss: 3 tps: 7\nstep: 20 loss: 2 tps: 7\nvalidate step: {step} loss: 9 tps: 21\n"
    found = series_of(read(tmp_path, "a.log", text + "step: 30 loss: 1 tps: 7\n"))
    assert found["loss"] == [[10, 3], [20, 2], [30, 1]]
    assert (found["validate loss"], found["validate tps"]) == ([[step, 9]], [[step, 21]])


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_records_of_another_shape_that_count_epochs(tmp_path, name):
    rows = []
    for step, loss in LOSSES:
        rows.append({"step": step, "loss": loss, "time": 0.3})
        if step % 4 == 0:
            rows.append({"step": step // 4, "time": 0.1, "acc": 1})
    lines = map(json.dumps, rows)
    if name == "a.csv":
        keys = ["step", "loss", "time", "acc"]
        lines = [",".join(keys), *(",".join(str(row.get(key, "")) for key in keys) for row in rows)]
    report = read(tmp_path, name, "\n".join(lines) + "\n")
    assert series_of(report)["time"] == [[step, 0.3] for step, _ in LOSSES]
    assert report.fields == {"kept": 30, "superseded": 0, "not_understood": 0, "blank": 0}


@pytest.mark.parametrize("line", ["{day} step {s} loss: {loss}", "step {s} loss: {loss}{extra}"])
def test_a_line_that_varies_is_one_series(tmp_path, line):
    lines = [
        line.format(s=s, loss=v, day="Mon" if s < 5 else "Tue", extra=" norm: 1" * (s % 3 == 0)) for s, v in LOSSES
    ]
    assert series_of(read(tmp_path, "a.log", "\n".join(lines)))["loss"] == LOSSES


@pytest.mark.parametrize(("printed", "step"), [("1e+06", 10**6), ("1.0002e+06", 1000200), ("2K", 2000)])
def test_a_rounded_step_is_no_restart(tmp_path, printed, step):
    found = series_of(read(tmp_path, "a.log", f"step:800 loss:2\nstep:{printed} loss:1\n"))
    assert found == {"loss": [[800, 2], [step, 1]]}


FIELDS = {
    "micro_step=4/step=1 eval/c4/loss=2.5": ({"micro_step": 4, "eval/c4/loss": 2.5}, {}),
    "iter 1: loss 5.3, time\u00a0220.5ms, mfu 30.0%": ({"loss": 5.3, "time": 220.5, "mfu": 30}, {"time": "ms"}),
    "step 1/9 | norm 1.5 | 44.5 ms | 41.0% bf16 MFU | 910 tok/s": (
        {"norm": 1.5, "time": 44.5, "bf16 mfu": 41, "tok/s": 910},
        {"time": "ms"},
    ),
    "iteration 1/ 9 | time per iteration (ms): 15.5 | number of nan iterations: 0 |": (
        {"time per iteration (ms)": 15.5, "number of nan iterations": 0},
        {"time per iteration (ms)": "ms"},
    ),
    "[timer.py:264] v 0.16.2 step=1 train acc: 1 | acc: 2 | acc: 3": ({"train acc": 1, "acc": 2, "acc (2)": 3}, {}),
    " 1%| | 1/90 [00:04<05:56, 4.00s/it, loss=2.5]": ({"loss": 2.5, "it/s": 0.25}, {}),
}


@pytest.mark.parametrize("line", FIELDS)
def test_fields_and_their_units(tmp_path, line):
    report, (values, units) = read(tmp_path, "a.log", line + "\n"), FIELDS[line]
    assert series_of(report) == {name: [[1, value]] for name, value in values.items()}
    assert report.units == units and report.fields["not_understood"] == 0


NAN_LEFT_OUT = {
    "restart.log": "step 1 loss: 3\nstep 2 loss: {}\nstep 3 loss: 1\nstep 2 loss: 2\n",
    "unnamed.log": "step 1 loss: 3 parts: [1.0, {}]\n",
    "columns.log": "step 1 loss: 3\n  0.5  {}  0.7\n",
    "units.log": "step 1 loss: 3 x: 1ab\nstep 2 loss: 3 x: {}\n",
    "early.log": "loss: {}\nstep 1 loss: 3\nstep 2 loss: 3\n",
    "list.jsonl": '{{"step": 1, "loss": 3, "parts": [1.0, {}]}}\n',
    "totals.csv": "step,loss\n1,3\n2,2\nmean,{}\n",
}


@pytest.mark.parametrize("name", NAN_LEFT_OUT)
@pytest.mark.parametrize(("value", "nonfinite"), [("NaN", 1), ("1.5", 0)])
def test_a_nan_that_is_in_no_series_is_on_record(tmp_path, name, value, nonfinite):
    run = run_of(tmp_path, name, NAN_LEFT_OUT[name].format(value))
    assert run.dropped and sum(entry.nonfinite for entry in run.dropped) == nonfinite


def test_a_nan_in_an_abandoned_event_file_is_on_record(tmp_path):
    write_events(tmp_path, [scalar("loss", 1, 3), scalar("loss", 2, float("nan"))])
    write_events(tmp_path, [scalar("loss", 2, 2)], opened=10)
    assert read_run(tmp_path, Reading()).dropped == [("superseded", "loss", 1, 1, 2)]


def test_empty_cells_count_only_in_rows_of_the_same_kind(tmp_path):
    text = "step,loss,lr,val\n1,3,0.1,\n2,,0.1,\n3,2,0.1,\n3,,,9\n4,1,0.1,\n"
    assert run_of(tmp_path, "a.csv", text).dropped == [("blank", "loss", 1, 0, 2)]


def test_an_unclear_rare_field_does_not_cost_the_log(tmp_path):
    report = read(tmp_path, "a.log", epochs("mmengine") + "copypaste: 1.5,2.5,3.5\n")
    assert series_of(report)["loss"] == LOSSES and "'copypaste' was left out" in str(report)


def test_records_without_a_step_are_split_by_shape(tmp_path):
    records = [{"loss": 3, "lr": 1}, {"loss": 99, "acc": 1}, {"loss": 2, "lr": 1}, {"loss": 1, "lr": 1, "norm": 5}]
    series = series_of(read(tmp_path, "a.jsonl", "\n".join(map(json.dumps, records))))
    assert (series["loss"], series["loss (with acc)"]) == ([[1, 3], [2, 2], [3, 1]], [[1, 99]])


@pytest.mark.parametrize(
    ("name", "header", "row"), [("a.csv", "step,took\n", "{},{}\n"), ("a.jsonl", "", '{{"step": {}, "took": "{}"}}\n')]
)
def test_times_with_units_in_cells(tmp_path, name, header, row):
    rows = [row.format(step, time) for step, time in enumerate(["500ms", "1.5 s", "nanms", "2min"])]
    series = series_of(read(tmp_path, name, header + "".join(rows)))
    assert series["took"] == [[0, 0.5], [1, 1.5], [2, "nan"], [3, 120]]
    assert read_run(tmp_path / name, Reading()).units == {"took": "s"}


def test_a_field_that_names_a_shape_does_not_make_a_loss(tmp_path):
    lines = "{'loss': 2.5, 'epoch': 0.1}\n" * 4 + "{'eval_loss': 3.5, 'epoch': 0.1}\n"
    (tmp_path / "a.log").write_text(lines * 3)
    assert list(samerun.baseline(tmp_path / "a.log").baseline["series"]) == ["loss", "eval_loss"]


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [("a.csv", "step,set,loss\n", "{},{},{}\n"), ("a.jsonl", "", '{{"step": {}, "type": "{}", "loss": {}}}\n')],
)
def test_a_phase_is_known_by_its_values(tmp_path, name, header, row):
    rows = [row.format(*cells) for cells in [(1, "train", 3), (2, "train", 2), (2, "val", 99)]]
    series = series_of(read(tmp_path, name, header + "".join(rows)))
    assert series == {"train/loss": [[1, 3], [2, 2]], "val/loss": [[2, 99]]}


def test_a_letter_in_brackets_is_a_heading(tmp_path):
    text = "".join(f"[G] step {step} loss 1\n[D] step {step} loss 9\n" for step in (1, 2))
    assert series_of(read(tmp_path, "a.log", text)) == {"loss": [[1, 1], [2, 1]], "d loss": [[1, 9], [2, 9]]}


def test_nan_is_not_taken_for_a_name(tmp_path):
    report = read(tmp_path, "a.log", "step 1 loss 2.5 | 0.5 12\nstep 2 loss 2.5 | nan 12\n")
    assert list(report.series) == ["loss"] and "NaN or infinity is among" in str(report)
