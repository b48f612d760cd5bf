import runpy
import statistics
from pathlib import Path

import torch
import transformers
from ops.layers.references import ROTATION

from lanewise import ops
from lanewise.nn import QuantizedLinear

EXAMPLE = Path(__file__).parents[3] / "examples" / "linear_accuracy.py"


def rounded(x):
    """The values of its codes, still rotated."""
    rows = (x.unflatten(-1, (-1, 64)) @ torch.from_numpy(ROTATION).to(x)).flatten(-2)
    step = rows.abs().amax(-1, keepdim=True) / 127
    return (rows / step).round_().mul_(step)


class Emulated(torch.nn.Module):
    """The format in PyTorch, since the simulator takes minutes over a model."""

    def __init__(self, layer):
        super().__init__()
        self.weight = rounded(layer.weight)

    def forward(self, x):
        return rounded(x) @ self.weight.T


@torch.no_grad()
def test_smollm2_keeps_its_accuracy():
    """One block also runs the kernels, which may differ from the emulation only where a code is a near tie."""
    example = runpy.run_path(str(EXAMPLE))
    model, ids = example["load"]("HuggingFaceTB/SmolLM2-135M-Instruct")
    checked = [layer for layer in model.model.layers[11].modules() if isinstance(layer, torch.nn.Linear)]
    inputs = {}
    for layer in checked:
        layer.register_forward_pre_hook(lambda layer, given: inputs.update({layer: given[0][:, :32]}))

    errors, before, after = example["measure"](model, ids, Emulated)
    assert len(errors) == 210 and statistics.median(errors.values()) <= 0.015
    assert 0 < abs(after.loss.exp() / before.loss.exp() - 1) <= 0.01
    for layer in checked:
        x = inputs[layer]
        emulated = Emulated(layer)(x)
        assert (QuantizedLinear.from_linear(layer)(x) - emulated).norm() < 1e-3 * emulated.norm()


def test_the_perplexity_example_quantises_the_first_weights_each_time():
    example = runpy.run_path(str(EXAMPLE.with_stem("weight_perplexity")))
    sizes = {"hidden_size": 128, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))
    weight = model.model.layers[0].mlp.up_proj.weight
    wanted = ops.quantize_weight(weight.bfloat16(), "int4").dequantize()
    found = dict(example["perplexities"](model, torch.arange(8)[None], example["FORMATS"]))
    assert len(set(found.values())) == 5 and torch.equal(weight, wanted.float())
