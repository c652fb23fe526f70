import random
import re

import pytest

from tests.logs.mutation import exercise, seeds
from tests.logs.support import read

SEEDS = seeds()
TOKENS = [
    b"nan",
    b"-1",
    b"0",
    b"1e308",
    b"1e999",
    b"9" * 400,
    b'"',
    b"\n",
    b",",
    b";",
    b"[]",
    b"{}",
    b"null",
    b"\0",
    b"\xff",
]


def mutated(data, chance):
    for _ in range(chance.randint(1, 3)):
        at, token = chance.randrange(len(data) + 1), chance.choice(TOKENS)
        numbers = [match.span() for match in re.finditer(rb"[0-9.]+", data[:5000])] or [(at, at)]
        start, stop = chance.choice(numbers)
        data = chance.choice(
            [
                data[:at],
                data[:at] + token + data[at:],
                data[:at] + data[at + chance.randint(1, 9) :],
                data[:at] + chance.randbytes(1) + data[at + 1 :],
                *[data[:start] + token + data[stop:]] * 3,
            ]
        )
    return data


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("rounds", [100, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SEEDS)
def test_any_bytes_give_a_report(tmp_path, name, rounds):
    chance = random.Random(name)
    assert any(exercise(name, seed, tmp_path).verdict != "inconclusive" for seed in SEEDS[name])
    verdicts = {exercise(name, mutated(chance.choice(SEEDS[name]), chance), tmp_path).verdict for _ in range(rounds)}
    # These two only add to a run that is whole without them.
    assert "inconclusive" in verdicts or name in ("meta.yaml", "job.out")


@pytest.mark.timeout(60)
@pytest.mark.parametrize("unit", ["a", "1", "1,", " ", "loss ", "| a ", "a=1 ", "step ", "'"])
@pytest.mark.parametrize("name", ["m.log", "m.csv"])
def test_long_lines_end(tmp_path, name, unit):
    assert read(tmp_path, name, "step,loss\n1," + unit * 50_000 + "!\n").verdict != "fail"
