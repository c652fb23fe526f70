import pytest
from jsonschema import Draft202012Validator, ValidationError

import samerun
from samerun.cli.main import COMMANDS
from samerun.render import html
from tests.render import made
from tests.render.schema import SCHEMA, validate


def test_it_is_a_schema_with_a_part_for_every_check():
    Draft202012Validator.check_schema(SCHEMA)
    described = {name for rule in SCHEMA["allOf"] for name in rule["if"]["properties"]["check"]["enum"]}
    assert described == COMMANDS.keys() - {"run"}


@pytest.mark.parametrize("make", made.QUICK)
def test_every_field_of_a_real_report_is_described(make, tmp_path):
    validate(make(tmp_path).to_dict())


@pytest.mark.slow
@pytest.mark.parametrize("make", [made.resume, made.repeat, made.roundtrip])
def test_the_checks_that_train_are_described_and_drawn(make, tmp_path):
    report = make(tmp_path)
    validate(report.to_dict())
    assert report.verdict == ("pass" if make is made.repeat else "fail")
    assert ('class="matrix"' if make is made.roundtrip else "Steps against state") in html.render(report)


@pytest.mark.parametrize("check", ["resume", "roundtrip"])
def test_a_report_of_version_1_stays_valid(check):
    validate(made.stored(check).to_dict())


def test_a_check_that_stopped_early(tmp_path):
    validate(samerun.verify(tmp_path / "absent").to_dict())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda report: report.pop("verdict"),
        lambda report: report.update(novel=1),
        lambda report: report["findings"][0].update(severity="fatal"),
        lambda report: report["tensors"][0].update(l2="NaN"),
        lambda report: report["tensors"][0].update(novel=1),
    ],
)
def test_a_wrong_report_is_refused(spoil, tmp_path):
    report = made.diff(tmp_path).to_dict()
    spoil(report)
    with pytest.raises(ValidationError):
        validate(report)
