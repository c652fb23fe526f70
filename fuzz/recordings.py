"""Coverage-guided fuzzing of recordings of modules: `python -m fuzz.recordings [libFuzzer's options]`.

An input is the records of `tests/locate/recording-v1`. A faulty program is followed through them, so no input may pass.
"""

import contextlib
import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["samerun.locate", "samerun.probe.modules"]):
    import samerun.locate.comparison
    import samerun.probe.modules.session  # noqa: F401

from tests.locate.damage import JOURNAL, edited, exercise


def mutate(data, most_bytes, seed):
    """Changes of single bytes seldom get past the JSON parser, so most changes are of whole values."""
    chance = random.Random(seed)
    if chance.random() < 0.8:
        with contextlib.suppress(ValueError, RecursionError):
            return edited(data, chance)[:most_bytes]
    return atheris.Mutate(data, most_bytes)


def one_input(data):
    exercise(data, is_port=len(data) % 2 == 1)


def main():
    with tempfile.TemporaryDirectory() as seeds:
        Path(seeds, JOURNAL.name).write_bytes(JOURNAL.read_bytes())
        replaying = any(not argument.startswith("-") for argument in sys.argv[1:])
        program = [sys.argv[0], "-timeout=30", "-max_len=32768", "-len_control=0", "-mutate_depth=2"]
        atheris.Setup([*program, *sys.argv[1:], *([] if replaying else [seeds])], one_input, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
