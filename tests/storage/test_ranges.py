from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from samerun.core.source import Range
from samerun.storage.ranges import REQUEST_BYTES, ReadAhead, plan

lengths = st.integers(0, 1000) | st.integers(0, 40 << 20)
spans = st.builds(Range, st.sampled_from("ab"), lengths, lengths)


@given(st.lists(spans, max_size=20))
def test_a_plan_covers_every_byte_once_and_wastes_little(wanted):
    requests = plan(wanted)
    assert all(0 < request.length <= 1.125 * REQUEST_BYTES for request in requests)
    assert all((a.file, a.offset + a.length) <= (b.file, b.offset) for a, b in pairwise(requests))
    for file, offset, length in wanted:
        overlaps = [
            min(offset + length, r.offset + r.length) - max(offset, r.offset) for r in requests if r.file == file
        ]
        assert sum(max(0, overlap) for overlap in overlaps) == length
    assert sum(r.length for r in requests) <= 1.1 * sum(span.length for span in wanted) + (128 << 10)


def test_close_neighbours_become_one_request_and_far_ones_do_not():
    close = [Range("a", 4160 * i, 4096) for i in range(1000)]
    assert plan([Range("a", 1 << 30, 10), *close]) == [Range("a", 0, 4160 * 999 + 4096), Range("a", 1 << 30, 10)]


def test_the_read_ahead_forgets_the_oldest():
    cache, block = ReadAhead(), bytes(1 << 20)
    for i in range(100):
        cache.keep(Range("a", i << 20, len(block)), block)
    assert [i for i in range(100) if cache.held_from("a", i << 20)] == list(range(68, 100))
