"""Measures the error of INT8 linear layers in a pretrained language model, on the GPU or else in the simulator.

    pip install transformers
    python examples/linear_accuracy.py HuggingFaceTB/SmolLM2-135M-Instruct

The model runs twice in f32, on 768 tokens of the Python language reference, which comes with Python. The first run
measures each quantised layer on the inputs of the float one. The second uses them all, which gives the perplexity.
The output layer stays as it is.
"""

import pydoc_data.topics
import sys

import torch
import transformers

from lanewise.nn import QuantizedLinear

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(name):
    """The model and its tokens."""
    text = pydoc_data.topics.topics["execmodel"][:8000]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids[:768]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to(DEVICE), torch.tensor([tokens], device=DEVICE)


def error(found, exact):
    return float((found - exact).norm() / exact.norm())


@torch.no_grad()
def measure(model, ids, quantize=QuantizedLinear.from_linear):
    """Each layer's relative error by name, and the model's output before and after. It is left quantised."""
    blocks = model.base_model
    layers = {name: layer for name, layer in blocks.named_modules() if isinstance(layer, torch.nn.Linear)}
    quantized = {layer: quantize(layer) for layer in layers.values()}
    errors = {}

    def compare(layer, inputs, exact):
        errors[layer] = error(quantized[layer](*inputs), exact)

    for layer in layers.values():
        layer.register_forward_hook(compare)
    before = model(ids, labels=ids)
    for name, layer in layers.items():
        blocks.set_submodule(name, quantized[layer])
    after = model(ids, labels=ids)
    return {name: errors[layer] for name, layer in layers.items()}, before, after


if __name__ == "__main__":
    for name in sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"]:
        errors, before, after = measure(*load(name))
        worst = max(errors, key=errors.get)
        median = torch.tensor(list(errors.values())).median()
        print(f"{name}: of {len(errors)} layers, the median error is {median:.4f}")
        print(f"  the worst is {errors[worst]:.4f}, in {worst}")
        print(f"  perplexity {before.loss.exp():.4f}, and {after.loss.exp():.4f} with INT8 layers")
        print(f"  error of the logits: {error(after.logits, before.logits):.4f}")
