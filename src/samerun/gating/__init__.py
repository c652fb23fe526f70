"""Baselines, and judging a run against one.

Recording: `plans` says which runs go into which file, `record` makes a `baseline`, `review` warns of its flaws, and
`file` stores it. Gating: `select` takes a baseline from a file, or `foreign` from another tool's, and `judge` puts each
series through `nonfinite`, `coverage` and then the `fixed` or the `learnt` rules, which write to `gate_results`. The
statistics are in `noise`, `loss` and `timing`.
"""
