"""The dotted paths of modules and weights. The model itself has the path ""."""

from collections.abc import Iterator


def owner(path: str) -> str:
    """The module that holds this weight or module."""
    return path.rpartition(".")[0]


def ancestors(path: str) -> Iterator[str]:
    """The modules that it lies in, from the nearest up."""
    while path:
        path = owner(path)
        yield path
