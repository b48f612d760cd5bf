"""Other libraries' attention, each as a function of Q, K and V of [B, H, L, D] in bf16."""

from __future__ import annotations

import functools
import importlib

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from lanewise.bench import harness
from lanewise.bench.harness import Contender, Maker

BF16 = ("cuDNN", "FlashAttention-2", "FlashAttention-3", "FlexAttention")
_FP8 = torch.float8_e4m3fn


def _sdpa(backend: SDPBackend, causal: bool) -> Contender:
    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])

    return attend


def _flash_attention_3(causal: bool) -> Contender:
    function = importlib.import_module("fa3_fwd_interface").flash_attn_func

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        splits = 0 if qkv[0].shape[2] < 128 else 1  # 0 lets it choose
        out: torch.Tensor = function(*(x.transpose(1, 2) for x in qkv), causal=causal, num_splits=splits)
        return out.transpose(1, 2)

    return attend


def _flash_attention_3_fp8(causal: bool, *qkv: torch.Tensor) -> Contender:
    """Its inputs are converted beforehand."""
    attend = functools.partial(_flash_attention_3(causal), *(x.to(_FP8) for x in qkv))
    return lambda *_: attend()


def _cudnn_fp8(causal: bool, *qkv: torch.Tensor) -> Contender:
    """Its inputs are converted beforehand."""
    cudnn = importlib.import_module("cudnn")
    handle = cudnn.create_handle()
    f32 = cudnn.data_type.FLOAT
    graph = cudnn.pygraph(
        io_data_type=cudnn.data_type.FP8_E4M3, intermediate_data_type=f32, compute_data_type=f32, handle=handle
    )
    factors = 1.0, 1.0, 1.0, 2.0**-8, 2.0**8, 1.0  # descaling Q, K, V and P, and scaling P and the result
    given = [x.to(_FP8) for x in qkv] + [torch.full((1, 1, 1, 1), x, device=harness.DEVICE) for x in factors]
    inputs = [graph.tensor_like(x) for x in given]
    options = {"attn_scale": qkv[0].shape[3] ** -0.5, "use_causal_mask": causal, "generate_stats": False}
    result, _, *largest = graph.sdpa_fp8(*inputs, **options)
    out = torch.empty_like(given[0])
    result.set_output(True).set_dim(out.shape).set_stride(out.stride())
    for tensor in largest:
        tensor.set_output(True).set_dim([1] * 4).set_stride([1] * 4).set_data_type(f32)
    graph.build([cudnn.heur_mode.A])
    arrays = dict(zip([*inputs, result, *largest], [*given, out, *map(torch.empty_like, given[-2:])], strict=True))
    workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device=harness.DEVICE)

    def attend(*_: torch.Tensor) -> torch.Tensor:
        cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        graph.execute(arrays, workspace, handle=handle)
        return out

    return attend


def _flex_attention(block_mask: torch.Tensor, queries: int, keys: int) -> Contender:
    """Every block is given as a full one, which it need not mask."""
    counts = block_mask.sum(-1, dtype=torch.int32)
    blocks = block_mask.byte().argsort(dim=-1, descending=True, stable=True).int()
    partial = torch.zeros_like(counts), torch.zeros_like(blocks)
    mask = flex_attention.BlockMask.from_kv_blocks(*partial, counts, blocks, seq_lengths=(queries, keys))
    compiled = torch.compile(flex_attention.flex_attention, dynamic=False)
    return functools.partial(compiled, block_mask=mask, enable_gqa=True)


def makers(causal: bool, block_mask: torch.Tensor | None, has_8_bits: bool, *qkv: torch.Tensor) -> dict[str, Maker]:
    """Of those that are installed."""
    if block_mask is not None:
        return {"FlexAttention": lambda: _flex_attention(block_mask, qkv[0].shape[2], qkv[1].shape[2])}
    found: dict[str, Maker] = {
        "cuDNN": lambda: _sdpa(SDPBackend.CUDNN_ATTENTION, causal),
        "FlashAttention-2": lambda: _sdpa(SDPBackend.FLASH_ATTENTION, causal),
    }
    if harness.is_installed("fa3_fwd_interface"):
        found["FlashAttention-3"] = lambda: _flash_attention_3(causal)
        if has_8_bits:
            found["FlashAttention-3, fp8"] = lambda: _flash_attention_3_fp8(causal, *qkv)
    if has_8_bits and harness.is_installed("cudnn"):
        found["cuDNN, fp8"] = lambda: _cudnn_fp8(causal, *qkv)
    if has_8_bits and not causal and harness.is_installed("comfy_kitchen"):
        found["comfy-kitchen"] = lambda: importlib.import_module("comfy_kitchen").int8_attention
    return found
