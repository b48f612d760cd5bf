"""Swaps Lanewise's operators into a Hugging Face Llama, for decoding. It needs `pip install "transformers>=5"`.

    python examples/llama.py layer     # one layer of a trained model against PyTorch, in the simulator
    python examples/llama.py decode    # logits and tokens a second, before and after, on a GPU

A layer's two norms, seven projections, gate and two additions become four launches.
"""

import argparse
import copy
import functools
import inspect
import sys
import time
import warnings

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, StaticCache
from transformers.activations import ACT2FN
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama

from lanewise import ops

project = functools.partial(ops.rms_norm_linear, constant_weights=True)


PLAIN = (torch.nn.Linear, llama.LlamaAttention, llama.LlamaMLP, llama.LlamaRMSNorm, type(ACT2FN["silu"]))
KNOWN = {"self", "hidden_states", "attention_mask", "position_ids", "position_embeddings", "use_cache", "kwargs"}
CACHES = ("cache", "past_key_values")  # as newer and older releases name it


class FusedLayer(llama.LlamaDecoderLayer):
    def obstacle(self):
        """A part whose own code has to run, such as an adapter or one with a hook."""
        for name, part in list(self.named_modules())[1:]:
            if type(part) not in PLAIN or part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part):
                return name
        return None

    def stacked(self, name, *linears):
        """One weight for several projections. Their own become views of it, so it takes no more memory."""
        whole = vars(self).get(name)
        weights = [linear.weight for linear in linears]
        sizes = [len(weight) for weight in weights]
        if whole is None or [x.data_ptr() for x in whole.split(sizes)] != [x.data_ptr() for x in weights]:
            vars(self)[name] = whole = torch.cat([weight.detach() for weight in weights])
            for weight, part in zip(weights, whole.split(sizes), strict=True):
                weight.data = part
            if whole.is_cuda:  # as `constant_weights` promises
                torch.cuda.synchronize(whole.device)
        return whole

    def forward(self, hidden_states, **kwargs):
        if part := self.obstacle():
            warnings.warn(f"layer {self.self_attn.layer_idx} is not fused, because of its {part}", stacklevel=1)
            return super().forward(hidden_states, **kwargs)
        cache = next((found for name in CACHES if (found := kwargs.pop(name, None)) is not None), None)
        return self.fused(hidden_states, cache, **kwargs)

    def fused(self, hidden_states, cache, attention_mask=None, position_embeddings=None, **kwargs):
        attention = self.self_attn
        norm = self.input_layernorm
        rows = hidden_states.shape[:-1]
        qkv = self.stacked("qkv", attention.q_proj, attention.k_proj, attention.v_proj)
        heads = project(hidden_states, norm.weight, qkv, norm.variance_epsilon)
        q, k, v = heads.view(*rows, -1, attention.head_dim).transpose(1, 2).split(self.head_counts, dim=1)
        q, k = llama.apply_rotary_pos_emb(q, k, *position_embeddings)
        if cache is not None:
            k, v = cache.update(k, v, attention.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get(attention.config._attn_implementation, llama.eager_attention_forward)
        mixed, _ = attend(attention, q, k, v, attention_mask, scaling=attention.scaling, **kwargs)
        x = project(mixed.reshape(*rows, -1), None, attention.o_proj.weight, residual=hidden_states)

        norm = self.post_attention_layernorm
        gate_up = self.stacked("gate_up", self.mlp.gate_proj, self.mlp.up_proj)
        gated = project(x, norm.weight, gate_up, norm.variance_epsilon, activation="swiglu")
        return project(gated, None, self.mlp.down_proj.weight, residual=x)


class Norm(llama.LlamaRMSNorm):
    def forward(self, hidden_states):
        return ops.rms_norm(hidden_states, self.weight, self.variance_epsilon, round_before_weight=True)


class Head(torch.nn.Linear):
    def forward(self, hidden_states):
        return project(hidden_states, None, self.weight)


def swap(model):
    """Change a `LlamaForCausalLM` in place. Its state dict stays the same."""
    config = model.config
    if config.model_type != "llama" or config.attention_bias or config.mlp_bias or config.hidden_act != "silu":
        raise ValueError("the model must be a Llama with SiLU and no biases")
    passed = inspect.signature(llama.LlamaDecoderLayer.forward).parameters
    if unknown := set(passed) - {*KNOWN, *CACHES, "cache_position"}:
        raise ValueError(f"this release of transformers passes its layers {sorted(unknown)}, which we do not know")
    for layer in model.model.layers:
        layer.head_counts = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        layer.__class__ = FusedLayer
    model.model.norm.__class__ = Norm
    if type(model.lm_head) is torch.nn.Linear:
        model.lm_head.__class__ = Head
    return model


def errors(results):
    """Of the two bf16 results against the f32 one. Lanewise rounds less often, so it should be no further off."""
    exact = results["f32"]
    found = {name: ((results[name].float() - exact).norm() / exact.norm()).item() for name in ("PyTorch", "Lanewise")}
    print("Error against f32: " + ", ".join(f"{name} {error:.2e}" for name, error in found.items()))
    return found


@torch.no_grad()
def compare_layer(model, tokens, index):
    """Run one layer on the activations that reach it in `model`."""
    hidden = copy.deepcopy(model).model(tokens, output_hidden_states=True).hidden_states[index]
    positions = torch.arange(tokens.shape[1])[None]

    def run(own):
        x = hidden.to(own.dtype)
        angles = own.model.rotary_emb(x, positions)
        added = own.model.layers[index](x, position_embeddings=angles).float() - x.float()
        return added[:, 1:]  # the first token's activations are so large that rounding them hides all else

    models = {"f32": copy.deepcopy(model).float(), "PyTorch": model, "Lanewise": swap(copy.deepcopy(model))}
    return errors({name: run(own) for name, own in models.items()})


@torch.no_grad()
def decode(model, tokens, prompt, graphed):
    """The logits after each of `tokens` past the `prompt` first, fed one at a time; and how many a second."""
    length = tokens.shape[1]
    device = tokens.device
    cache = StaticCache(model.config, max_cache_len=length)
    places = torch.arange(length, device=device)

    def forward(positions):
        mask = (places <= positions[:, None])[None, None]
        inputs = {"position_ids": positions[None], "attention_mask": mask, "past_key_values": cache}
        return model(tokens.index_select(1, positions), **inputs, logits_to_keep=1).logits

    def step():
        logits = forward(position)
        position.add_(1)
        return logits

    forward(places[:prompt])
    position = places[prompt : prompt + 1].clone()
    found = [step()]  # which compiles the kernels
    if graphed:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = step()
    wait = torch.cuda.synchronize if tokens.is_cuda else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(prompt + 1, length):
        found.append((graph.replay() or logits.clone()) if graphed else step())
    wait()
    return torch.cat(found, dim=1).float(), (len(found) - 1) / (time.perf_counter() - start)


def compare_decoding(model, tokens, prompt):
    results = {"f32": decode(copy.deepcopy(model).float(), tokens, prompt, graphed=tokens.is_cuda)[0]}
    for name in ("PyTorch", "Lanewise"):
        results[name], rate = decode(model if name == "PyTorch" else swap(model), tokens, prompt, graphed=False)
        line = f"{name}: {rate:.0f} tokens a second"
        if tokens.is_cuda:
            results[name], rate = decode(model, tokens, prompt, graphed=True)
            line += f", and {rate:.0f} in a CUDA graph"
        print(line)
    return errors(results)


def random_llama():
    """With the shape of Llama 3.2 1B."""
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, **heads)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["layer", "decode"])
    parser.add_argument("--model", help="a name or folder; by default SmolLM2-135M for layer, and random for decode")
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.task == "layer":
        name = options.model or "HuggingFaceTB/SmolLM2-135M-Instruct"
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        tokens = AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt").input_ids
        found = compare_layer(model, tokens, model.config.num_hidden_layers // 2)
    elif not torch.cuda.is_available():
        sys.exit("decode needs a GPU and a CUDA build of PyTorch")
    else:
        load = functools.partial(AutoModelForCausalLM.from_pretrained, dtype=torch.bfloat16)
        model = load(options.model).cuda() if options.model else random_llama()
        found = compare_decoding(model, torch.randint(model.config.vocab_size, (1, 128), device="cuda"), prompt=64)
    if not found["Lanewise"] <= 1.1 * found["PyTorch"]:
        sys.exit("The results do not match.")
    print("The results match.")


if __name__ == "__main__":
    main()
