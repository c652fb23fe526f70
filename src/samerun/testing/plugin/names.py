"""Which test this is, and where it runs."""

import itertools

import pytest

RANK_PLUGIN = "samerun-rank"


def in_rank(item: pytest.Item) -> bool:
    """Whether this is a rank's own pytest, and not the one that the user started."""
    return item.config.pluginmanager.has_plugin(RANK_PLUGIN)


def name_in_file(item: pytest.Item) -> str:
    """Such as `TestModel::test_step[2]`. Unlike the node id, this is the same with and without pytest-xdist."""
    inside = itertools.takewhile(lambda node: not isinstance(node, pytest.File), reversed(item.listchain()))
    return "::".join(reversed([node.name for node in inside]))
