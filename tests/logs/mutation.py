"""Seeds and a target for fuzzing the log readers, the baseline file and the configuration; also for fuzz/logs.py."""

import contextlib
import io
import json

from tensorboard.summary.writer.record_writer import RecordWriter

import samerun
from samerun.cli import config
from samerun.cli.main import cli
from samerun.core.errors import UsageError
from samerun.core.report import inconclusive
from samerun.render import terminal
from tests.logs import test_console, test_records, test_tables
from tests.logs.support import DATA, restart, scalar
from tests.support import ROOT

_GOLDEN = {
    "lm loss": {"start_step": 0, "end_step": 3, "step_interval": 2, "values": [3.0, 1.0]},
    "iteration-time": {"start_step": 1, "end_step": 3, "step_interval": 1, "values": {"1": "nan", "2": 1, "3": 1}},
    "iteration_timing_avg": 0.5,
}
_JAX_TOOLBOX = {
    "start_step": 10,
    "end_step": 20,
    "step_interval": 10,
    "loss_values": [5.0, 4.0],
    "step_times": [2, 2],
    "step_time_avg": 2,
    "e2e_time_seconds": 9,
}
_RUN = {"step": [10, 20, 30, 40, 45], "loss": [5, 4, 3, 2, 1.5], "dt": [9, 1, 1, 1, 1], "tps": [1, 80, 80, 80, 80]}
_PATTERNS = [r"@(?P<step>\S+) (?P<loss>[\d.]+)", r"V (?P<val_loss>\S+)"]
_META = b"run_id: a\nrun_name: 'b'\nstart_time: 1798171867000\nend_time: 1798171869000\nlifecycle_stage: active\n"
_METRIC = b"1798171867875 10.8125 10\n1798171867877 nan 20\n"
_CONFIG = b"""[tool.samerun]
require-seal = true
rtol = 1e-6
[tool.samerun.gate]
loss = ["a", "b"]
decimal = ","
[tool.samerun.resume]
after = [1, 2]
kill = "sigterm"
"""
# The files that lie beside these, in a folder that is read whole.
_BESIDE = {
    "metrics/loss": {"meta.yaml": _META},
    "meta.yaml": {"metrics/loss": _METRIC},
    "val.csv": {"train.csv": test_tables.CLEAN.encode()},
    "job.out": {"metrics.csv": b"step,loss\n1,2\n2,1\n"},
}


def _bytes(texts):
    return [text if isinstance(text, bytes) else text.encode() for text in texts]


def _data(pattern):
    return [path.read_bytes() for path in sorted(DATA.rglob(pattern))]


def seeds():
    """By the name of the file that holds them. "record" is one event, which gets valid checksums around it."""
    tensor = next(iter(_data("clu_t5x/train/events*")))
    length, records = 0, []
    while tensor := tensor[length:]:
        length = int.from_bytes(tensor[:8], "little") + 16
        records.append(tensor[12 : length - 4])
    baseline = (ROOT / "tests" / "data" / "baselines" / "version-1.json").read_text()
    learnt = json.dumps({**json.loads(baseline), "rules": {}})
    return {
        "m.csv": _bytes(test_tables.SAME.values()),
        "m.jsonl": _bytes(test_records.SAME.values()),
        "m.json": _bytes([*test_records.SAME.values(), json.dumps(_GOLDEN)]) + _data("trainer_state.json"),
        "m.log": _bytes(f"{line}\nstep 20 loss: 1\nreal 1m2.5s\n" for line in test_console.LINES),
        "events.out.tfevents.1": _data("*tfevents*"),
        "record": [*records[:4], scalar("loss", 300, 1).SerializeToString(), restart(2).SerializeToString()],
        "run.wandb": _data("*.wandb"),
        "mlflow.db": _data("mlflow.db"),
        "metrics/loss": [_METRIC],
        "meta.yaml": [_META],
        "val.csv": _bytes([test_tables.CLEAN, "step,split,loss,Wall time\n1,a,4,7\n2,b,5,9\n"]),
        "job.out": [b"real\t1m2.5s\n", b"0.1user 0.2system 1:01:01elapsed\n"],
        "pattern.log": [b"epoch 1 @10 2.5\nV 3,5\n@20 nan\nepoch 2 @10 1.5\n"],
        "pyproject.toml": [_CONFIG, _CONFIG.decode().encode("utf-16")],
        "baseline": _bytes([baseline, learnt, json.dumps(_GOLDEN), json.dumps(_JAX_TOOLBOX)]),
    }


def exercise(name, data, folder):
    """Any bytes must give reports that can be printed. Returns the first."""
    if name == "record":
        writer = RecordWriter(stream := io.BytesIO())
        for record in (scalar("loss", 1, 2).SerializeToString(), data, data):
            writer.write(record)
        data = stream.getvalue()
    for each, contents in {name: data, **_BESIDE.get(name, {})}.items():
        (folder / each).parent.mkdir(exist_ok=True)
        (folder / each).write_bytes(contents)
    path, options = folder if name in _BESIDE else folder / name, {"pattern": _PATTERNS * (name == "pattern.log")}
    if name == "pyproject.toml":
        reports = [_configured(folder)]
    elif name == "baseline":
        reports = [samerun.gate(path, _RUN, e2e_time=100), samerun.gate(path, _RUN, rtol=0.1)]
    elif (reports := [samerun.metrics(path, **options)])[0]:
        reports.append(made := samerun.baseline(path, path, _RUN if name == "record" else path, **options))
        if made:
            reports += [samerun.gate(made.baseline, path), samerun.gate(made.baseline, _RUN)]
    for report in reports:
        json.dumps(report.to_dict(), allow_nan=False)
        terminal.render(report)
    return reports[0]


def _configured(folder):
    """The options are parsed and the command is not run, since a setting may name a file to write."""
    (folder / ".git").mkdir(exist_ok=True)
    root = cli.make_context("samerun", ["gate"])
    try:
        with contextlib.chdir(folder):
            parsed = cli.get_command(root, "gate").make_context("gate", ["FILE", "RUN"], parent=root)
    except UsageError as error:
        return inconclusive("config", error)
    return samerun.Report(check="config", summary="", covered=["options"], details={"config": config.applied(parsed)})
