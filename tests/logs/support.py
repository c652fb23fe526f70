"""Small logs for tests. Event files come from TensorBoard's own messages and record writer."""

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

import samerun
from tests.support import ROOT

DATA = ROOT / "tests" / "data" / "logs"
START = 1.8e9


def scalar(tag, step, value, time=None):
    values = [Summary.Value(tag=tag, simple_value=value)]
    return Event(step=step, wall_time=START + (step if time is None else time), summary=Summary(value=values))


def restart(step):
    return Event(step=step, wall_time=START + step, session_log=SessionLog(status=SessionLog.START))


def write_events(folder, events, opened=0):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"events.out.tfevents.{int(START + opened)}.host"
    with open(path, "wb") as file:
        writer = RecordWriter(file)
        for event in [Event(wall_time=START + opened, file_version="brain.Event:2"), *events]:
            writer.write(event.SerializeToString())
    return path


def read(folder, name, text, **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return samerun.metrics(folder / name, **options)


def series_of(report):
    """With NaN as "nan", so that it compares equal."""
    assert report, report
    return report.to_dict()["series"]


def refusal(report):
    assert report.verdict == "inconclusive", report
    return report.summary
