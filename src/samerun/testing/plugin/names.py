import itertools

import pytest


def name_in_file(item: pytest.Item) -> str:
    """Such as `TestModel::test_step[2]`. Unlike the node id, this is the same with and without pytest-xdist."""
    inside = itertools.takewhile(lambda node: not isinstance(node, pytest.File), reversed(item.listchain()))
    return "::".join(reversed([node.name for node in inside]))
