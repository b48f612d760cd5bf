"""Measures the error of `ops.int8_attention` inside pretrained models, on the GPU or else in the simulator.

    pip install transformers scikit-image pillow
    python examples/attention_accuracy.py facebook/dinov2-small HuggingFaceTB/SmolLM2-135M-Instruct

The model runs twice. The first run uses float64 attention, and measures INT8 attention on each layer's Q, K and V,
rounded to bf16. The second uses INT8 attention in every layer, which gives the error from end to end.

A vision model sees NASA's public-domain portrait of Eileen Collins, from scikit-image, at 644 × 644. A language model
reads 1024 tokens of the Python language reference, which comes with Python.
"""

import pydoc_data.topics
import statistics
import sys

import skimage.data
import torch
import torch.nn.functional as F
import transformers

from lanewise import ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def relative_error(found, exact):
    return ((found.double() - exact).norm() / exact.norm()).item()


def load(name):
    """The model and its inputs."""
    if hasattr(transformers.AutoConfig.from_pretrained(name), "patch_size"):
        image = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1) / 255
        image = F.interpolate(image[None], 644, mode="bicubic")[0]
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]  # ImageNet's
        return transformers.AutoModel.from_pretrained(name), {"pixel_values": ((image - mean) / std)[None]}
    text = pydoc_data.topics.topics["execmodel"][:8000]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    ids = torch.tensor([tokens[:1024]])
    return transformers.AutoModelForCausalLM.from_pretrained(name), {"input_ids": ids, "labels": ids}


@torch.no_grad()
def measure(name):
    model, inputs = load(name)
    model = model.float().to(DEVICE)
    inputs = {key: x.to(DEVICE) for key, x in inputs.items()}
    is_causal = "labels" in inputs
    errors = []

    def run(attention):
        def layer(module, q, k, v, mask, scaling=None, **_):
            return attention(q, k, v, scale=scaling, is_causal=is_causal).float().transpose(1, 2), None

        transformers.AttentionInterface.register("measured", layer)
        model.set_attn_implementation("measured")
        return model(**inputs)

    def exact(*qkv, **options):
        return F.scaled_dot_product_attention(*(x.double() for x in qkv), enable_gqa=True, **options)

    def int8(*qkv, **options):
        return ops.int8_attention(*(x.bfloat16() for x in qkv), **options)

    def exact_and_measure(*qkv, **options):
        rounded = [x.bfloat16() for x in qkv]
        errors.append(relative_error(int8(*rounded, **options), exact(*rounded, **options)))
        return exact(*qkv, **options)

    before = run(exact_and_measure)
    after = run(int8)
    print(f"{name}: median error {statistics.median(errors):.4f}, worst {max(errors):.4f}, of {len(errors)} layers")
    print("  by layer:", *(f"{x:.4f}" for x in errors))
    if is_causal:
        print(f"  perplexity {before.loss.exp():.3f}, and {after.loss.exp():.3f} with INT8 attention")
    else:
        error = relative_error(after.last_hidden_state, before.last_hidden_state)
        print(f"  error of the last hidden state: {error:.4f}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["facebook/dinov2-small"]:
        measure(name)
