"""The oldest PyTorch that samerun runs inside. Reading checkpoints needs none."""

import re

OLDEST = (2, 6)


def refusal(version: str) -> str | None:
    """Why this version of PyTorch cannot be used, or None if it can."""
    major_minor = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if major_minor >= OLDEST:
        return None
    return f"samerun needs PyTorch {OLDEST[0]}.{OLDEST[1]} or later, and this is {version}"
