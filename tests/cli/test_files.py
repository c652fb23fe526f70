"""--junit, --markdown and --html."""

import os
from xml.etree import ElementTree

import pytest

from samerun import storage
from samerun.core.errors import SamerunError

ALL = "--junit out/nightly.xml --markdown out/r.md --html out/r.html"


@pytest.mark.parametrize(
    ("other", "status", "verdict", "element"),
    [
        ("a.safetensors", 0, "PASS", "system-out"),
        ("b.safetensors", 1, "FAIL", "failure"),
        ("absent", 2, "INCONCLUSIVE", "error"),
    ],
)
def test_every_output_gives_the_same_verdict(samerun, project, other, status, verdict, element):
    done = samerun(f"diff a.safetensors {other} --json {ALL}")
    assert (done.status, done.report["verdict"]) == (status, verdict.lower())
    suites = ElementTree.parse("out/nightly.xml").getroot()
    (case,) = suites.iter("testcase")
    assert (case.attrib, [child.tag for child in case]) == ({"classname": "samerun.diff", "name": "nightly"}, [element])
    assert (suites.get("failures"), suites.get("errors")) == (str(int(status == 1)), str(int(status == 2)))
    assert f"samerun diff: {verdict}" in (project / "out/r.md").read_text()
    assert f"<title>{verdict}: samerun diff" in (project / "out/r.html").read_text()


def test_only_html_pays_for_maps(samerun):
    assert "map" not in samerun("diff a.safetensors b.safetensors --json").report["tensors"][0]
    assert "map" in samerun("diff a.safetensors b.safetensors --json --html r.html").report["tensors"][0]


def test_a_forgotten_name_does_not_cost_a_file(samerun, project):
    before = (project / "b.safetensors").read_bytes()
    done = samerun("show --html b.safetensors a.safetensors")
    assert (done.status, (project / "b.safetensors").read_bytes()) == (2, before)
    assert "will not be overwritten" in done.err


@pytest.mark.parametrize("option", ["--html", "--junit", "--markdown"])
def test_our_own_report_is_replaced_whatever_its_name(samerun, project, option):
    assert samerun("diff a.safetensors a.safetensors", option, "report").status == 0
    assert samerun("diff a.safetensors b.safetensors", option, "report").status == 1
    assert "PASS" not in (project / "report").read_text()


@pytest.mark.parametrize(
    "options", ["--html .", "--html new/", "--html a.safetensors/r.html", "--html r --junit ./r", "--json --markdown -"]
)
def test_a_place_that_cannot_take_it_is_refused_before_the_check(samerun, project, options):
    assert samerun(f"seal a.safetensors {options}").status == 2
    assert sorted(os.listdir(project)) == [".git", "a.safetensors", "b.safetensors"]


def test_a_report_that_cannot_be_written_rules_out_a_pass_in_the_others_too(samerun, project, monkeypatch):
    def write(path, data, real=storage.write):
        if path.endswith(".html"):
            raise SamerunError("cannot be written: No space left on device", file=path)
        real(path, data)

    monkeypatch.setattr(storage, "write", write)
    done = samerun(f"diff a.safetensors a.safetensors {ALL}")
    assert done.status == 2
    assert "No space left" in done.out
    assert 'errors="1"' in (project / "out/nightly.xml").read_text()
    assert samerun(f"diff a.safetensors b.safetensors {ALL}").status == 1


def test_a_job_summary_is_added_to(samerun, project, monkeypatch):
    summary = project / "step_summary"
    summary.write_text("Trained for an hour.")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    samerun("diff a.safetensors a.safetensors --markdown", summary)
    samerun("diff a.safetensors b.safetensors --markdown", summary)
    text = summary.read_text()
    assert text.startswith("Trained for an hour.\n")
    assert text.index("PASS") < text.index("FAIL")


def test_a_dash_is_standard_output(samerun):
    done = samerun("diff a.safetensors b.safetensors --junit -")
    assert (done.status, ElementTree.fromstring(done.out).get("failures")) == (1, "1")
