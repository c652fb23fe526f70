"""Fine-tunes a pretrained language model on a fixed text, without dropout."""

import argparse
import this

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.locate.port import Port


def main(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--attention", default="sdpa")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--port", choices=["right", "unpermuted"])
    parser.add_argument("--scale", type=float, default=1, help="of the second layer's attention")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--shape", type=int, nargs=2, default=[4, 128])
    options = parser.parse_args(arguments)
    dtype = getattr(torch, options.dtype)
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=dtype, attn_implementation=options.attention
    ).eval()
    [module for module in model.modules() if hasattr(module, "scaling")][1].scaling *= options.scale
    if options.port:
        model = Port(model, permute=options.port == "right")
    text = "".join(this.d.get(letter, letter) for letter in this.s)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text).input_ids * 2)
    samples, length = options.shape
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    for step in range(options.steps):
        batch = tokens.unfold(0, length + 1, 5)[step * samples : (step + 1) * samples]
        output = model(batch[:, :-1])
        F.cross_entropy(getattr(output, "logits", output).float().flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
