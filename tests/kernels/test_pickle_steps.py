"""The compiled steps against the pickle machine's own loop: the same objects, the same errors, the same limits."""

import collections
import dataclasses
import pickle
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samerun import SamerunError, kernels
from samerun.formats.base.files import File
from samerun.formats.pickles.machine import Machine
from samerun.formats.pytorch.tensors import BUILDERS
from samerun.storage.memory import MemoryStore

pytestmark = pytest.mark.skipif(kernels.native is None, reason="the C kernel is not built")


@dataclasses.dataclass(eq=False)
class Chunk:
    offsets: object
    sizes: object


RECORDS = {f"{__name__}.Chunk": ("sizes", "absent"), "a.Record": ("k",)}
STATE = {
    "chunks": [Chunk((i, -i, 70_000 * i), "é" * i) for i in range(4)],
    "keyed": {Chunk(None, True): (), Chunk(False, 300): (1,), 7: (1, 2, 3, 4)},
    "ordered": collections.OrderedDict(a=1.5, b=b"bytes"),
}
STATE["again"] = STATE["chunks"][1]
STEPS = [
    *(bytes([code]) for code in b"\x94N\x88\x89}()\x85\x86\x87tuR\x81b0]a2"),
    *(b"q\x01", b"r\x02\0\0\0", b"h\x00", b"h\x01", b"j\x02\0\0\0", b"K\x07", b"M\xff\xff", b"J\xfe\xff\xff\xff"),
    *(b"\x8c\x01k", b"\x8c\x01\xff", b"\x8c\x09k", b"\x8a\x09" + b"\x7f" * 9),
    *(b"ctorch\nSize\n", b"ca\nRecord\n)\x81", b"ca\nRecord\n", b"}(\x8c\x01kK\x01u", b"K\x01K\x02\x86\x85"),
]


def loaded(data, kernel, **options):
    machine = Machine(File.whole(MemoryStore("a", {"a": data}), "a"), BUILDERS, records=RECORDS, **options)
    with mock.patch.object(kernels, "native", kernel):
        try:
            return repr(machine.load()), machine.end, machine._spent
        except SamerunError as error:
            return type(error), str(error)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_state_loads_alike_under_every_limit_and_every_cut(protocol):
    data = pickle.dumps(STATE, protocol)
    assert "state=('ééé', None)" in loaded(data, kernels.native)[0]
    for size in range(len(data) + 1):
        assert loaded(data[:size], kernels.native) == loaded(data[:size], None)
        compiled, twin = (loaded(data, kernel, steps=size) for kernel in (kernels.native, None))
        assert compiled == twin or ("past the limit" in compiled[1] and "past the limit" in twin[1])


@settings(max_examples=1500)
@given(st.lists(st.sampled_from(STEPS), max_size=14), st.sampled_from([None, b"", b"\1\0\1"]))
def test_any_steps_load_alike(steps, recalled):
    data = b"(NN" + b"".join(steps) + b"."
    assert loaded(data, kernels.native, recalled=recalled) == loaded(data, None, recalled=recalled)


@pytest.mark.parametrize("sizes", [b")", b"K\x01K\x02\x86", b"N\x85", b"\x88\x85", b"]", b"(" + b"K\x01" * 40 + b"t"])
def test_shapes_load_alike_whatever_they_hold(sizes):
    data = b"(ctorch\nSize\nK\x01\x85\x85Rctorch\nSize\n" + sizes + b"\x85Rt."
    assert loaded(data, kernels.native) == loaded(data, None)
