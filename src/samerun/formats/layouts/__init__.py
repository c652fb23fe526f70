"""Folders whose files are shards of one state, or that give their parts a meaning."""
