"""Measures the error of `ops.int8_attention` inside pretrained models, on the GPU or else in the simulator.

    pip install transformers scikit-image pillow
    python examples/attention_accuracy.py facebook/dinov2-small HuggingFaceTB/SmolLM2-135M-Instruct

The model runs twice. The first run uses float64 attention, and measures each head of INT8 attention on that layer's Q,
K and V, rounded to bf16. The second uses INT8 attention in every layer, which gives the error from end to end. For a
vision model it also measures the share of attention that `ops.select_blocks` keeps.

A vision model sees NASA's public-domain portrait of Eileen Collins, from scikit-image, at 644 × 644. A language model
reads 1024 tokens of the Python language reference, which comes with Python.
"""

import pydoc_data.topics
import sys
from collections import defaultdict
from unittest import mock

import skimage.data
import torch
import torch.nn.functional as F
import transformers

from lanewise import ops
from lanewise.ops.attention.int8 import config

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def head_errors(found, exact):
    """The root mean square of the rows' relative errors."""
    return ((found.double() - exact).norm(dim=-1) / exact.norm(dim=-1)).square().mean(-1).sqrt()


def mass_kept(q, k, keep, scale):
    """By each head, averaged over its queries."""
    blocks = ops.select_blocks(q, k, keep, scale=scale)
    is_kept = blocks.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., : q.shape[2], : k.shape[2]]
    return ((q.double() @ k.double().mT * scale).softmax(-1) * is_kept).sum(-1).mean(-1)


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
def run_with(attention, model, inputs):
    def layer(module, q, k, v, mask, scaling=None, **_):
        return attention(q, k, v, scale=scaling, is_causal="labels" in inputs).float().transpose(1, 2), None

    transformers.AttentionInterface.register("measured", layer)
    model.set_attn_implementation("measured")
    return model(**inputs)


@mock.patch.object(config, "pays", lambda *_: 1)  # or inputs this small would all go to the exact kernel
def measure(name):
    model, inputs = load(name)
    model = model.float().to(DEVICE)
    inputs = {key: x.to(DEVICE) for key, x in inputs.items()}
    is_causal = "labels" in inputs
    figures = defaultdict(list)

    def exact(*qkv, **options):
        return F.scaled_dot_product_attention(*(x.double() for x in qkv), enable_gqa=True, **options)

    def int8(*qkv, **options):
        return ops.int8_attention(*(x.bfloat16() for x in qkv), **options)

    def exact_and_measure(*qkv, **options):
        rounded = [x.bfloat16() for x in qkv]
        wanted = exact(*rounded, **options)
        found, is_exact = int8(*rounded, **options, return_exact_heads=True)
        figures["error, unchecked"].append(head_errors(int8(*rounded, **options, tolerance=None), wanted))
        figures["error"].append(head_errors(found, wanted))
        figures["falls back"].append(is_exact)
        for keep in () if is_causal else (0.5, 0.25, 0.1):
            figures[f"attention in {keep} of the blocks"].append(mass_kept(*rounded[:2], keep, options["scale"]))
        return exact(*qkv, **options)

    before = run_with(exact_and_measure, model, inputs)
    after = run_with(int8, model, inputs)
    falls_back = torch.cat(figures.pop("falls back"))
    print(f"{name}: {falls_back.sum()} of {falls_back.numel()} heads fall back")
    for figure, layers in figures.items():
        heads = torch.cat(layers)
        print(f"  {figure}: least {heads.min():.4f}, median {heads.median():.4f}, most {heads.max():.4f}")
    if is_causal:
        print(f"  perplexity {before.loss.exp():.3f}, and {after.loss.exp():.3f} with INT8 attention")
    else:
        error = head_errors(after.last_hidden_state, before.last_hidden_state).item()
        print(f"  error of the last hidden state: {error:.4f}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["facebook/dinov2-small"]:
        measure(name)
