"""Coverage-guided fuzzing of the seal parser: `python -m fuzz.seals [libFuzzer's options]`.

An input is a byte that chooses a part of a seal and what to verify, then that part's contents. Digests are made right
around it, or no input would get past them. The file differs from what was sealed, so no input may pass.
"""

import json
import sys
import tempfile
import zlib
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["samerun"]):
    from samerun.checks.verify import verify

from tests.seal.forged import parts, signed

_SEALED, _ACTUAL = b"0123456!", b"01234567"
_LABELS = b'[[0,4,"w",[0,0],[2,2],true],[4,4,"v",null,null,false]]'
_OPTIONS = [{}, {"only": "*"}, {"range": "blob:7:1"}]
_HEAD, _BODY = parts(_SEALED, labels=zlib.compress(_LABELS))
_SEAL = signed(_HEAD, _BODY)
# Each part as it should be, and the seal that holds another in its place.
_PARTS = [
    (_SEAL, lambda data: data),
    (_SEAL.partition(b"\n")[2][: -len(_BODY)], lambda data: signed(data, _BODY)),
    (_BODY, lambda data: signed(_HEAD, data)),
    (_LABELS, lambda data: signed(*parts(_SEALED, labels=zlib.compress(data)))),
]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        seeds, folder = Path(scratch, "seeds"), Path(scratch, "checkpoint")
        seeds.mkdir()
        folder.mkdir()
        (folder / "blob").write_bytes(_ACTUAL)
        choices = [(part, seal_with, options) for part, seal_with in _PARTS for options in _OPTIONS]
        for number, (part, _, _) in enumerate(choices):
            (seeds / str(number)).write_bytes(bytes([number]) + part)

        def one_input(data):
            _, seal_with, options = choices[int.from_bytes(data[:1]) % len(choices)]
            (folder / ".samerun-seal").write_bytes(seal_with(data[1:]))
            report = verify(folder, **options)
            json.dumps(report.to_dict(), allow_nan=False)
            # Labels say which bytes `only` asks for, so other labels may rightly leave the changed byte out.
            assert not report or "only" in options, report

        replaying = any(not argument.startswith("-") for argument in sys.argv[1:])
        # The seeds all make one seal, so they cover the same code, and libFuzzer would keep only the shortest.
        program = [sys.argv[0], "-timeout=30", "-max_len=1024", "-len_control=0", "-keep_seed=1", "-reduce_inputs=0"]
        atheris.Setup([*program, *sys.argv[1:], *([] if replaying else [str(seeds)])], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
