"""Coverage-guided fuzzing of the checkpoint parsers: `python -m fuzz.formats [libFuzzer's options]`.

An input is two bytes that choose one file of one test checkpoint, then that file's contents. A failing input is written
to `crash-*`; give its path to run it again.
"""

import os
import pkgutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["samerun"]):
    import samerun.formats
    import samerun.storage.expanded

    for module in pkgutil.walk_packages(samerun.formats.__path__, "samerun.formats."):
        import_module(module.name)

from tests.formats.samples import write_samples
from tests.formats.support import DATA, TRUTHS, contents_of, exercise, path_of, store_of, without_crcs

# Large checkpoints take a hundred times as long to try.
LARGEST = int(os.environ.get("SAMERUN_FUZZ_BYTES", "30000"))


def targets(folder):
    paths = [*write_samples(folder).values(), *(path_of(case) for case, path in TRUTHS.items() if path.parent == DATA)]
    for path in paths:
        contents = {name: without_crcs(data) for name, data in contents_of(path).items()}
        if sum(map(len, contents.values())) > LARGEST:
            continue
        kinds = {Path(name).name.strip("0123456789abcdef."): name for name in contents}
        yield from ((path, contents, name) for name in kinds.values())


def main():
    with tempfile.TemporaryDirectory() as scratch:
        seeds = Path(scratch, "seeds")
        seeds.mkdir()
        choices = list(targets(Path(scratch)))
        for number, (_, contents, name) in enumerate(choices):
            (seeds / str(number)).write_bytes(number.to_bytes(2, "little") + contents[name])

        def one_input(data):
            path, contents, name = choices[int.from_bytes(data[:2], "little") % len(choices)]
            exercise(store_of(path, contents | {name: data[2:]}), name)

        replaying = any(not argument.startswith("-") for argument in sys.argv[1:])
        atheris.Setup([sys.argv[0], "-timeout=30", *sys.argv[1:], *([] if replaying else [str(seeds)])], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
