"""Checks a store's bytes against its seals, its format's own CRCs and its headers."""
