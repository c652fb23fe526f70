"""Changes to program.py's job. `BUGS` and `HARMLESS` list them, each with the model that it is for."""

import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.locate.port import Port


class Bug(NamedTuple):
    name: str
    model: str
    cause: str
    module: str | None
    step: int
    words: str
    dtypes: tuple[str, ...]


BUGS, HARMLESS = [], []


def bug(model, cause, module=None, *, step=1, words="", dtypes=("float32", "bfloat16")):
    """A bug that is only for float32 lies below what bfloat16 can show."""

    def register(change):
        BUGS.append(Bug(change.__name__, model, cause, module, step, words, dtypes))
        return change

    return register


def harmless(*models):
    def register(change):
        HARMLESS.extend((change.__name__, model) for model in models)
        return change

    return register


def around(module, wrapper):
    module.forward = functools.partial(wrapper, module.forward)


def layer(job, number):
    return job.model.model.layers[number]


@harmless("decoder")
def sdpa(job):
    job.model.set_attn_implementation("sdpa")


@harmless("decoder")
def recomputed(job):
    job.model.gradient_checkpointing_enable({"use_reentrant": False})


@harmless("decoder")
def recomputed_reentrantly(job):
    job.model.gradient_checkpointing_enable({"use_reentrant": True})


@harmless("experts")
def recomputed_by_hand(job):
    around(job.model.layers, lambda forward, x: checkpoint(forward, x, use_reentrant=False))


@harmless("decoder", "experts")
def accumulated(job):
    job.micro_batches = 4


@harmless("decoder", "convnet", "experts")
def shuffled_within_the_batch(job):
    job.rows = lambda step: [torch.tensor([5, 0, 3, 1, 7, 6, 2, 4])]


@harmless("decoder", "convnet", "experts")
def autocast(job):
    job.context = lambda: torch.autocast(job.inputs.device.type, torch.bfloat16)


@harmless("convnet")
def channels_last(job):
    job.model.to(memory_format=torch.channels_last)


@harmless("convnet")
def not_in_place(job):
    for block in job.model.blocks:
        block.act.inplace = False


@harmless("convnet", "experts")
def foreach(job):
    job.settings["foreach"] = True


@harmless("experts")
def fused(job):
    job.settings["fused"] = True


@harmless("experts")
def tokens_in_another_order(job):
    for mixture in job.model.layers:
        mixture.tokens_of = lambda chosen, number: [each.flip(0) for each in torch.where(chosen == number)]


@harmless("decoder")
def norm_by_one_kernel(job):
    for module in job.model.modules():
        if type(module).__name__ == "LlamaRMSNorm":
            module.forward = lambda x, norm=module: F.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)


@harmless("convnet")
def evaluated_between_steps(job):
    def evaluate(step):
        job.updater.zero_grad()
        with torch.no_grad():
            job.model.eval()(job.inputs[0, :3])
        job.model.train()

    job.after_update = evaluate


@harmless("convnet", "experts")
def loss_scaled_and_unscaled(job):
    loss = job.loss
    job.loss = lambda *arguments: 128 * loss(*arguments)
    job.before_update = lambda step: [weight.grad.div_(128) for weight in job.model.parameters()]


@bug("decoder", "forward", "model.layers.1.self_attn", words="scaling is")
def attention_scale(job):
    layer(job, 1).self_attn.scaling *= 0.8


@bug("decoder", "forward", "model.layers.2.self_attn")
def mask_left_out(job):
    around(layer(job, 2).self_attn, lambda forward, **named: forward(**named | {"attention_mask": None}))


@bug("decoder", "forward", "model.rotary_emb")
def rotary_base(job):
    job.model.model.rotary_emb.inv_freq **= 1.5


@bug("decoder", "forward", "model.layers.0.mlp.act_fn")
def another_activation(job):
    layer(job, 0).mlp.act_fn = nn.GELU()


