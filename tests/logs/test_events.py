import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.util.tensor_util import make_tensor_proto

import samerun
from samerun.logs.events import framing
from tests.logs.support import START, refusal, restart, scalar, series_of, write_events


def losses(steps, value=1.0):
    return [scalar("loss", step, value) for step in steps]


def test_agrees_with_tensorboard_across_reads(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    tags = ["a", "b", "loss", "lr/é", "x" * 200]
    steps = np.unique((2 ** random.uniform(0, 40, 150)).astype(int) - 1).tolist()
    path = write_events(tmp_path, [scalar(tag, step, random.normal(), 1) for step in steps for tag in tags])
    theirs = EventAccumulator(str(path), size_guidance={"scalars": 0}).Reload()
    expected = {tag: [[event.step, event.value] for event in theirs.Scalars(tag)] for tag in tags}
    assert series_of(samerun.metrics(path)) == expected
    monkeypatch.setattr(framing, "_READ_BYTES", 1000)
    assert series_of(samerun.metrics(path)) == expected


@pytest.mark.parametrize(
    ("tensor", "value"),
    [
        (make_tensor_proto(np.float32(1.5)), 1.5),
        (make_tensor_proto(np.float64(0.1)), 0.1),
        (make_tensor_proto(np.int32(-7)), -7),
        (make_tensor_proto(np.int64(2**40)), 2**40),
        (make_tensor_proto(np.array([2.5], np.float32)), 2.5),
        (TensorProto(dtype="DT_HALF", half_val=[0x3E00]), 1.5),
        (TensorProto(dtype="DT_BFLOAT16", tensor_content=b"\xc0\x3f"), 1.5),
        (make_tensor_proto(np.ones(2, np.float32)), None),
        (make_tensor_proto("text"), None),
    ],
)
def test_tensor_scalars(tmp_path, tensor, value):
    values = [Summary.Value(tag="loss", simple_value=0), Summary.Value(tag="x", tensor=tensor)]
    found = series_of(samerun.metrics(write_events(tmp_path, [Event(step=3, summary=Summary(value=values))])))
    assert found == {"loss": [[3, 0]], **({} if value is None else {"x": [[3, value]]})}


def test_a_large_record_is_stepped_over(tmp_path, monkeypatch):
    monkeypatch.setattr(framing, "_READ_BYTES", 4000)
    monkeypatch.setattr(framing, "_LARGEST_READ", 2000)
    path = write_events(tmp_path, [*losses([1]), Event(graph_def=b"x" * 9000), *losses([2])])
    assert series_of(samerun.metrics(path)) == {"loss": [[1, 1], [2, 1]]}


def test_a_restart_voids_what_the_first_attempt_logged_beyond_it(tmp_path):
    write_events(tmp_path, losses([1, 2, 3, 4]))
    write_events(tmp_path, losses([3], 2), opened=10)
    report = samerun.metrics(tmp_path)
    assert series_of(report) == {"loss": [[1, 1], [2, 1], [3, 2]]} and "overlap" in str(report)


@pytest.mark.parametrize("one_file", [False, True])
def test_a_restart_marker_voids_every_tag(tmp_path, one_file):
    first, second = [*losses([1, 2, 3]), scalar("val", 3, 9)], [restart(2), *losses([2], 2)]
    for opened, events in enumerate([first + second] if one_file else [first, second]):
        write_events(tmp_path, events, opened)
    assert series_of(samerun.metrics(tmp_path)) == {"loss": [[1, 1], [2, 2]]}


def test_folders_that_share_a_tag_stay_apart(tmp_path):
    write_events(tmp_path / "train", [*losses([1]), scalar("lr", 1, 3)])
    write_events(tmp_path / "eval", losses([1], 2))
    assert series_of(samerun.metrics(tmp_path)) == {"train/loss": [[1, 1]], "eval/loss": [[1, 2]], "lr": [[1, 3]]}


def test_any_cut_keeps_the_whole_records(tmp_path):
    path = write_events(tmp_path, losses([1, 2]))
    data, one = path.read_bytes(), len(losses([1])[0].SerializeToString()) + 16
    for cut in [data[:-lost] for lost in range(1, one)] + [data[:-one] + bytes(100)]:
        path.write_bytes(cut)
        report = samerun.metrics(path)
        assert series_of(report) == {"loss": [[1, 1]]} and "cut short" in str(report)


@pytest.mark.parametrize("records", [2, 40])
def test_any_flipped_bit_is_refused(tmp_path, records):
    path = write_events(tmp_path, losses(range(1, records + 1)))
    data = path.read_bytes()
    for at in [*range(60), *range(len(data) - 45, len(data))]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        assert refusal(samerun.metrics(path))


def test_time_runs_from_the_opening_record_unless_a_real_line_gives_it(tmp_path):
    write_events(tmp_path, losses([10, 50]))
    assert samerun.metrics(tmp_path).e2e_seconds == 50
    (tmp_path / "job.log").write_text("really slow\nreal\t2m3.5s\n")
    assert samerun.metrics(tmp_path).e2e_seconds == 123.5


def test_times_from_another_clock_than_the_opening_record(tmp_path):
    write_events(tmp_path, [scalar("loss", step, 1, time=1000 + step - START) for step in (10, 50)])
    assert samerun.metrics(tmp_path).e2e_seconds == 40


@pytest.mark.slow
def test_pytorch_writer(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        for step in range(3):
            writer.add_scalars("loss", {"train": step, "val": -step}, step)
            writer.add_scalar("lr", 0.1, step, new_style=True, double_precision=True)
            writer.add_scalar("unstepped", step)
            writer.add_histogram("weights", np.arange(100), step)
    assert series_of(samerun.metrics(tmp_path)) == {
        "loss/train": [[0, 0], [1, 1], [2, 2]],
        "loss/val": [[0, 0], [1, -1], [2, -2]],
        "lr": [[0, 0.1], [1, 0.1], [2, 0.1]],
        "unstepped": [[1, 0], [2, 1], [3, 2]],
    }
