"""The trace format: its records, their reader, and the summaries that stand for tensors."""
