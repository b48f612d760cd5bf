"""Cross-entropy of bf16 logits with its gradient. No block can hold a row, so the twin reads it twice.

Its second pass goes backwards, to find the most in L2.
"""

import torch
import triton
import triton.language as tl

from examples.gallery.cross_entropy import cross_entropy

SIZES = {"small": (256, 32000), "large": (2048, 128256), "odd": (4095, 50257)}


def inputs(rows, classes):
    targets = torch.randint(classes, (rows,), device="cuda")
    targets[::50] = -100
    return torch.randn(rows, classes, device="cuda").bfloat16(), targets


def ours(logits, targets):
    return cross_entropy(logits, targets)


def copy(logits, targets):
    """It moves the same bytes. A negation is faster than `clone`."""
    return torch.neg(logits)


CONFIGS = [
    triton.Config({"BLOCK": n}, num_warps=warps) for n, warps in ((4096, 16), (8192, 32), (16384, 32), (32768, 32))
]


@triton.autotune(CONFIGS, ["classes"])
@triton.jit
def cross_entropy_kernel(logits, targets, losses, gradient, classes, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    peak, mass = -3e38, 0.0
    for start in range(0, classes, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(logits + row * classes + column, column < classes, other=-float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x))
        mass = mass * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak))
        peak = new_peak
    scale = tl.where(target >= 0, 1 / mass, 0.0)
    for j in range(tl.cdiv(classes, BLOCK), 0, -1):
        column = (j - 1) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(logits + row * classes + column, column < classes, eviction_policy="evict_first").to(tl.float32)
        shares = tl.exp(x - peak) * scale
        shares = tl.where(column == target.to(tl.int32), shares - 1, shares)
        tl.store(gradient + row * classes + column, shares, column < classes, eviction_policy="evict_first")
    chosen = tl.load(logits + row * classes + target, target >= 0)
    tl.store(losses + row, tl.where(target >= 0, peak - chosen + tl.log(mass), 0.0))


def twin(logits, targets):
    losses = torch.empty(len(logits), device=logits.device)
    gradient = torch.empty_like(logits)
    cross_entropy_kernel[(len(logits),)](logits, targets, losses, gradient, logits.shape[1])
    return losses, gradient


def eager(logits, targets):
    x = logits.float()
    log_mass = x.logsumexp(1, keepdim=True)
    targets = targets[:, None]
    is_target = torch.arange(x.shape[1], device=x.device) == targets
    losses = torch.where(targets >= 0, log_mass - x.gather(1, targets.clamp(min=0)), 0)
    return losses[:, 0], torch.where(targets >= 0, (x - log_mass).exp() - is_target.float(), 0).to(logits.dtype)


def check(result, logits, targets):
    x = logits.float().requires_grad_()
    losses = torch.nn.functional.cross_entropy(x, targets, reduction="none")
    torch.testing.assert_close(result[0], losses.detach(), rtol=1e-5, atol=0)
    torch.testing.assert_close(result[1].float(), torch.autograd.grad(losses.sum(), x)[0], rtol=2**-7, atol=0)
