"""The records that every other package shares."""
