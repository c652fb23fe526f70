"""Any damage gives a description or one of our own errors. fuzz/ runs the same exercise for longer."""

import os
import random

from tests.formats.support import contents_of, exercise, store_of, without_crcs

ROUNDS = int(os.environ.get("SAMERUN_MUTATIONS", "12"))
TELLING = [b"\0", b"\xff", b"\x7f\xff\xff\xff", b"\xff" * 8, b"-1", b"9" * 20, b"null", b"[]", b'""', b"N", b")", b"]"]


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        # Headers lie at the start, and a zip's directory at the end.
        near = min(int(chance.expovariate(1 / 1500)), len(data) - 1)
        at = chance.choice([near, near, len(data) - 1 - near // 3, chance.randrange(len(data))])
        source = chance.randrange(len(data))
        new = chance.choice(
            [bytes([data[at] ^ 1 << chance.randrange(8)]), chance.choice(TELLING), data[source : source + 3]]
        )
        data[at : at + len(new)] = new
    return bytes(data)


def test_mutated_files(each_format):
    chance = random.Random(each_format.name)
    contents = {name: without_crcs(data) for name, data in contents_of(each_format).items()}
    names = [name for name, data in contents.items() if data]
    for _ in range(ROUNDS):
        name = chance.choice(names)
        exercise(store_of(each_format, contents | {name: mutated(contents[name], chance)}))
