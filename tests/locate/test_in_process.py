"""`compare_modules`, and the reports."""

import copy

import pytest
import torch

from samerun.render import html, terminal
from samerun.testing import assert_modules_agree
from samerun.torch import compare_modules
from tests.locate import program
from tests.locate.port import Port
from tests.locate.support import errors
from tests.render.schema import validate
from tests.render.test_text import MARKUP, assert_inert

IMAGES = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def test_the_modules_are_left_as_they_were():
    a, b = program.ConvNet(), program.ConvNet()
    b.head.weight.grad = gradient = torch.ones_like(b.head.weight)
    before, random = copy.deepcopy(b.state_dict()), torch.get_rng_state()
    assert errors(compare_modules(a, b, IMAGES)) == [("weights", None)]
    torch.testing.assert_close(b.state_dict(), before, rtol=0, atol=0)
    assert (b.head.weight.grad, b.stem.weight.grad) == (gradient, None)
    assert torch.equal(torch.get_rng_state(), random)
    assert "max" not in vars(torch.Tensor)


def test_the_assertion_names_the_module():
    a = program.ConvNet()
    b = copy.deepcopy(a).bfloat16()
    assert "a fault shows from 1.6%" in assert_modules_agree(a, b, IMAGES).covered[1]
    b.blocks[1].conv.padding_mode = "circular"
    with pytest.raises(AssertionError, match=r"in blocks\.1\.conv"):
        assert_modules_agree(a, b, IMAGES)


def test_a_port_is_paired_through_its_weights():
    a, tokens = program.decoder(), torch.arange(24).view(2, 12)
    with torch.no_grad():
        report = compare_modules(a, Port(a), tokens)
    pairs = {each["module"]: each["module_a"] for each in report.modules}
    assert (report.verdict, pairs["blocks.2.attention.out"]) == ("pass", "model.layers.2.self_attn.o_proj")


def test_a_difference_within_rounding_is_a_warning_if_it_is_in_one_layer_only():
    a = program.Experts()
    b = copy.deepcopy(a)
    b.layers[1].norm.eps *= 1.01
    b.layers[2].norm.register_forward_hook(lambda module, inputs, output: output * (1 + 2e-7))
    report = compare_modules(a, b, torch.arange(24).view(2, 12))
    assert (report.verdict, report.attributes[0]["key"]) == ("pass", "layers.1.norm.eps")
    b.layers[1].norm.eps = a.layers[1].norm.eps
    [finding] = compare_modules(a, b, torch.arange(24).view(2, 12)).findings
    assert (finding.severity, finding.details["module"]) == ("warning", "layers.2.norm")


def test_reports_keep_users_text_as_text():
    name = "<img src=x>[bold]"
    a = torch.nn.Sequential(torch.nn.Linear(8, 8))
    b = copy.deepcopy(a)
    a.add_module(name, torch.nn.Tanh())
    b.add_module(name, torch.nn.ReLU())
    report = compare_modules(a, b, IMAGES)
    validate(report.to_dict())
    page = html.render(report)
    assert (name not in page, "&lt;img src=x&gt;" in page, "data:image/png" in page) == (True, True, True)
    assert name in terminal.render(report, verbose=True)


def test_names_attributes_and_settings_stay_text_in_every_report():
    def model(activation, note):
        made = type(MARKUP, (torch.nn.Sequential,), {})(torch.nn.Identity(), copy.deepcopy(linear))
        made.add_module(MARKUP, activation)
        setattr(activation, MARKUP, note)
        return made

    linear = torch.nn.Linear(8, 8)
    b = model(torch.nn.ReLU(), f"{MARKUP}!")
    a = model(torch.nn.Tanh(), MARKUP)
    b.register_forward_hook(lambda module, inputs, output: 2 * output)
    report = compare_modules(a, b, IMAGES)
    assert (errors(report), len(report.attributes)) == ([("forward", MARKUP), ("forward", "")], 1)
    report.details["environment"].append({"key": MARKUP, "a": MARKUP, "b": None})
    assert_inert(report)
    assert "\x1b[2J" not in terminal.render(report, verbose=True)


class Two(torch.nn.Module):
    def __init__(self, before=lambda x: x, after=lambda y: y):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        self._before, self._after = before, after

    def forward(self, x):
        x = self._before(x)
        return self.first(x), self._after(self.second(x))


@pytest.mark.parametrize("where", ["before", "after"])
@pytest.mark.parametrize("fault", [torch.detach, lambda x: x / 2 + x.detach() / 2], ids=["cut", "halved"])
def test_the_gradients_of_the_input_and_of_every_output_count(where, fault):
    assert compare_modules(Two(), Two(**{where: torch.clone}), IMAGES)
    assert errors(compare_modules(Two(), Two(**{where: fault}), IMAGES))[0] == ("backward", "")


def test_modules_without_weights():
    assert compare_modules(torch.nn.GELU(), torch.nn.GELU(), IMAGES)
    assert errors(compare_modules(torch.nn.GELU(), torch.nn.GELU("tanh"), IMAGES)) == [("forward", "")]
