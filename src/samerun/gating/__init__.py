"""Baselines, and judging a run against one."""
