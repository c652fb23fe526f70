"""Programs that only infer, and ways to train that hide a fault or look like one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from samerun.probe.modules.feeding import disturbed
from samerun.probe.modules.values import distance
from tests.locate.support import errors, locate_functions
from tests.locate.test_steps import batches, mlp


class Attention(nn.Module):
    def __init__(self, scale=1.0, masked=-1e9, result=lambda y: y):
        super().__init__()
        torch.manual_seed(0)
        self.query, self.softmax = nn.Linear(8, 8), nn.Softmax(-1)
        self._scale, self._masked, self._result = scale, masked, result

    def forward(self, x, mask=None):
        scores = self._scale * self.query(x) @ x.mT
        return self._result(self.softmax(scores.masked_fill(torch.ones(6, 6).triu(1).bool(), self._masked)) @ x)


def inferring(model, *others, size=4, data=None):
    def infer():
        with torch.no_grad():
            for x in (batches(8) if data is None else data).split(size):
                model(x, *others)

    return infer


@pytest.mark.parametrize("masked", [-1e4, -1e9, torch.finfo().min])
def test_masked_scores_do_not_drown_the_others(masked):
    a = inferring(Attention(masked=masked))
    assert locate_functions(a, inferring(Attention(masked=-torch.inf)))
    assert errors(locate_functions(a, inferring(Attention(1.001, masked)))) == [("forward", "")]


def test_results_in_another_order_are_other_results():
    a = inferring(Attention())
    assert locate_functions(a, inferring(Attention(), size=2))
    assert errors(locate_functions(a, inferring(Attention(result=lambda y: y.flip(0)), size=2))) == [("forward", "")]


def test_a_second_result_of_another_shape_is_no_pass():
    a, b = (inferring(Attention(result=lambda y, end=end: (y, y[..., :end]))) for end in (4, 5))
    assert locate_functions(a, a)
    assert locate_functions(a, b).verdict == "inconclusive"


def test_a_first_sentence_is_not_padding():
    sentences = (torch.arange(6) > 2).long().expand(4, 6)
    wrong = Attention(result=lambda y: torch.cat([2 * y[:, :1], y[:, 1:]], 1))
    assert errors(locate_functions(inferring(Attention(), sentences), inferring(wrong, sentences))) == [("forward", "")]


@pytest.mark.parametrize("data", [batches(8), batches(4).repeat(2, 1, 1)], ids=["distinct", "repeated"])
def test_inferring_less_is_no_pass(data):
    a = inferring(Attention(), data=data)
    assert locate_functions(a, a)
    assert locate_functions(a, inferring(Attention(), data=data[:4])).verdict == "inconclusive"


def test_a_model_that_only_one_side_calls_is_no_pass():
    first, second = Attention(), mlp()
    one, both = inferring(first), inferring(lambda x: second(first(x)))
    assert locate_functions(both, both)
    direct = inferring(lambda x: Attention().forward(x), size=8)
    for a, b in ((one, both), (both, one), (one, direct)):
        assert locate_functions(a, b).verdict == "inconclusive"


def test_one_kernel_for_a_whole_layer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    assert locate_functions(inferring(layer), inferring(layer))


def training(forward=lambda model, x: model(x), *, make=mlp, before=lambda model: None, backward=None):
    def train():
        model = make()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        before(model)
        for x in batches():
            loss = forward(model, x).square().mean()
            backward(model, loss) if backward else loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


def test_a_model_may_be_called_through_forward_or_a_holder():
    direct = training(lambda model, x: model.forward(x))
    held = training(lambda model, x: model["net"](x), make=lambda: nn.ModuleDict({"net": mlp()}))
    for other in (direct, held):
        assert locate_functions(other, training())
        assert locate_functions(training(), other)


def test_gradients_by_autograd_grad():
    def times(factor):
        def backward(model, loss):
            gradients = torch.autograd.grad(factor * loss, model.parameters())
            for weight, gradient in zip(model.parameters(), gradients, strict=True):
                weight.grad = gradient

        return training(backward=backward)

    assert locate_functions(training(), times(1))
    assert errors(locate_functions(times(1), times(2))) == [("loss", None), ("gradients", None)]


def test_an_evaluation_on_the_training_data_is_not_the_step():
    def evaluate(model):
        with torch.no_grad():
            model.eval()(batches()[0])
        model.train()

    def make():
        return mlp().append(nn.BatchNorm1d(8))

    report = locate_functions(training(make=make), training(make=make, before=evaluate))
    assert (report.verdict, report.findings) == ("pass", [])


def test_a_frozen_part_is_watched_in_every_step():
    def probing(wrong_from):
        calls = iter(range(1, 9))

        def forward(model, x):
            if next(calls) == wrong_from:
                model[0].forward = lambda x: x.repeat(1, 2)
            with torch.no_grad():
                features = model[0](x)
            return model[2](features)

        return training(forward)

    assert locate_functions(probing(9), probing(9))
    assert errors(locate_functions(probing(9), probing(2))) == [("forward", "0")]


def with_teacher(calls, wrong_from=99):
    """In each step, a second model is called so many times without gradients."""

    def train():
        student, teacher = mlp(), mlp()
        teacher[0].bias.data += 1
        optimizer = torch.optim.SGD(student.parameters(), 0.1)
        for x in batches():
            student(x).square().mean().backward()
            for call in range(1, calls + 1):
                teacher[1].forward = torch.sigmoid if call >= wrong_from else torch.tanh
                with torch.no_grad():
                    teacher(x + call)
            optimizer.step()

    return train


def test_passes_without_gradients_are_watched_up_to_a_limit_and_listed_beyond_it():
    step = range(1, 2)
    assert locate_functions(with_teacher(16), with_teacher(16), step).not_covered == []
    assert errors(locate_functions(with_teacher(16), with_teacher(16, 16), step)) == [("forward", "model2.1")]
    report = locate_functions(with_teacher(17), with_teacher(17, 17), step)
    assert report.not_covered == ["in A and B, passes without gradients after the first 16 in a step"]


def evaluate(model, x):
    with torch.no_grad():
        model(x)


def in_a_thread(model, x):
    with ThreadPoolExecutor() as pool:
        pool.submit(evaluate, model, x).result()


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (None, evaluate, "in B, passes without gradients between steps"),
        (
            lambda model, x: [evaluate(model, x) for _ in range(3)],
            None,
            "in B, passes without gradients after the first 2",
        ),
        (None, in_a_thread, "in B, calls from other threads"),
        (None, lambda model, x: torch.vmap(model)(x), "in B, calls under a tracer or a transform"),
    ],
)
def test_what_went_unwatched_is_listed(before, after, words):
    def train():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if before:
            before(model, batches()[2])
        for x in batches():
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if after:
                after(model, x)

    report = locate_functions(training(), train)
    [line] = report.not_covered
    assert (report.verdict, line.startswith(words)) == ("pass", True), str(report)


def test_outputs_past_the_limit_are_listed():
    many = inferring(Attention(result=lambda y: tuple(y + number for number in range(33))))
    assert "any inputs or outputs of a call after the first 32" in str(locate_functions(many, many).not_covered)
    assert "after the first" not in str(locate_functions(inferring(Attention()), inferring(Attention())).not_covered)


@pytest.mark.filterwarnings("error")
def test_a_mask_of_the_lowest_number_overflows_nothing():
    scores = np.tile(np.float32([0.5, np.finfo("f4").min]), 50)
    with np.errstate(all="raise"):
        noisy = disturbed(scores, 0.01, seed=0)
        assert 0.005 < distance(noisy, scores).relative < 0.02
    assert np.array_equal(noisy[1::2], scores[1::2])


def test_clipping_by_a_norm_taken_before():
    def clipping(limit):
        def backward(model, loss):
            loss.backward()
            norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
            nn.utils.clip_grads_with_norm_(model.parameters(), limit, norm)

        return training(backward=backward)

    assert locate_functions(clipping(0.01), clipping(0.01))
    assert errors(locate_functions(clipping(0.01), clipping(0.02))) == [("hyperparameters", None)]
    report = locate_functions(training(), clipping(100))
    assert (report.verdict, "may not later" in report.findings[0].message) == ("pass", True)


def test_untied_weights_are_named():
    def square():
        model = mlp().extend([nn.Linear(8, 8), nn.Linear(8, 8)])
        model[4].weight.data.copy_(model[3].weight)
        return model

    tied = training(make=square, before=lambda model: setattr(model[4], "weight", model[3].weight))
    assert locate_functions(tied, tied)
    assert "Only A ties 4.weight to 3.weight" in locate_functions(tied, training(make=square)).findings[0].message


def test_nan_on_both_sides_is_no_pass():
    broken = training(lambda model, x: model(x) * torch.nan)
    assert "NaN" in locate_functions(broken, broken).summary


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x, labels=None):
        if isinstance(x, dict):
            x["logits"] = self.net(x["x"])
            return x["logits"]
        return nn.functional.cross_entropy(self.net(x), labels)


def test_the_order_of_keywords_is_no_difference():
    def by_name(model, x):
        return model(labels=(x[:, 0] > 0).long(), x=x)

    def by_place(model, x):
        return model(x, (x[:, 0] > 0).long())

    assert locate_functions(training(by_place, make=Classifier), training(by_name, make=Classifier))


def test_a_module_may_write_into_its_batch():
    def passing(*names):
        def forward(model, x):
            values = {"x": x.requires_grad_(), "labels": torch.zeros(6)}
            batch = {name: values[name] for name in names}
            model(batch)
            return batch["logits"]

        return training(forward, make=Classifier)

    assert locate_functions(passing("x", "labels"), passing("labels", "x"))


def test_sparse_gradients_and_torchscript():
    def embedding(sparse):
        def make():
            return mlp().insert(0, nn.Embedding(4, 8, sparse=sparse))

        return training(lambda model, x: model((x > 0).long()), make=make)

    assert locate_functions(embedding(False), embedding(True))
    scripted = training(make=lambda: nn.Sequential(torch.jit.script(mlp()), nn.Linear(8, 8)))
    assert locate_functions(scripted, scripted)


def test_only_rounding_excuses_a_few_gradients():
    def forward(model, x):
        return model(x.repeat(50, 1).bfloat16())

    def lose_a_row(model):
        keep = (torch.arange(300) > 0)[:, None]
        model[1].forward = lambda x: torch.where(keep, x, x.detach()).tanh()

    a = training(forward, make=lambda: mlp().bfloat16())
    b = training(forward, make=lambda: mlp().bfloat16(), before=lose_a_row)
    assert errors(locate_functions(a, b)) == [("backward", "1")]


def test_a_random_module_that_is_more_than_dropout_is_no_pass():
    def dropping(scale, parts):
        def make():
            model = mlp()
            model[1].forward = lambda x: scale * x * (torch.rand_like(x) > 0.3)
            return model

        return training(lambda model, x: torch.cat([model(each) for each in x.chunk(parts)]), make=make)

    assert locate_functions(dropping(1, 1), dropping(1, 2))
    assert locate_functions(dropping(1, 1), dropping(2, 2)).verdict == "inconclusive"


def test_models_may_be_called_in_another_order_or_never():
    def distilling(order):
        def train():
            student, teacher, average = mlp(), mlp(), mlp()
            teacher[0].bias.data += 1
            optimizer = torch.optim.SGD(student.parameters(), 0.1)
            for x in batches():
                first, second = (model(x) for model in [student, teacher][::order])
                (first - second).square().mean().backward()
                optimizer.step()
                average.load_state_dict(student.state_dict())

        return train

    report = locate_functions(distilling(1), distilling(-1))
    assert report.verdict == "pass", str(report)
    assert "models that B never called, such as an EMA: Sequential" in report.not_covered


def test_a_fault_in_micro_batches_is_not_held_against_other_rows():
    def train(parts, activation):
        model = mlp()
        model[1] = activation
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, batch in enumerate(batches(5)):
            for x in batch.chunk(parts):
                (model(x) - x).square().sum().div(48).backward()
            optimizer.param_groups[0]["lr"] = 0.1 / parts if step > 3 else 0.1
            optimizer.step()
            optimizer.zero_grad()

    report = locate_functions(lambda: train(1, nn.Tanh()), lambda: train(3, nn.Sigmoid()), range(1, 6))
    assert errors(report) == [("forward", "1"), ("hyperparameters", None)]
    assert "begins at step 5" in report.findings[1].message
