import pytest

from tests.logs.support import read, refusal, series_of

LINES = {
    "Starting step loop now\ntest.py step 10 loss 2.5": {"loss": 2.5},
    "INFO step 10/120 | loss: 2.5 | lr: 1e-3": {"loss": 2.5, "lr": 0.001},
    "2026-01-02 12:30:45,123 host 10.0.0.1:8080 step=10 loss=2.5, acc=.5": {"loss": 2.5, "acc": 0.5},
    "STEP: 10  LOSS: 2,5": {"loss": 2.5},
    "step 10: train loss 2.5, val loss 3.5": {"train loss": 2.5, "val loss": 3.5},
    "step:10/20 val_loss:2.5 step_avg:173.2ms": {"val_loss": 2.5, "step_avg": 173.2},
    "\x1b[31mstep: 10  \x1b[32mloss:  2.5  tps: 12,345  mfu: 40.5%\x1b[39m": {"loss": 2.5, "tps": 12345, "mfu": 40.5},
    "{'loss': '2.5', 'eval/loss': nan, 'step': 10}": {"loss": 2.5, "eval/loss": "nan"},
    "iter 10 loss=tensor(2.5000, grad_fn=<Mean>) tokens=1.5k info=infrared": {"loss": 2.5, "tokens": 1500},
    " iteration  10/ 50 | elapsed time per iteration (ms): 15.5 | lm loss: 2.5E+00 | loss scale: 1.0 |": {
        "elapsed time per iteration (ms)": 15.5,
        "lm loss": 2.5,
        "loss scale": 1,
    },
    "max_steps=99 lr=1\nstep 10 loss: 2.5\nValidation | loss: 3.5": {"loss": 2.5, "validation loss": 3.5},
    " 10%|#   | 10/100 [00:01<00:09, 9.5it/s, loss=-inf]": {"loss": "-inf", "it/s": 9.5},
}


@pytest.mark.parametrize("line", LINES)
def test_needs_no_set_up(tmp_path, line):
    assert series_of(read(tmp_path, "a.log", line + "\n")) == {name: [[10, v]] for name, v in LINES[line].items()}


@pytest.mark.parametrize(
    ("line", "seconds"),
    [
        ("real\t1m1.355s", 61.355),
        ("real\t1m1,355s", 61.355),
        ("real 61.35", 61.35),
        ("0.1user 0.2system 1:01:01elapsed 0%CPU", 3661),
        ("really 1m1s\nsurreal 3s", None),
    ],
)
def test_end_to_end_time(tmp_path, line, seconds):
    assert read(tmp_path, "a.log", f"step 1 loss: 2\n{line}\n").e2e_seconds == seconds


def test_a_pattern(tmp_path):
    text = "@10 L 2.5\nV 3\n@20 L nan\n"
    found = read(tmp_path, "a.log", text, pattern=[r"@(?P<step>\d+) L (?P<loss>\S+)", r"V (?P<val>\S+)"])
    assert series_of(found) == {"loss": [[10, 2.5], [20, "nan"]], "val": [[10, 3]]}


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("(", "not a regular"), (r"(\d)", "no named group"), ("(?P<x>z)", "no line"), (r"(?P<x>L)", "not a number")],
)
def test_a_bad_pattern(tmp_path, pattern, cause):
    assert cause in refusal(read(tmp_path, "a.log", "L 2\n", pattern=pattern))


def test_a_time_whose_unit_changes(tmp_path):
    assert series_of(read(tmp_path, "a.log", "step 1 dt=2s\nstep 2 dt=500ms\n")) == {"dt": [[1, 2], [2, 0.5]]}


def test_lines_without_steps_are_counted(tmp_path):
    assert series_of(read(tmp_path, "a.log", "{'loss': 3, 'epoch': 0.5}\n{'loss': 2, 'epoch': 1.0}\n"))["loss"] == [
        [1, 3],
        [2, 2],
    ]


def test_a_step_or_a_whole_epoch_now_and_then_is_no_counter(tmp_path):
    lines = [f"{{'loss': '{i}', 'epoch': '{i / 2:g}'}}" for i in range(1, 7)]
    text = "\n".join([*lines[:3], "Saving at step 30", *lines[3:]])
    assert series_of(read(tmp_path, "a.log", text))["loss"] == [[i, i] for i in range(1, 7)]


def test_steps_within_epochs(tmp_path):
    text = "".join(f"Epoch [{epoch}/2], Step [{step}/2], Loss: {epoch}\n" for epoch in (1, 2) for step in (1, 2))
    assert series_of(read(tmp_path, "a.log", text)) == {"loss": [[1, 1], [2, 1], [3, 2], [4, 2]]}


def test_prose_is_no_log(tmp_path):
    assert "no series" in refusal(read(tmp_path, "a.log", "Traceback (most recent call last):\n"))


@pytest.mark.parametrize("word", ["nan", "inf", "-inf", "NaN"])
def test_a_pattern_for_digits_does_not_hide_nan(tmp_path, word):
    text = f"INFO it 1 L 2.5\nINFO it 2 L {word}\nnan is no step\n"
    found = read(tmp_path, "a.log", text, pattern=r"it (?P<step>\d+) L (?P<loss>-?\d+\.\d+)")
    assert series_of(found) == {"loss": [[1, 2.5], [2, word.lower()]]}


def test_lines_that_differ_only_in_digits_keep_their_own(tmp_path):
    found = read(tmp_path, "a.log", "\u00e9 n2=1 top1=0.5\n\u00e9 n2=2 top5=0.7\n", step="n2")
    assert series_of(found) == {"top1": [[1, 0.5]], "top5": [[2, 0.7]]}
