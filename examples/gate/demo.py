"""Record five good runs of a small T5, then gate a healthy run, a wrong learning rate and a slow loader.

python examples/gate/demo.py FOLDER
"""

import subprocess
import sys
from pathlib import Path

from train import train

CANDIDATES = {
    "healthy": {},
    "wrong-lr": {"lr": 3e-4},
    "slow-loader": {"loader_delay": 0.2},
}


def samerun(folder, *arguments):
    print("\n$ samerun", *arguments, flush=True)
    return subprocess.run([sys.executable, "-m", "samerun", *arguments], cwd=folder).returncode


def main(folder):
    for seed in range(5):
        train(folder / "good" / f"seed-{seed}", seed=seed)
    for name, fault in CANDIDATES.items():
        train(folder / name, seed=5, **fault)
    # A laptop that does other work is no benchmark machine, so only steps that take twice as long fail.
    names = ["--loss", "loss", "--step-time", "step_time"]
    samerun(folder, "baseline", "good", "-o", "baseline.json", *names, "--min-slowdown", "1")
    statuses = [samerun(folder, "gate", "baseline.json", name) for name in CANDIDATES]
    return 0 if statuses == [0, 1, 1] else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
