"""`locate` on real weights: its time and memory beside the two programs' own."""

import shlex
import sys

from benchmarks.common import SAMERUN, heading, measure, row

MODEL = "distilbert/distilgpt2"
STEPS = 5


def program(*switches):
    return [sys.executable, "-m", "tests.locate.real", MODEL, f"--steps={STEPS}", *switches]


def main():
    heading(f"locate: {MODEL}, eager against SDPA, {STEPS} steps of AdamW on 4 samples of 128 tokens")
    a, b = program("--attention=eager"), program("--attention=sdpa")
    measure([*a, "--steps=0"], repeats=1)  # downloads the model
    own = [measure(each, repeats=1) for each in (a, b)]
    check = measure([*SAMERUN, "locate", shlex.join(a), shlex.join(b)], repeats=1)
    seconds = sum(cost.seconds for cost in own)
    megabytes = max(cost.megabytes for cost in own)
    row("time, over the two programs' own", f"{check.seconds / seconds:.2f} ({check.seconds:.0f} s)", "2 at most")
    row("peak memory, over the larger program's", f"{check.megabytes / megabytes:.2f} ({check.megabytes:,.0f} MB)")


if __name__ == "__main__":
    main()