@bug("decoder", "forward", "model.layers.1.input_layernorm", words="variance_epsilon is 0.0001", dtypes=["float32"])
def norm_epsilon(job):
    layer(job, 1).input_layernorm.variance_epsilon = 1e-4


@bug("decoder", "forward", "model.layers.1.mlp")
def gate_and_up_exchanged(job):
    mlp = layer(job, 1).mlp
    mlp.forward = lambda x: mlp.down_proj(mlp.act_fn(mlp.up_proj(x)) * mlp.gate_proj(x))


@bug("decoder", "forward", "model.embed_tokens", words="2 times A's")
def embedding_scaled(job):
    around(job.model.model.embed_tokens, lambda forward, tokens: 2 * forward(tokens))


@bug("decoder", "forward", "model.layers.2", step=3)
def wrong_from_step_three(job):
    def break_later(step):
        job.updater.zero_grad()
        if step == 2:
            around(layer(job, 2), lambda forward, x, **named: forward(x, **named) - x)

    job.after_update = break_later


@bug("decoder", "backward", "model.layers.1.mlp")
def gradient_halved(job):
    around(layer(job, 1).mlp, lambda forward, x: forward(x / 2 + x.detach() / 2))


@bug("decoder", "backward", "model.layers.0.mlp", words="detaches")
def detached(job):
    around(layer(job, 0).mlp, lambda forward, x: forward(x.detach()))


@bug("decoder", "weights", "model.layers.2.mlp.up_proj")
def one_row_not_loaded(job):
    layer(job, 2).mlp.up_proj.weight.data[3] = 0


@bug("decoder", "loss", words="another function")
def label_smoothing(job):
    job.loss = lambda logits, targets: F.cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=0.2)


@bug("decoder", "loss", words="4 times A's")
def accumulated_without_dividing(job):
    job.micro_batches = 4
    job.loss = lambda logits, targets: F.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


@bug("decoder", "loss", dtypes=["float32"])
def uneven_micro_batches(job):
    job.micro_batches = 2
    job.rows = lambda step: torch.arange(8).split([2, 6])


@bug("decoder", "data", step=2, words="step 1")
def first_batch_again(job):
    job.inputs, job.targets = job.inputs[[0, 0, 2, 3]], job.targets[[0, 0, 2, 3]]


@bug("decoder", "hyperparameters", step=3, words="lr is 0.005")
def rate_halved_early(job):
    job.before_update = lambda step: job.updater.param_groups[0].update(lr=0.01 if step < 3 else 0.005)


@bug("convnet", "forward", "blocks.1.norm", words="training is False")
def norm_left_in_eval_mode(job):
    job.model.blocks[1].norm.eval()


@bug("convnet", "forward", "blocks.0.norm", words="how the batch is split")
def batch_norm_over_micro_batches(job):
    job.micro_batches = 4


@bug("convnet", "forward", "blocks.2.conv", words="padding_mode")
def padding_mode(job):
    job.model.blocks[2].conv.padding_mode = "reflect"


@bug("convnet", "forward", "pool")
def average_pooling(job):
    job.model.pool = nn.AvgPool2d(2)


@bug("convnet", "forward", "drop", words="p is 0.3")
def dropout_left_on(job):
    job.model.drop.p = 0.3


@bug("convnet", "update", "blocks.0.norm")
def norm_momentum(job):
    job.model.blocks[0].norm.momentum = 0.5


@bug("convnet", "data")
def inputs_not_normalised(job):
    job.inputs = job.inputs * 1.5


@bug("convnet", "gradients", "stem", words="has no gradient")
def stem_frozen(job):
    job.model.stem.requires_grad_(False)


@bug("convnet", "gradients", step=2)
def gradients_not_cleared(job):
    job.after_update = lambda step: None


@bug("convnet", "gradients", words="Only B calls clip_grad_norm_")
def clipped(job):
    job.before_update = lambda step: nn.utils.clip_grad_norm_(job.model.parameters(), 0.1)


