import pytest
from jsonschema import Draft202012Validator, ValidationError

import samerun
from samerun.cli.main import COMMANDS
from tests.render import made
from tests.render.schema import SCHEMA, validate


def test_it_is_a_schema_with_a_part_for_every_check():
    Draft202012Validator.check_schema(SCHEMA)
    described = {name for rule in SCHEMA["allOf"] for name in rule["if"]["properties"]["check"]["enum"]}
    assert described == COMMANDS.keys() - {"run"}


@pytest.mark.parametrize("make", made.QUICK)
def test_every_field_of_a_real_report_is_described(make, tmp_path):
    validate(make(tmp_path).to_dict())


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
