"""Map files and quantized weights that ask for a great deal.

`python -m tests.match.hostile NAME` gives one to `match` under a cap of 1 GB and 10 s, and prints the report's summary.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import samerun
from tests.support import limit_to_one_gigabyte_and_ten_seconds

WEIGHT = np.random.default_rng(0).standard_normal((8, 8)).astype("f4")


def map_of(text):
    def write(folder):
        (folder / "map").write_text("version = 1\n" + text())
        return {"b": {"h.0.w": WEIGHT}, "map": folder / "map"}

    return write


def repeated(template, count):
    return "".join(template.replace("#", str(number)) for number in range(count))


def saved(tensors, **config):
    def write(folder):
        save_file(tensors(), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
        return {"b": folder}

    return write


def nf4(state, name="w", levels=16):
    return {
        name: np.zeros((32, 1), "u1"),
        f"{name}.absmax": np.ones(1, "f4"),
        f"{name}.quant_map": np.arange(levels).astype("u1"),
        f"{name}.quant_state.bitsandbytes__nf4": np.frombuffer(state.encode(), "u1"),
    }


def long_tables():
    tensors = {}
    for number in range(400):
        tensors |= nf4('{"shape": [8, 8], "blocksize": 64}', f"w{number}", 1 << 16)
    return tensors


def packed(shape):
    words, scale = np.zeros((8, 1), "i4"), np.ones((8, 1), "f4")
    return {"weight_packed": words, "weight_scale": scale, "weight_shape": np.int64(shape)}


def int8():
    return {"w": np.ones((8, 8), "i1"), "w_scale": np.ones((1, 1), "f4")}


# What to write, and the words of the refusal.
HOSTILE = {
    "long dotted key": (map_of(lambda: "a." * 100_000 + "a = 1"), "parts"),
    "long key after a text": (map_of(lambda: 'x = { y = """\n""", ' + "'a'." * 100_000 + "a = 1 }"), "parts"),
    "many tables": (map_of(lambda: repeated("[a#.b.c]\n", 1_000_000)), "limit"),
    "most tables": (map_of(lambda: repeated("[a#.b.c.d]\n", 49_000)), "unknown field"),
    "long list": (map_of(lambda: "x = [" + "0," * 8_000_000 + "]"), "limit"),
    "long order": (map_of(lambda: "rules = [{to = 'a', from = 'b', take = '" + "0," * 8_000_000 + "0'}]"), "limit"),
    "open text": (map_of(lambda: 'x = "' + '\\"' * 4_000_000), "Unterminated"),
    "many texts": (map_of(lambda: "x = " + '"" ' * 5_000_000), "no map file"),
    "most rules": (
        map_of(lambda: "rules = [" + repeated("{to = 'x#.{i}.*', from = 'y#.*'},", 99_000) + "]"),
        "no rule",
    ),
    "huge NF4 shape": (saved(lambda: nf4('{"shape": [1099511627776, 1024], "blocksize": 64}')), "cannot be decoded"),
    "deep NF4 state": (saved(lambda: nf4("[" * 1000)), "cannot be decoded"),
    "long NF4 tables": (saved(long_tables), "cannot be decoded"),
    "huge packed shape": (saved(lambda: packed([1 << 50, 8])), "cannot be decoded"),
    "huge blocks": (saved(int8, weight_block_size=[10**30, 10**30]), "cannot be decoded"),
}


def main(name):
    with tempfile.TemporaryDirectory() as scratch:
        arguments = HOSTILE[name][0](Path(scratch))
        limit_to_one_gigabyte_and_ten_seconds()
        print(samerun.match({"a": WEIGHT}, **arguments).summary)


if __name__ == "__main__":
    main(sys.argv[1])
