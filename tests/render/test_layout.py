"""The arithmetic behind the pictures."""

import math

import numpy as np
import pytest

import samerun
from samerun.render import terminal
from samerun.render.html import charts, diff, layers, metrics


def test_experts_share_a_cell_which_shows_the_worst():
    levels = {f"layers.{i}.experts.{j}.w1": 0 for i in range(2) for j in range(8)} | {"head.w2": 0}
    (grid, outside), hidden = layers.grids(levels | {"layers.1.experts.2.w1": 3})
    assert (grid.title, grid.columns, hidden) == ("layers 0 to 1", ["0", "1"], 0)
    assert grid.rows["experts.*.w1"][1] == (3, "layers.1.experts.2.w1", 1, 8)
    assert list(outside.rows) == ["head.w2"]


def test_two_norms_get_a_row_each_also_where_layers_have_no_name():
    [grid], _ = layers.grids({f"{i}.ln_{j}.weight": 0 for i in range(3) for j in (1, 2)})
    assert (grid.title, list(grid.rows)) == ("layers 0 to 2", ["ln_1.weight", "ln_2.weight"])


def test_colours_follow_the_data():
    a = {f"layers.{i}.weight": np.ones((4, 4)) for i in range(50)}
    b = {key: array + np.arange(16).reshape(4, 4) * 1e-3 * (1 + i / 50) for i, (key, array) in enumerate(a.items())}
    drawn = diff.view(samerun.diff(a, b, maps=True).to_dict())
    levels = [drawn["grids"][0].rows["weight"][layer].level for layer in range(50)]
    assert levels == [1 + i // 10 for i in range(50)]
    assert drawn["maps"][0]["largest"] == pytest.approx(0.015 * 1.98, rel=0.01)


@pytest.mark.parametrize("pattern", ["layers.{}.weight", "layers.0.part{}", "group{}.0.weight", "name{}"])
def test_what_is_left_out_of_a_huge_map_is_never_the_one_that_differs(pattern):
    levels = {pattern.format(i): int(i == 4321) for i in range(5000)}
    cells = [cell for grid in layers.grids(levels)[0] for row in grid.rows.values() for cell in row.values()]
    assert len(cells) <= 128
    assert [cell.key for cell in cells if cell.level] == [pattern.format(4321)]


@pytest.mark.parametrize(
    "values", [[], [0.0], [5.0, 5.0], ["nan", "inf"], [1e299, -1e299], [1e308, 1.0], [5e-324, 0.0], [1.0, 1 + 2e-16]]
)
def test_any_values_stay_within_the_frame(values):
    plot = charts.Plot(range(len(values)), values)
    assert 1 <= len(plot.y_ticks()) <= 8
    assert all(charts.TOP <= y <= charts.BOTTOM for y, _ in plot.y_ticks())
    assert "nan" not in plot.line(range(len(values)), values)


def test_a_long_series_keeps_its_spike_and_its_nan():
    points = [[step, math.sin(step)] for step in range(50_000)]
    points[12_345][1], points[40_001][1] = 99.0, "nan"
    (curve,) = metrics.view({"series": {"loss": points}})["curves"]
    assert len(curve["steps"]) < 1000
    assert {(12_345, 99.0), (40_001, "nan")} <= set(zip(curve["steps"], curve["drawn"], strict=True))


def test_a_constant_series_is_drawn_flat():
    text = terminal.render(samerun.metrics({"lr": [3.0] * 1001, "loss": range(1001)}), verbose=False, width=200)
    shapes = {line.split()[0]: set(line.split()[-1]) for line in text.splitlines() if "1,001" in line}
    assert (len(shapes["lr"]), len(shapes["loss"])) == (1, 8)
