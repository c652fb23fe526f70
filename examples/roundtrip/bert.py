"""A tiny BERT from `transformers`, with tied weights, under FSDP2 and tensor parallelism. DCP saves and loads it.

samerun roundtrip examples/roundtrip/bert.py
"""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import BertConfig, BertForMaskedLM, get_cosine_schedule_with_warmup

VOCABULARY = 50
PLAN = {
    "bert.embeddings.word_embeddings": RowwiseParallel(input_layouts=Replicate()),
    "bert.encoder.layer.*.attention.self.query": ColwiseParallel(),
    "bert.encoder.layer.*.attention.self.key": ColwiseParallel(),
    "bert.encoder.layer.*.attention.self.value": ColwiseParallel(),
    "bert.encoder.layer.*.attention.output.dense": RowwiseParallel(),
    "bert.encoder.layer.*.intermediate.dense": ColwiseParallel(),
    "bert.encoder.layer.*.output.dense": RowwiseParallel(),
    "cls.predictions.decoder": ColwiseParallel(output_layouts=Replicate()),
}


def build(mesh):
    config = BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=28,
        max_position_embeddings=11,
    )
    model = BertForMaskedLM(config).to(mesh.device_type).train()
    if mesh["tp"].size() > 1:
        parallelize_module(model, mesh["tp"], PLAN)
        # Sharding made new parameters, which have to be tied again.
        head = model.cls.predictions
        head.decoder.weight, head.bias = model.bert.embeddings.word_embeddings.weight, head.decoder.bias
    if mesh["dp"].size() > 1:
        fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
    scheduler = get_cosine_schedule_with_warmup(optimizer, num_warmup_steps=2, num_training_steps=10)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "mesh": mesh}


def step(state):
    data = state["mesh"]["dp"]
    tokens = torch.randint(VOCABULARY, (data.size(), 2, 8), device=data.device_type)[data.get_local_rank()]
    state["model"](input_ids=tokens, labels=tokens).loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def state_dicts(state):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    return {"model": model, "optimizer": optimizer, "scheduler": state["scheduler"].state_dict()}


def save(state, path):
    dcp.save(state_dicts(state), checkpoint_id=path)


def load(state, path):
    loaded = state_dicts(state)
    dcp.load(loaded, checkpoint_id=path)
    set_state_dict(
        state["model"], state["optimizer"], model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    state["scheduler"].load_state_dict(loaded["scheduler"])
