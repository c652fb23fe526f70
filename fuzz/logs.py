"""Coverage-guided fuzzing of every log reader, the baseline file and the configuration.

    python -m fuzz.logs -max_total_time=300     # or the path of an input, to replay it

It needs atheris, which is not a dependency. An input is a byte that chooses the reader, then the file's contents.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["samerun"]):
    import samerun.checks.baseline
    import samerun.checks.gate
    import samerun.checks.metrics
    import samerun.cli.gate
    import samerun.cli.main
    import samerun.render.terminal.baseline
    import samerun.render.terminal.gate
    import samerun.render.terminal.metrics  # noqa: F401

from tests.logs.mutation import exercise, seeds


def main():
    by_name = seeds()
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

    replaying = any(not argument.startswith("-") for argument in sys.argv[1:])
    program = [sys.argv[0], "-timeout=30", "-rss_limit_mb=1024", "-keep_seed=1", f"-artifact_prefix={scratch}/"]
    atheris.Setup([*program, *sys.argv[1:], *([] if replaying else [str(corpus)])], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