@bug("convnet", "update", "head", words="unchanged")
def head_left_out_of_the_optimizer(job):
    weights = [weight for name, weight in job.model.named_parameters() if not name.startswith("head")]
    job.optimizer = lambda: torch.optim.AdamW(weights, **job.settings)


@bug("experts", "forward", "layers.1", words="normalised is False")
def routing_weights_not_normalised(job):
    job.model.layers[1].normalised = False


@bug("experts", "forward", "layers.2", words="top is 1")
def one_expert_for_two(job):
    job.model.layers[2].top = 1


@bug("experts", "forward", "layers.0")
def tokens_dropped(job):
    job.model.layers[0].tokens_of = lambda chosen, number: [each[:30] for each in torch.where(chosen == number)]


@bug("experts", "forward", "layers.1.experts.2.1", dtypes=["float32"])
def approximate_gelu(job):
    job.model.layers[1].experts[2][1].approximate = "tanh"


@bug("experts", "weights", words="4 other weights")
def experts_exchanged(job):
    first, second = (expert[0] for expert in job.model.layers[0].experts[:2])
    (first.weight, first.bias), (second.weight, second.bias) = (second.weight, second.bias), (first.weight, first.bias)


@bug("experts", "backward", "layers.1")
def router_detached(job):
    route = job.model.layers[1].route
    job.model.layers[1].route = lambda tokens: [each.detach() for each in route(tokens)]


@bug("experts", "hyperparameters", words="betas")
def other_betas(job):
    job.settings["betas"] = (0.9, 0.95)


@bug("experts", "update", step=2, dtypes=["float32"])
def optimizer_state_lost(job):
    job.before_update = lambda step: job.updater.state.clear()


@bug("experts", "data", words="leaves out 2")
def last_samples_dropped(job):
    job.rows = lambda step: [torch.arange(6)]


def dropout(job):
    job.model.drop.p = 0.3


def another_seed(job):
    torch.manual_seed(1)


def ddp(job):
    job.net = nn.parallel.DistributedDataParallel(job.model, find_unused_parameters=True)


def interleaved(job):
    job.rows = lambda step: torch.arange(8)[job.rank :: job.world].chunk(job.micro_batches)


def summed_over_ranks(job):
    job.before_update = lambda step: [dist.all_reduce(weight.grad) for weight in job.model.parameters()]


def fsdp(job):
    from torch.distributed.fsdp import fully_shard

    for each in (*job.model.model.layers, job.model):
        fully_shard(each)


def tensor_parallel(job):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {name: ColwiseParallel() for name in ("*.q_proj", "*.k_proj", "*.v_proj", "*.gate_proj", "*.up_proj")}
    plan |= {name: RowwiseParallel() for name in ("*.o_proj", "*.down_proj")}
    mesh = dist.init_device_mesh("cpu", (job.world,))
    for each in job.model.model.layers:
        parallelize_module(each, mesh, plan)
    job.rows = lambda step: [torch.arange(8)]


def compiled(job):
    job.net = torch.compile(job.model, backend="aot_eager")


def miscompiled(job):
    job.net = torch.compile(job.model, backend=lambda graph, _: lambda *inputs: [2 * out for out in graph(*inputs)])


@harmless("decoder")
def ported(job):
    job.net = job.model = Port(job.model)


@bug("decoder", "forward", "blocks.0.attention")
def ported_without_permuting(job):
    job.net = job.model = Port(job.model, permute=False)


@bug("decoder", "forward", "blocks.1.norm2")
def ported_with_another_norm(job):
    ported(job)
    around(job.model.blocks[1].norm2, lambda forward, x: forward(x - x.mean(-1, keepdim=True)))


@bug("decoder", "forward", "blocks.2.act")
def ported_with_another_activation(job):
    ported(job)
    job.model.blocks[2].act = nn.GELU()
