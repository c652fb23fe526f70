"""Any damage gives a description or one of our own errors. fuzz/ runs the same exercise for longer."""

import os
import random
import re

from tests.formats.support import contents_of, exercise, store_of, without_crcs

ROUNDS = int(os.environ.get("SAMERUN_MUTATIONS", "10"))
BYTES = [b"\0", b"\xff", b"\x7f\xff\xff\xff", b"\xff" * 8]
# Each keeps the syntax whole and puts something else in a number's, a string's or a shared object's place.
JSON = (
    rb'-?\d+|"[^"]*"|\[[^][]*\]|null|true|false',
    [b"0", b"-1", b"1e9", b"9" * 20, b"null", b"[]", b"{}", b'""', b"[0]"],
)
PICKLE = rb"(?s)[Kh].(?=[\x85-\x87\x89\x94KhtuRqr(])", [b"K\0", b"K\xff", b"N\x85", b"]\x98", b"}\x98", b"N\x98"]


def mutated(data, chance):
    pattern, others = JSON if b'{"' in data[:10] or data.startswith(b"{") else PICKLE
    places = [match.span() for match in re.finditer(pattern, data)]
    if places and chance.random() < 0.6:
        (start, end), (first, last) = chance.choice(places), chance.choice(places)
        return data[:start] + chance.choice([*others, *[data[first:last]] * 3]).ljust(end - start) + data[end:]
    # Headers lie at the start, and a zip's directory at the end.
    near = min(int(chance.expovariate(1 / 1500)), len(data) - 1)
    at = chance.choice([near, near, len(data) - 1 - near // 3, chance.randrange(len(data))])
    new = chance.choice([bytes([data[at] ^ 1 << chance.randrange(8)]), chance.choice(BYTES)])
    return data[:at] + new + data[at + len(new) :]


def test_mutated_files(each_format):
    chance = random.Random(each_format.name + str(ROUNDS))
    contents = {name: without_crcs(data) for name, data in contents_of(each_format).items()}
    kinds = {re.sub(r".*/|[0-9a-f]{32}|\d+", "", name): name for name, data in contents.items() if data}
    for _ in range(ROUNDS):
        name = chance.choice(list(kinds.values()))
        exercise(store_of(each_format, contents | {name: mutated(contents[name], chance)}), name)
