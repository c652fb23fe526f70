"""Seeds and a target for fuzzing the log readers and the baseline file. fuzz/logs.py uses them too."""

import io
import json

from tensorboard.summary.writer.record_writer import RecordWriter

import samerun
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
        "metrics/loss": [b"1798171867875 10.8125 10\n1798171867877 nan 20\n"],
        "baseline": _bytes([baseline, learnt, json.dumps(_GOLDEN), json.dumps(_JAX_TOOLBOX)]),
    }


def exercise(name, data, folder):
    """Any bytes must give reports that can be printed. Returns the first."""
    if name == "record":
        writer = RecordWriter(stream := io.BytesIO())
        for record in (scalar("loss", 1, 2).SerializeToString(), data, data):
            writer.write(record)
        data = stream.getvalue()
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    if name == "metrics/loss":
        (path := folder).joinpath("meta.yaml").write_text("run_id: a\n")
    if name == "baseline":
        reports = [samerun.gate(path, _RUN, e2e_time=100), samerun.gate(path, _RUN, rtol=0.1)]
    elif (reports := [samerun.metrics(path)])[0]:
        reports.append(made := samerun.baseline(path, path, _RUN if name == "record" else path))
        if made:
            reports += [samerun.gate(made.baseline, path), samerun.gate(made.baseline, _RUN)]
    for report in reports:
        json.dumps(report.to_dict(), allow_nan=False)
        terminal.render(report)
    return reports[0]
