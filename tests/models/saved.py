"""Writes quantised checkpoints of a tiny language model."""

import json

import torch
import transformers
from calibrated import CONFIGS, random_weight, tensors_of
from safetensors.torch import load_file, save_file

IDS = torch.tensor([[3, 1, 4]])


def tiny_model():
    """Qwen2 has biases on some layers. The head is tied."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen2Config(vocab_size=40, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
    model.model.layers[0].self_attn.q_proj.bias.normal_()
    model.generation_config.eos_token_id = [38, 39]
    return model


def linears(model):
    return {name: x for name, x in model.model.named_modules(prefix="model") if isinstance(x, torch.nn.Linear)}


def rewrite(folder, change_tensors=lambda tensors: None, change_config=lambda config: None):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    change_tensors(tensors)
    change_config(config)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def write(folder, kind, is_shuffled=False):
    """Gives the float model that the checkpoint stands for. As in AutoGPTQ's files, every layer has a bias."""
    model = tiny_model()
    model.save_pretrained(folder)

    def quantize(tensors):
        for seed, (name, layer) in enumerate(linears(model).items()):
            weight = random_weight(*tensors.pop(f"{name}.weight").shape, 32, seed, is_shuffled)
            layer.weight.copy_(weight.values())
            tensors.update({f"{name}.{key}": x for key, x in tensors_of(weight, kind).items()})
            tensors.setdefault(f"{name}.bias", torch.zeros(layer.out_features))

    settings = CONFIGS[kind] | {"group_size": 32, "desc_act": is_shuffled}
    rewrite(folder, quantize, lambda config: config.update(quantization_config=settings))
    return model


def write_compressed(folder, **weights):
    """By the library itself. Gives the model that it loads and expands."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = tiny_model()
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 32} | weights}
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"]))
    for layer in linears(model).values():
        layer.weight_scale.uniform_(0.004, 0.008)
        layer.weight_zero_point.random_(-8, 8).mul_(not weights.get("symmetric", True))
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    expanded = by_transformers(folder)
    expanded(IDS)
    return expanded


def by_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)
