"""Cross-entropy and its gradient, which reads the logits once. A cluster holds each row in its registers."""

import functools
import math

import numpy as np
import torch

import lanewise as lw

BYTES_PER_THREAD = 64
THREADS = 160  # of a block, while the cluster can grow


def merge(a, b):
    """Each is a peak, and the sum of `exp(x - peak)`."""
    peak = lw.maximum(a[0], b[0])
    return peak, a[1] * lw.exp(a[0] - peak, fast=True) + b[1] * lw.exp(b[0] - peak, fast=True)


@lw.kernel(max_registers=56)
def cross_entropy_kernel(logits, targets, losses, gradient, WIDTH: lw.Const):
    row = lw.cluster.index
    mailbox = lw.Mailbox(lw.f32, 2 * lw.cluster.size // lw.warp.size)
    target = lw.i32(lw.clamp(targets[row], -1, logits.shape[1]))
    x = lw.f32(lw.cluster.load(logits[row].tile(WIDTH, 0), fill=-math.inf))
    own_peak = functools.reduce(lw.maximum, x.regs, -3e38)  # this thread's, so that one reduction will do
    weights = lw.exp(x - own_peak, fast=True)
    by_thread = tuple(lw.cluster.full(own, lw.f32, lw.cluster.size) for own in (own_peak, sum(weights.regs)))
    peak, mass = lw.reduce(by_thread, merge, scratch=mailbox)
    shares = weights * (lw.exp(own_peak - peak, fast=True) / mass if target >= 0 else 0)
    lw.where(x.coords(0) == target, shares - 1, shares).store(gradient[row])
    if lw.cluster.leader:
        assert target < logits.shape[1], "a target is past the last class"
        losses[row] = peak - logits[row, target] + lw.log(mass) if target >= 0 else 0


@lw.operator
def cross_entropy(logits, targets):
    """Each row's loss in f32, and its gradient. Both are 0 where the target is negative, as PyTorch's -100 is."""
    if logits.ndim != 2 or targets.shape != logits.shape[:1] or not targets.dtype.is_integer:
        raise ValueError(f"expected [rows, classes] and [rows] of integers; found {logits.shape} and {targets.shape}")
    rows, classes = logits.shape
    chip = lw.target_of(logits)
    per_thread = BYTES_PER_THREAD // logits.dtype.itemsize
    if not 0 < classes <= (most := chip.max_cluster * 1024 * per_thread):
        raise ValueError(f"{chip.name} holds from 1 to {most} classes; found {classes}")
    blocks = min(lw.cdiv(classes, THREADS * per_thread), chip.max_cluster)
    threads = chip.warp_size * lw.cdiv(classes, blocks * chip.warp_size * per_thread)
    losses = lw.empty(rows, lw.f32, like=logits)
    gradient = lw.empty(logits.shape, logits.dtype, like=logits)
    launch = cross_entropy_kernel.configure(rows * blocks, threads, cluster=blocks)
    launch(logits, targets, losses, gradient, blocks * threads * per_thread)
    return losses, gradient


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    logits = torch.randn(4, 50257, device=device)
    targets = torch.tensor([0, 50256, -100, 7], device=device)
    losses, gradient = cross_entropy(logits, targets)
    expected = torch.nn.functional.cross_entropy(logits.requires_grad_(), targets, reduction="none")
    np.testing.assert_allclose(losses.cpu(), expected.detach().cpu(), rtol=1e-5)
    np.testing.assert_allclose(gradient.cpu(), torch.autograd.grad(expected.sum(), logits)[0].cpu(), rtol=1e-4)
    print(f"the loss and its gradient agree with PyTorch's on {device}")


if __name__ == "__main__":
    main()
