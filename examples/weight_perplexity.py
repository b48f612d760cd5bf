"""Measures what INT8 and int4 weights cost a pretrained language model, on the GPU or else in the simulator.

    pip install transformers
    python examples/weight_perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct

The linear layers of its blocks are quantised from bf16, and dequantised again. The model then runs in f32, on 2,048
tokens of the Python language reference, which comes with Python. The output layer stays as it is.
"""

import pydoc_data.topics
import sys

import torch
import transformers

from lanewise import ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMATS = {
    "INT8": {"format": "int8"},
    "int4 in groups of 32": {"format": "int4", "group_size": 32},
    "int4 in groups of 64": {"format": "int4", "group_size": 64},
    "int4 in groups of 128": {"format": "int4", "group_size": 128},
}


def load(name):
    """The model, and 1,024 tokens from each of two chapters."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = [tokenizer(pydoc_data.topics.topics[topic][:9000]).input_ids[:1024] for topic in ("execmodel", "types")]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to(DEVICE), torch.tensor(ids, device=DEVICE)


@torch.no_grad()
def perplexities(model, ids, formats):
    """With bf16 weights, and then with each format. The model is left with the last."""
    layers = [layer for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear)]
    weights = [layer.weight.bfloat16() for layer in layers]
    for name, options in ({"bf16": None} | formats).items():
        for layer, weight in zip(layers, weights, strict=True):
            layer.weight.copy_(ops.quantize_weight(weight, **options).dequantize() if options else weight)
        yield name, float(model(ids, labels=ids).loss.exp())


if __name__ == "__main__":
    for name in sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"]:
        print(f"{name}, perplexity by the format of its weights")
        for format, perplexity in perplexities(*load(name), FORMATS):
            print(f"  {format:24}{perplexity:.2f}", flush=True)
