"""Fuzz the log readers and the baseline file with atheris, which is not a dependency.

    pip install atheris
    python -m fuzz.logs -max_total_time=300 -timeout=10 -rss_limit_mb=1024

The first byte of an input chooses the reader.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["samerun"]):
    import samerun.checks.baseline
    import samerun.checks.gate
    import samerun.checks.metrics  # noqa: F401

from tests.logs.mutation import exercise, seeds


def main():
    # SQLite parses its own files.
    by_name = {name: examples for name, examples in seeds().items() if name != "mlflow.db"}
    names = list(by_name)
    scratch = Path(tempfile.mkdtemp(prefix="samerun-fuzz-"))
    (corpus := scratch / "corpus").mkdir()
    for choice, name in enumerate(names):
        (scratch / str(choice)).mkdir()
        for number, seed in enumerate(by_name[name]):
            (corpus / f"{choice}-{number}").write_bytes(bytes([choice]) + seed)

    def one_input(data):
        if data:
            choice = data[0] % len(names)
            exercise(names[choice], data[1:], scratch / str(choice))

    atheris.Setup([*sys.argv, f"-artifact_prefix={scratch}/", str(corpus)], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
