"""Damaged and hostile recordings, for the tests and the fuzzer.

`python -m tests.locate.damage NAME` gives one of the hostile ones to `locate`, under a cap of 1 GB and 10 s.
"""

import json
import math
import shutil
import sys
import tempfile
from pathlib import Path

import samerun
from samerun.locate.comparison import compare
from samerun.locate.recordings import open_stored, steps_held
from tests.support import ROOT, limit_to_one_gigabyte_and_ten_seconds

STORED = ROOT / "tests" / "locate" / "recording-v1"
[JOURNAL] = STORED.glob("modules/*.jsonl")
_ODD = [0, 1, -1, 2, 3, 10**12, 10**400, 0.5, 1e300, math.nan, math.inf, None, True, "", "0", "int8", [], [0], {}]


def copy_with(journal, folder):
    """The stored recording with other records."""
    shutil.copytree(STORED, folder, dirs_exist_ok=True)
    (folder / "modules" / JOURNAL.name).write_bytes(journal)
    return folder


def edited(journal, chance):
    """With one record lost or doubled, or one of its values lost or replaced. It stays JSON."""
    records = list(map(json.loads, journal.splitlines()))
    if not records:
        return journal
    container, key = records, chance.randrange(len(records))
    while container[key] and isinstance(container[key], dict | list) and chance.random() < 0.85:
        container = container[key]
        key = chance.choice(list(container) if isinstance(container, dict) else range(len(container)))
    if chance.random() < 0.2:
        del container[key]
    elif container is records:
        records.insert(chance.randrange(len(records)), records[key])
    else:
        container[key] = chance.choice(_ODD)
    return b"".join(json.dumps(record).encode() + b"\n" for record in records)


def train(activation, *, is_port):
    """What small.py does. The port has other names, and its matrices transposed."""
    import torch

    class Transposed(torch.nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.kernel, self.bias = torch.nn.Parameter(linear.weight.detach().T.clone()), linear.bias

        def forward(self, x):
            return x @ self.kernel + self.bias

    model = torch.nn.Sequential(torch.nn.Linear(4, 6), getattr(torch.nn, activation)(), torch.nn.Linear(6, 2))
    for number, weight in enumerate(model.parameters()):
        weight.data = (torch.arange(weight.numel()) * 7 % 11 - 5 + number).view(weight.shape) / 16
    if is_port:
        model[0], model[2] = Transposed(model[0]), Transposed(model[2])
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step in range(3):
        model((torch.arange(12).view(3, 4) * (step + 3) % 7) / 4).square().mean().backward()
        optimizer.step()
        model.zero_grad()


def follow(journal, activation, *, is_port):
    """`locate`'s report for these records and a program in this process. None if they are refused."""
    from samerun.torch.comparing import watch

    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)

        def run(name, plan, pair):
            return watch(lambda: train(activation, is_port=is_port), root / name, plan, pair)

        try:
            stored = open_stored(str(copy_with(journal, root / "a")))
            steps = steps_held(stored, None, None)
            return compare(stored, run, root, steps, budget=1e6, exact=False, is_swapped=False)
        except samerun.SamerunError:
            return None


def exercise(journal, *, is_port):
    """The program has a fault, so no records may make it pass. Only our own errors may come of them."""
    report = follow(journal, "ReLU", is_port=is_port)
    assert not report, report
    if report is not None:
        json.dumps(report.to_dict(), allow_nan=False)
        assert "the watch of B failed" not in str(report), report


def record_of(text):
    return b'{"kind": "x", "x": ' + text + b"}\n"


def weight_of_shape(sizes):
    tensor = [0, "uint8", sizes, [0] * len(sizes), sizes]
    return json.dumps({"kind": "tensors", "what": "weights", "step": 1, "tensors": {"w": tensor}}).encode() + b"\n"


def calls(count):
    [call, *_] = [line for line in JOURNAL.read_bytes().splitlines(keepends=True) if b'"kind": "call"' in line]
    return b"".join(call.replace(b'"ordinal": 0', b'"ordinal": %d' % number) for number in range(count))


def costliest():
    """Just within the limits: nested objects, and texts that take four bytes a character in memory."""
    nested = record_of(b"[" + b",".join([b'{"a":' * 100 + b"0" + b"}" * 100] * 3900) + b"]")
    wide = record_of(b'"\\ud83d\\ude00' + b"x" * (13 << 20) + b'"')
    return nested * 5 + wide * 3


# What is added to the stored records, and the words of the refusal. Those within the limits end in a malformed one.
HOSTILE = {
    "many bytes": (lambda: record_of(b'"' + b"x" * (1 << 20) + b'"') * 200, "limit of 64 MiB"),
    "one long record": (lambda: record_of(b'"' + b"x" * (60 << 20) + b'"'), "16 MiB for one record"),
    "empty lists": (lambda: record_of(b"[" + b"[]," * 300_000 + b"0]") * 60, "4,000,000 values"),
    "empty records": (lambda: b"{}\n" * 20_000_000, "4,000,000 values"),
    "deep record": (lambda: record_of(b"[" * 1_000_000), "malformed"),
    "many axes": (lambda: weight_of_shape([10**9] * 500_000), "impossible shape"),
    "huge tensor": (lambda: weight_of_shape([1 << 40]), "cut short"),
    "most calls": (lambda: calls(50_000) + b'{"kind": "end"}\n', "malformed"),
    "costliest": (lambda: costliest() + b'{"kind": "end"}\n', "malformed"),
}


def main(name):
    with tempfile.TemporaryDirectory() as scratch:
        folder = copy_with(JOURNAL.read_bytes() + HOSTILE[name][0](), Path(scratch))
        limit_to_one_gigabyte_and_ten_seconds()
        print(samerun.locate(folder, "false").summary)


if __name__ == "__main__":
    main(sys.argv[1])
