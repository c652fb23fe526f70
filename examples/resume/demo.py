"""`make demo`: samerun finds two planted resume bugs, and then passes the fixed script."""

import subprocess
import sys
from pathlib import Path


def show(title, *flags):
    job = ["train.py", "--out", "{out}", *flags]
    print(f"\n# {title}\n$ samerun resume -- python {' '.join(job)}", flush=True)
    command = [sys.executable, "-m", "samerun", "resume", "--", sys.executable, *job]
    return subprocess.run(command, cwd=Path(__file__).parent).returncode


if __name__ == "__main__":
    buggy = show("This job saves its model, optimizer and schedule, and its loss curve looks fine after a restart.")
    fixed = show("The same job with both fixes.", "--fixed")
    sys.exit(0 if (buggy, fixed) == (1, 0) else f"expected a failure and then a pass, not {buggy} and {fixed}")
