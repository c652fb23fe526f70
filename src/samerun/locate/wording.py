"""The words that `locate`'s findings share."""

import math
import os

from samerun.locate.sides import Sides
from samerun.probe.modules.recording import Record


def percent(share: float) -> str:
    """With two digits, and no exponent."""
    if not 0 < share < 1:
        return f"{share:.0%}"
    decimals = max(1 - math.floor(math.log10(100 * share)), 0)
    return f"{100 * share:.{decimals}f}%"


def apart(measure: Record) -> str:
    if not math.isfinite(measure["distance"]):
        return "that are finite on one side only"
    if not measure["limit"]:
        return "that differ"
    return f"{percent(measure['distance'])} apart, where rounding allows {percent(measure['limit'])}"


def is_multiple(measure: Record) -> bool:
    """True if a constant factor explains the whole difference."""
    return bool(measure.get("beyond_factor", math.inf) <= measure["limit"] < measure["distance"] / 4)


def times(factor: float, sides: Sides) -> str:
    digits = 3 if abs(factor - 1) > 0.01 else 6
    return f"{factor:.{digits}g} times {sides.a}'s"


def module_name(module: str | None, sides: Sides) -> str:
    if module is None:
        return "the script's own code"
    return module or f"{sides.modules['']['class']}'s own code"


def boundary(measure: Record, sides: Sides) -> str:
    """Such as `the input of blocks.0.proj`."""
    module = measure["at"][0] or sides.modules[""]["class"]
    role = measure["role"]
    if role in ("input", "output") or measure["side"] == "outputs":
        return f"the {role} of {module}"
    return f"the input `{role}` of {module}"


def short_site(site: str) -> str:
    """From the current folder, or from where libraries are installed."""
    if site.startswith(os.getcwd() + os.sep) and "site-packages" not in site:
        return os.path.relpath(site)
    return site.rpartition(f"site-packages{os.sep}")[2]
