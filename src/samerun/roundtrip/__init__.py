"""The work behind `samerun roundtrip`.

`matrix` runs the jobs of `ranks` on real ranks, which write snapshots of their live state. `saving`, `loading` and
`next_step` judge those, `explaining` and `fault_side` word what they find, and `summary` makes the report.

"Junk" is the value that each tensor is filled with before a load, so that what the load skips can be seen.
"""
