"""Llama once more, with other names, fused weights, and rotary pairs that lie side by side."""

import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.size, self.base = config.head_dim, config.rope_parameters["rope_theta"]
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.qkv = nn.Linear(config.hidden_size, sum(self.heads) * self.size, bias=False)
        self.out = nn.Linear(self.heads[0] * self.size, config.hidden_size, bias=False)

    def rotated(self, x):
        angles = torch.arange(x.shape[2])[:, None] / self.base ** (torch.arange(0, self.size, 2) / self.size)
        even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
        pairs = even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()
        return torch.stack(pairs, -1).flatten(-2).to(x)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.size)).transpose(1, 2).split(self.heads, 1)
        mixed = F.scaled_dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.norm1, self.norm2 = (nn.RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(2))
        self.attention, self.act = Attention(config), nn.SiLU()
        self.fc1 = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.fc2 = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        gate, up = self.fc1(self.norm2(x)).chunk(2, -1)
        return x + self.fc2(self.act(gate) * up)


class Port(nn.Module):
    def __init__(self, original, *, permute=True):
        super().__init__()
        config, model = original.config, original.model
        self.tokens = nn.Embedding.from_pretrained(model.embed_tokens.weight.detach().clone(), freeze=False)
        self.blocks = nn.Sequential(*(Block(config) for _ in model.layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

        def paired(weight):
            return (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2) if permute else weight
            )

        weights = {self.norm: model.norm.weight, self.head: original.lm_head.weight}
        for block, layer in zip(self.blocks, model.layers, strict=True):
            attention, mlp = layer.self_attn, layer.mlp
            qkv = paired(attention.q_proj.weight), paired(attention.k_proj.weight), attention.v_proj.weight
            weights |= {block.attention.qkv: torch.cat(qkv), block.attention.out: attention.o_proj.weight}
            weights |= {
                block.fc1: torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
                block.fc2: mlp.down_proj.weight,
            }
            weights |= {block.norm1: layer.input_layernorm.weight, block.norm2: layer.post_attention_layernorm.weight}
        for module, weight in weights.items():
            module.weight.data = weight.detach().clone()
        if config.tie_word_embeddings:
            self.head.weight = self.tokens.weight

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.tokens(tokens))))
