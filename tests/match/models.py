"""A small Llama in Hugging Face's layout, and converters for it that are written apart from the conventions."""

import gguf
import numpy as np

HEADS, KV_HEADS, HIDDEN, INNER, VOCABULARY = 4, 2, 64, 96, 50
CONFIG = {
    "model_type": "llama",
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "vocab_size": VOCABULARY,
}
GGUF_NAMES = {
    "model.layers": "blk", "model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output",
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output", "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down", "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
}  # fmt: skip


def randn(*shape, seed=0, size=0.05):
    return (size * np.random.default_rng(seed).standard_normal(shape)).astype("f4")


def llama(layers=3, *, fresh=False, seed=0):
    """If `fresh`, its norms are all ones and its biases all zeros."""
    seeds = iter(range(1000 * seed, 1000 * seed + 1000))
    size = 0.0 if fresh else 0.05
    shapes = {"self_attn.q_proj": (HIDDEN, HIDDEN), "self_attn.o_proj": (HIDDEN, HIDDEN)}
    shapes |= dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (HIDDEN * KV_HEADS // HEADS, HIDDEN))
    shapes |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}
    state = {
        f"{name}.weight": randn(VOCABULARY, HIDDEN, seed=next(seeds)) for name in ("model.embed_tokens", "lm_head")
    }
    state["model.norm.weight"] = 1 + randn(HIDDEN, seed=next(seeds), size=size)
    for layer in range(layers):
        prefix = f"model.layers.{layer}"
        for name, shape in shapes.items():
            state[f"{prefix}.{name}.weight"] = randn(*shape, seed=next(seeds))
            if name[-6] in "qkv":
                state[f"{prefix}.{name}.bias"] = 0 + randn(shape[0], seed=next(seeds), size=size)
        for name in ("input_layernorm", "post_attention_layernorm"):
            state[f"{prefix}.{name}.weight"] = 1 + randn(HIDDEN, seed=next(seeds), size=size)
    return state


def configured(state):
    return {**state, "config": CONFIG}


def rotary(array, heads):
    return array.reshape(heads, 2, -1, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)


def grouped(arrays, groups):
    blocks = [array.reshape(groups, -1, *array.shape[1:]) for array in arrays]
    return np.concatenate(blocks, 1).reshape(-1, *arrays[0].shape[1:])


def as_gguf(state):
    converted = {}
    for key, array in state.items():
        heads = HEADS if "q_proj" in key else KV_HEADS if "k_proj" in key else None
        for old, new in GGUF_NAMES.items():
            key = key.replace(old, new)
        converted[key] = rotary(array, heads) if heads else array.copy()
    return converted


def write_gguf(path, tensors, kind="F16", *, rope_base=CONFIG["rope_theta"], edit=lambda key, data: None):
    """`edit` may change the stored bytes of each matrix."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    if rope_base:
        writer.add_rope_freq_base(rope_base)
    for key, array in tensors.items():
        own = gguf.GGMLQuantizationType[kind if array.ndim > 1 else "F32"]
        data = gguf.quantize(np.ascontiguousarray(array), own)
        edit(key, data)
        writer.add_tensor(key, data, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_megatron(state, *, groups=KV_HEADS, names=("decoder.layers", "linear_")):
    """With other `names`, no convention knows it."""
    layers, linear = names
    padding = np.zeros((64 - VOCABULARY, HIDDEN), "f4")
    converted = {
        "embedding.word_embeddings.weight": np.concatenate([state["model.embed_tokens.weight"], padding]),
        "output_layer.weight": np.concatenate([state["lm_head.weight"], padding]),
        "decoder.final_layernorm.weight": state["model.norm.weight"].copy(),
    }
    for layer in range(sum("down_proj" in key for key in state)):
        own = {key.split(".", 3)[3]: array.copy() for key, array in state.items() if f".layers.{layer}." in key}
        made = {
            "self_attention.{}qkv.layer_norm_weight": own["input_layernorm.weight"],
            "self_attention.{}proj.weight": own["self_attn.o_proj.weight"],
            "mlp.{}fc1.layer_norm_weight": own["post_attention_layernorm.weight"],
            "mlp.{}fc1.weight": np.concatenate([own["mlp.gate_proj.weight"], own["mlp.up_proj.weight"]]),
            "mlp.{}fc2.weight": own["mlp.down_proj.weight"],
        }
        for kind in ("weight", "bias"):
            made[f"self_attention.{{}}qkv.{kind}"] = grouped([own[f"self_attn.{x}_proj.{kind}"] for x in "qkv"], groups)
        converted |= {f"{layers}.{layer}.{key.format(linear)}": array for key, array in made.items()}
    return converted


def as_unknown(state):
    return as_megatron(state, names=("h", ""))


def errors(report):
    """The keys of each error, by its cause."""
    return {finding.cause: set(finding.keys) for finding in report.findings if finding.severity == "error"}
