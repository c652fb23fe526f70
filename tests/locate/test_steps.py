"""What is the same batch, the same step and the same function, for programs of other forms than program.py's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.locate import program
from tests.locate.support import errors, locate_functions, locate_jobs


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def batches(count=3):
    return torch.randn(count, 6, 8, generator=torch.Generator().manual_seed(1))


def test_exact_names_the_first_module_that_differs_at_all():
    assert locate_jobs("decoder", "decoder", exact=True).summary.startswith("the programs agree bit for bit")
    assert errors(locate_jobs("decoder", "decoder sdpa", exact=True)) == [("rounding", "model.layers.0.self_attn")]


def test_two_faults_are_told_in_order_of_execution():
    report = locate_jobs("decoder", "decoder mask_left_out another_activation gradient_halved", range(1, 2))
    places = ["model.layers.0.mlp.act_fn", "model.layers.2.self_attn", "model.layers.1.mlp"]
    assert errors(report) == list(zip(["forward", "forward", "backward"], places, strict=True))


def test_a_later_step_begins_from_as_weights_and_optimizer_state():
    drifted = locate_jobs("experts", "experts other_betas", range(3, 4))
    assert errors(drifted) == [("hyperparameters", None)]
    assert "had drifted" in drifted.findings[-1].message
    assert locate_jobs("experts", "experts fused accumulated", range(3, 5))
    assert locate_jobs("decoder", "decoder wrong_from_step_three", range(1, 3))
    assert locate_jobs("decoder", "decoder wrong_from_step_three", range(4, 5)).findings[0].step == 4


def test_dropout_needs_the_same_random_state():
    assert locate_jobs("convnet dropout", "convnet dropout channels_last")
    assert errors(locate_jobs("convnet dropout", "convnet dropout another_seed")) == [("rng", None)]
    assert locate_jobs("convnet", "convnet another_seed")


def dropping(rate, micro_batches, *, inside=False):
    class Noisy(nn.Linear):
        def forward(self, x):
            return F.dropout(super().forward(x), rate)

    def train():
        model = mlp().insert(2, Noisy(16, 16) if inside else nn.Dropout(rate))
        torch.manual_seed(micro_batches)
        for x in batches()[0].chunk(micro_batches):
            (model(x).sum() / 6).backward()

    return train


def test_other_random_numbers_excuse_only_a_module_that_does_nothing_else():
    assert locate_functions(dropping(0.2, 1), dropping(0.2, 2))
    assert errors(locate_functions(dropping(0.2, 1), dropping(0.5, 2))) == [("forward", "2")]
    report = locate_functions(dropping(0.2, 1, inside=True), dropping(0.2, 2, inside=True))
    assert (report.verdict, "random numbers are drawn there" in report.summary) == ("inconclusive", True)


def inferring(size, *, broken_from=99, data=None):
    def infer():
        model = mlp()
        with torch.inference_mode():
            for call, x in enumerate((batches(6) if data is None else data).flatten(0, 1).split(size), 1):
                if call == broken_from:
                    model[1].forward = torch.sigmoid
                model(x)

    return infer


def test_programs_that_only_infer():
    calls = range(1, 4)
    assert locate_functions(inferring(6), inferring(4), calls)
    assert locate_functions(inferring(6), inferring(6, broken_from=4), calls)
    report = locate_functions(inferring(6), inferring(6, broken_from=2), calls)
    assert (errors(report), report.findings[0].step) == ([("forward", "1")], 2)
    assert errors(locate_functions(inferring(6), inferring(6, data=batches(6) + 1), calls)) == [("data", None)]


def padded(attention, side, *, micro_batches=1, masked=True, trains=True):
    def run():
        torch.manual_seed(0)
        model = program.decoder()
        model.set_attn_implementation(attention)
        samples = [torch.randint(1, program.WORDS, (length,)) for length in (9, 5, 4, 3)]
        size = len(samples) // micro_batches
        for first in range(0, len(samples), size):
            tokens = nn.utils.rnn.pad_sequence(samples[first : first + size], batch_first=True, padding_side=side)
            mask = (tokens != 0).long()
            with torch.set_grad_enabled(trains):
                logits = model(tokens, attention_mask=mask if masked else None).logits
            if trains:
                (logits.square().sum(-1) * mask).sum().backward()

    return run


@pytest.mark.parametrize("trains", [False, True])
def test_padding_may_hold_anything_but_must_not_be_attended_to(trains):
    a = padded("eager", "left", trains=trains)
    assert locate_functions(a, padded("sdpa", "left", trains=trains))
    report = locate_functions(a, padded("sdpa", "left", masked=False, trains=trains))
    assert errors(report)[0] == ("forward", "model.layers.0.self_attn")


def test_micro_batches_may_be_padded_to_other_lengths():
    assert locate_functions(padded("sdpa", "right"), padded("sdpa", "right", micro_batches=2))
    assert locate_functions(padded("sdpa", "right", micro_batches=2), padded("sdpa", "right"))


def by_hand(rate, micro_batches=1):
    def train():
        model = mlp()
        for batch in batches():
            for x in batch.chunk(micro_batches):
                F.mse_loss(model(x), x, reduction="sum").backward()
            for weight in model.parameters():
                weight.data -= rate * weight.grad
            model.zero_grad()

    return train


def test_an_update_by_hand():
    assert locate_functions(by_hand(0.01), by_hand(0.01, 3))
    report = locate_functions(by_hand(0.01), by_hand(0.02))
    assert (errors(report), "2 times A's" in report.findings[0].message) == ([("update", None)], True)


def distilling(teacher_activation):
    def train():
        student, teacher = mlp(), mlp()
        teacher[1] = teacher_activation
        teacher[0].bias.data += 1
        optimizer = torch.optim.SGD(student.parameters(), 0.1)
        for x in batches():
            with torch.no_grad():
                target = teacher(x)
            optimizer.step(lambda x=x, target=target: F.mse_loss(student(x), target).backward())
            optimizer.zero_grad()

    return train


def test_a_second_model_and_a_closure():
    assert (
        locate_functions(distilling(nn.Tanh()), distilling(nn.Tanh()))
        .covered[0]
        .startswith("8 modules in steps 1 to 2")
    )
    assert errors(locate_functions(distilling(nn.Tanh()), distilling(nn.ReLU()))) == [("forward", "1")]


def clipping(factor):
    def train():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in batches():
            (factor * model(x).square().sum()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()

    return train


def test_clipping_does_not_hide_a_factor():
    assert locate_functions(clipping(1), clipping(1))
    assert errors(locate_functions(clipping(1), clipping(4))) == [("loss", None), ("gradients", None)]


@pytest.mark.parametrize("scale", [2.0**8, 2.0**40])
def test_a_loss_scaler_is_no_difference(scale):
    def train(scaled):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler("cpu", scale, enabled=scaled)
        for x in batches():
            with torch.autocast("cpu", torch.float16, enabled=scaled):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    report = locate_functions(lambda: train(False), lambda: train(True))
    assert report.verdict == ("pass" if scale < 2**16 else "inconclusive"), str(report)


def test_programs_with_nothing_to_pair():
    def call(model):
        return lambda: model(batches()[0])

    other = nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 3))
    assert "could be paired" in locate_functions(call(mlp()), call(other)).summary
    assert "called no model" in locate_functions(call(mlp()), call(torch.tanh)).summary
    assert locate_functions(call(mlp()), call(copy.deepcopy(mlp())))


def test_a_program_that_stops_early_is_no_pass():
    report = locate_functions(lambda: program.main("convnet"), lambda: program.main("convnet", "--steps=0"))
    assert report.verdict == "inconclusive"

    def train(steps):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in batches()[:steps]:
            model(x).sum().backward()
            optimizer.step()

    assert "B ended after step 1" in locate_functions(lambda: train(3), lambda: train(1)).summary
    assert locate_functions(lambda: train(1), lambda: train(3)).verdict == "inconclusive"
    assert locate_functions(lambda: train(1), lambda: train(1))
