"""The page in a real browser."""

import shutil

import pytest

from samerun.render import html
from tests.render import made
from tests.render.test_text import MARKUP

BROWSER = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="Chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=BROWSER, args=["--disable-gpu", "--disable-quic"])
        yield launched
        launched.close()


@pytest.fixture
def visit(browser, tmp_path):
    """Any error, dialog or request for another file fails the test."""
    page, events = browser.new_page(viewport={"width": 1200, "height": 900}, offline=True), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: events.append(what))
    page.on("request", lambda request: request.is_navigation_request() or events.append(request))

    def visit(report):
        (tmp_path / "report.html").write_text(html.render(report))
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield visit
    page.close()
    assert events == []


def test_the_table_sorts_and_filters(visit, tmp_path):
    page = visit(made.diff(tmp_path))
    keys = page.locator("#tensors tbody tr:visible td.key")
    page.get_by_role("button", name="relative L2").click()
    order = ["layers.9.norm", "layers.3.mlp.up", "embed", "layers.7.attn.out"]
    assert keys.all_inner_texts() == [f"model.{key}.weight" for key in order]
    page.get_by_role("button", name="relative L2").click()
    assert keys.all_inner_texts() == [f"model.{key}.weight" for key in order[::-1]]
    page.locator("#tensors input").fill("layers ZEROED")
    assert keys.all_inner_texts() == ["model.layers.3.mlp.up.weight"]


def test_a_lost_shard_shows_where_it_is(visit, tmp_path):
    page = visit(made.diff(tmp_path))
    picture = page.locator("#maps figure", has_text="layers.3.mlp.up").locator("img")
    opacities = picture.evaluate("""image => {
        const context = new OffscreenCanvas(1, 4).getContext("2d");
        context.imageSmoothingEnabled = false;
        context.drawImage(image, 0, 0, 1, 4);
        return [...context.getImageData(0, 0, 1, 4).data].filter((_, i) => i % 4 === 3);
    }""")
    assert opacities == [0, 255, 0, 0]
    page.locator("#layers rect.heat3, #layers rect.heat4").first.click()
    assert "layers.3.mlp.up" in page.locator("tr:target").inner_text()


def test_light_and_dark_and_narrow_with_markup_in_a_key(visit, tmp_path):
    page, colours = visit(made.diff(tmp_path, MARKUP)), set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2
    assert "<script>alert(1)</script>" in page.inner_text("#tensors")
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


@pytest.mark.parametrize(("make", "mark"), [(made.gate, "path.band"), (made.verify, "rect.bad")])
def test_pictures_are_drawn(visit, tmp_path, make, mark):
    box = visit(make(tmp_path)).locator(mark).first.bounding_box()
    assert min(box["width"], box["height"]) >= 2


def test_the_timeline_turns_red_where_the_restart_departs(visit):
    page = visit(made.stored("resume"))
    optimizer, weights = (
        page.locator(".timeline rect.bad", has_text=name).bounding_box()["x"] for name in ("optimizer", "weights")
    )
    step_5 = page.locator(".timeline svg").get_by_text("5", exact=True).bounding_box()["x"]
    assert optimizer < step_5 < weights
    assert page.locator(".timeline path.bad").bounding_box()["x"] == pytest.approx(optimizer, abs=4)


def test_the_matrix_has_saves_as_rows(visit):
    rows = visit(made.stored("roundtrip")).locator(".matrix tr").all()[1:]
    assert [row.locator(".verdict").all_inner_texts() for row in rows] == [["pass", "fail", "skipped"]] * 2
