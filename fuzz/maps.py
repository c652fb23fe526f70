"""Coverage-guided fuzzing of map files: `python -m fuzz.maps [libFuzzer's options]`.

An input is a map for the pair of `tests/match/stored.py`, in which one element was changed. So no input may pass.
"""

import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["samerun.matching.conventions", "samerun.matching.orders"]):
    from samerun.checks.match import match

from tests.match.stored import MAP, pair


def main():
    a, b = pair()
    a["layers.1.k"][3, 3] += 1
    with tempfile.TemporaryDirectory() as scratch:
        seeds, path = Path(scratch, "seeds"), Path(scratch, "map.toml")
        seeds.mkdir()
        (seeds / MAP.name).write_bytes(MAP.read_bytes())

        def one_input(data):
            path.write_bytes(data)
            report = match(a, b, map=path)
            json.dumps(report.to_dict(), allow_nan=False)
            assert not report, report

        replaying = any(not argument.startswith("-") for argument in sys.argv[1:])
        atheris.Setup([sys.argv[0], "-timeout=30", *sys.argv[1:], *([] if replaying else [str(seeds)])], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
