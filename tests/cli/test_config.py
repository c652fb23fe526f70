import re

import pytest

DIFF = "diff a.safetensors b.safetensors"


@pytest.fixture
def configure(project):
    return (project / "pyproject.toml").write_text


@pytest.mark.parametrize(
    "text",
    [
        "[tool.samerun.diff]\nrtol = 1e-3",
        "[tool.samerun.diff]\nignore = ['bias']",
        "[tool.samerun.diff]\nignore = 'bias'",
        "[tool.samerun]\natol = 1\nrequire_seal = true",
        "[tool.samerun]\natol = 0\ndiff.atol = 1",
    ],
)
def test_a_default_applies_and_can_be_switched_off(samerun, configure, text):
    configure(text)
    assert samerun(DIFF).status == 0
    assert samerun(DIFF, "--no-config").status == 1


def test_the_report_says_which_settings_it_used_and_the_command_line_wins(samerun, configure, project):
    configure("[tool.samerun.diff]\nrtol = 1e-3\ntensors-only = true")
    assert f"rtol = 0.001, tensors-only = true, from {project / 'pyproject.toml'}" in samerun(DIFF).out
    done = samerun(DIFF, "--json", "--rtol", "0")
    assert (done.status, done.report["config"]["settings"]) == (1, {"tensors-only": True})
    missing = samerun("diff a.safetensors absent --html r.html")
    assert missing.status == 2
    assert "absent: no such file" in missing.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.samerun.diff]\nrtoll = 1", "has no option 'rtoll'.*Did you mean rtol?"),
        ("[tool.samerun]\nignor = 'a'", "has no option 'ignor'.*Did you mean ignore?"),
        ("[tool.samerun.dif]\nrtol = 1", "has no command 'dif'.*Did you mean diff?"),
        ("[tool.samerun.verify]\nrtol = 1", "has no option 'rtol'.*The options are: "),
        ("[tool.samerun.diff]\nrtol = true", "rtol in .*not a string or a number"),
        ("[tool.samerun.diff]\nrtol = 'small'", "rtol in .*not a valid float"),
        ("[tool.samerun.diff]\ntensors-only = 'false'", "not true or false"),
        ("[tool.samerun.diff]\ntensors-only = true\ntensors_only = false", "twice"),
        ("[tool.samerun.diff]\ndask = 'tcp://127.0.0.1:1'", "dask cannot be set"),
        ("[tool.samerun.seal]\nforce = true", "force cannot be set"),
        ("[[tool.samerun]]\nrtol = 1", "must be a table"),
        ("[tools.samerun]\nrtol = 1", "should be .tool.samerun."),
        ("[tool.samerun\n", "not valid TOML.*line 1"),
    ],
)
def test_a_slip_is_an_error_that_names_the_file(samerun, configure, text, message):
    configure(text)
    done = samerun(DIFF, "--json")
    (finding,) = done.report["findings"]
    assert (done.status, done.report["check"], finding["cause"]) == (2, "diff", "usage")
    assert finding["file"].endswith("pyproject.toml")
    assert re.search(message, f"{finding['message']} {finding.get('fix')}")
    assert samerun("diff --help").status == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(samerun, configure, encoding):
    configure("[tool.samerun.diff]\nrtol = 1e-3\n", encoding=encoding, newline="\r\n")
    assert samerun(DIFF).status == 0


def test_the_search_goes_up_past_other_projects_but_not_out_of_the_repository(samerun, configure, project, monkeypatch):
    configure("[tool.samerun.diff]\nrtol = 1e-3")
    (project / "sub").mkdir()
    (project / "sub/pyproject.toml").write_text("[broken, and not ours")
    monkeypatch.chdir("sub")
    assert samerun("diff ../a.safetensors ../b.safetensors").status == 0
    (project / "sub/.git").mkdir()
    assert samerun("diff ../a.safetensors ../b.safetensors").status == 1
