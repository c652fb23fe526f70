"""A store against its seals, its format's own CRCs and its headers: findings."""
