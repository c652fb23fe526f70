"""Fine-tunes the last layer of SmolLM2-135M with Hugging Face Trainer, whose flags it takes. See docs/tutorial.md."""

from dataclasses import dataclass
from pathlib import Path

import torch.nn.functional as F
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).resolve().parents[1] / "LICENSE"
SAMPLES, LENGTH = 8, 16


@dataclass
class Options:
    attention: str = "sdpa"


def our_attention(module, query, key, value, attention_mask, scaling, **kwargs):
    """Grouped-query attention with a planted bug: `repeat` should be `repeat_interleave`."""
    key, value = (heads.repeat(1, module.num_key_value_groups, 1, 1) for heads in (key, value))
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling)
    return output.transpose(1, 2), None


parser = HfArgumentParser([Options, TrainingArguments])
parser.set_defaults(max_steps=10, save_steps=2, logging_steps=1, per_device_train_batch_size=2, learning_rate=1e-3)
parser.set_defaults(save_total_limit=2, use_cpu=True, report_to="none")
options, settings = parser.parse_args_into_dataclasses()

set_seed(settings.seed)
AttentionInterface.register("ours", our_attention)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32", attn_implementation=options.attention)
model.requires_grad_(False)
model.model.layers[-1].requires_grad_(True)

tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokens = tokenizer(" ".join(TEXT.read_text().split()), return_tensors="pt").input_ids[0]
data = [{"input_ids": sample, "labels": sample} for sample in tokens.split(LENGTH)[:SAMPLES]]

trainer = Trainer(model, settings, train_dataset=data, processing_class=tokenizer)
trainer.train(resume_from_checkpoint=settings.resume_from_checkpoint)
trainer.save_state()
