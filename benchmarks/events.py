"""Reading a million scalars from an event file, against TensorBoard's own reader."""

import argparse
import struct
import sys
from pathlib import Path

import numpy as np

from benchmarks.common import SAMERUN, heading, measure, row, scratch
from samerun.logs.events.framing import masked_checksums

TAGS = [f"train/{name}" for name in ("loss", "lr", "grad_norm", "steps_per_second", "tokens", "z", "lm", "aux")]

_OURS = """
import sys
from samerun.logs import Reading, read_run
assert sum(len(series.steps) for series in read_run(sys.argv[1], Reading()).series.values()) == int(sys.argv[2])
assert not {"tensorboard", "tensorflow", "google.protobuf"} & set(sys.modules)
"""
_THEIRS = """
import sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1], size_guidance={"scalars": 0}).Reload()
assert sum(len(events.Scalars(tag)) for tag in events.Tags()["scalars"]) == int(sys.argv[2])
"""


def write(path, scalars):
    """TensorBoard's messages. Its writer would spend a minute on checksums; its reader checks ours."""
    from tensorboard.compat.proto.event_pb2 import Event

    event, records = Event(), [Event(wall_time=1.8e9, file_version="brain.Event:2").SerializeToString()]
    value = event.summary.value.add()
    for i, number in enumerate(np.random.default_rng(0).random(scalars).tolist()):
        event.step, event.wall_time = 1 + i // len(TAGS), 1.8e9 + i / 100
        value.tag, value.simple_value = TAGS[i % len(TAGS)], number
        records.append(event.SerializeToString())
    for length in {len(record) for record in records}:
        header = struct.pack("<Q", length)
        header += masked_checksums(np.frombuffer(header, np.uint8)[None]).tobytes()
        places = [i for i, record in enumerate(records) if isinstance(record, bytes) and len(record) == length]
        rows = np.frombuffer(b"".join(records[i] for i in places), np.uint8).reshape(-1, length)
        for i, checksum in zip(places, masked_checksums(rows).tolist(), strict=True):
            records[i] = bytearray(header + records[i] + struct.pack("<I", checksum))
    path.write_bytes(b"".join(records))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scalars", type=int, default=1_000_000)
    scalars = parser.parse_known_args()[0].scalars
    with scratch() as folder:
        path = Path(folder) / "events.out.tfevents.1800000000.host"
        write(path, scalars)
        theirs = measure([sys.executable, "-c", _THEIRS, path, scalars], repeats=1)
        heading(f"An event file of {scalars:,} scalars ({path.stat().st_size / 1e6:.0f} MB), whole process")
        row("TensorBoard's EventAccumulator", f"{theirs.seconds:.1f} s, {theirs.megabytes:.0f} MB")
        commands = {
            "reading it, as `baseline` and `gate` do": [sys.executable, "-c", _OURS, path, scalars],
            "`samerun metrics`": [*SAMERUN, "metrics", path],
        }
        for name, command in commands.items():
            ours = measure(command, repeats=3)
            figure = f"{ours.seconds:.2f} s, {ours.megabytes:.0f} MB: {theirs.seconds / ours.seconds:.0f} times as fast"
            row(name, figure, "10 times")


if __name__ == "__main__":
    main()
