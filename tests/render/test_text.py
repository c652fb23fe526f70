"""Text from users' files stays text in every output."""

import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import click
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from samerun import Finding, Report
from samerun.render import html, junit, markdown, terminal
from tests.render import made

MARKUP = (
    "<x-tag a=\"'><script>alert(1)</script> \x1b[2J\r\n# [link](//b) ![i](c) ``` *em* | @team #12 ]]> \u202e{{7*7}}"
)
OUR_MARKDOWN = re.compile("(heading|paragraph|bullet_list|list_item|strong)_(open|close)|inline|text|code_inline|fence")


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.text += data


def saying(text):
    finding = Finding(cause="changed", message=f"{text}!", keys=[text, "k"], fix=text, details={"log": [text]})
    return Report(check="diff", summary=text, findings=[finding], covered=[text], not_covered=[text])


def assert_inert(report):
    for text in (click.unstyle(terminal.render(report)), markdown.render(report), html.render(report)):
        assert text.replace("\n", "").isprintable()
    assert "\x1b[2J" not in terminal.render(report)
    assert len(list(ElementTree.fromstring(junit.render(report, name=MARKUP).encode()).iter())) == 4

    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown.render(report))[1:]
    tokens = [token for block in blocks for token in [block, *(block.children or ())]]
    assert [token.type for token in tokens if not OUR_MARKDOWN.fullmatch(token.type)] == []
    assert sum(token.type == "heading_open" for token in tokens) == 1
    assert not re.search(r"[@#$]|//|www\.", "".join(token.content for token in tokens if token.type == "text"))

    tags = [tag for tag, _ in Tags(html.render(report)).tags]
    assert (tags.count("script"), tags.count("x-tag")) == (1, 0)


@given(st.text("`*_[]()<>#@!|\\&~-+=:/$1.a \t\n\x00\x1b\x85\ud800\uffff", min_size=1, max_size=12))
@example(MARKUP)
@example("www.example.com")
def test_any_text_in_any_field(text):
    assert_inert(saying(text))


@pytest.mark.parametrize("make", made.QUICK)
def test_a_key_or_a_file_name_in_each_real_report(make, tmp_path):
    report = make(tmp_path, MARKUP)
    assert report.details
    assert_inert(report)
    if make in (made.show, made.diff, made.verify, made.metrics):
        assert "<x-tag a=\"'><script>" in Tags(html.render(report)).text


def test_markdown_keeps_the_words():
    rendered = MarkdownIt().render(markdown.render(saying("In a_b.c, 3 of 1,024 (2.5%) differ: <b>`x`.")))
    assert "Result: In a_b.c, 3 of 1,024 (2.5%) differ: <b>`x`." in Tags(rendered).text


def test_markdown_fits_in_a_comment_and_says_what_it_left_out():
    report = saying("x_" * 50_000)
    report.findings *= 1000
    text = markdown.render(report)
    assert len(text) < 65_536
    assert re.search(r"and 9\d\d more findings", text)
    assert "**Not covered:**" in text


@pytest.mark.parametrize("check", ["resume", "roundtrip"])
def test_names_in_a_timeline_and_a_matrix(check):
    report = made.stored(check, MARKUP)
    assert_inert(report)
    assert "<x-tag" in Tags(html.render(report)).text


@pytest.mark.parametrize(("message", "listed"), [("In a.1 and bias.", False), ("In a.10 and head.bias.", True)])
def test_keys_are_listed_unless_the_message_names_them(message, listed):
    report = Report(check="diff", summary="s", findings=[Finding(cause="c", message=message, keys=["a.1", "bias"])])
    assert ("in: a.1, bias" in terminal.render(report)) == listed


def test_a_fault_in_every_layer_is_told_once_and_hides_no_other():
    modules = [f"layers.{i}.attention" for i in range(30)] + ["layers.7.norm"]
    findings = [
        Finding(cause="forward", message=f"{module} is {10 + i}% apart.", details={"module": module})
        for i, module in enumerate(modules)
    ]
    report = Report(check="any", summary="they part", findings=findings)
    assert click.unstyle(terminal.render(report)).splitlines()[1:] == [
        "  forward  layers.0.attention is 10% apart. Likewise in layers.{1..29}.attention.",
        "  forward  layers.7.norm is 40% apart.",
    ]
    assert terminal.render(report, verbose=True).count("apart") == len(modules)
