"""The default matrix on the tiny BERT: python -m benchmarks.roundtrip"""

import os
import sys
from pathlib import Path

from benchmarks.common import SAMERUN, heading, measure, row

EXAMPLES = Path(__file__).parent.parent / "examples" / "roundtrip"
RANKS = 72  # five saves and 25 loads, in layouts of 1, 2, 3, 2 and 4 ranks


def main():
    os.environ["HF_HUB_OFFLINE"] = "1"
    heading("roundtrip")
    matrix = measure([*SAMERUN, "roundtrip", EXAMPLES / "bert.py"], repeats=1).seconds
    row("tiny BERT, the default matrix of 25 pairs", f"{matrix:.1f} s", "under 60 s on two cores")
    start = measure([sys.executable, EXAMPLES / "bert.py"], repeats=3).seconds
    row("one interpreter that only imports that case", f"{start:.1f} s")
    row(
        f"the matrix, against that start paid by all {RANKS} ranks on two cores", f"{matrix / (start * RANKS / 2):.2f}x"
    )
    pair = [*SAMERUN, "roundtrip", EXAMPLES / "mlp.py", "--save", "dp=2", "--load", "dp=1"]
    row("MLP, one pair", f"{measure(pair, repeats=3).seconds:.1f} s")


if __name__ == "__main__":
    main()
