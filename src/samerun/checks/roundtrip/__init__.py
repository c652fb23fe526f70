"""Do save and load keep the state, across layouts?

`matrix` runs the jobs of `inside` on real ranks, which write snapshots of their live state. `saving`, `loading` and
`stepping` judge those, `explaining` and `blame` word what they find, and `summary` makes the report.
"""

from samerun.checks.roundtrip.check import roundtrip

__all__ = ["roundtrip"]
