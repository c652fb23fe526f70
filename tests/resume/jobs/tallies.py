"""State for idle.py that is kept in another module."""

tokens = 0


class Meter:
    rounds = 0


def note(score, scores=[]):  # noqa: B006
    scores.append(score)
    return scores
