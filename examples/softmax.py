"""A softmax over the last axis and its backward pass, as a PyTorch op. Each thread block holds one row in registers.

`python examples/softmax.py` checks it on the GPU, or else in the simulator.
"""

import math

import torch

import lanewise as lw

LONGEST_ROW = 32768


@lw.kernel
def forward(x, y, BLOCK_SIZE: lw.Const):
    row = lw.block.index
    scratch = lw.shared(lw.f32, lw.warp.count)  # for the reductions across warps
    scores = lw.f32(lw.block.load(x[row].tile(BLOCK_SIZE), fill=-math.inf))
    numerator = lw.exp(scores - scores.max(scratch=scratch), fast=True)
    (numerator * (1 / numerator.sum(scratch=scratch))).store(y[row])


@lw.kernel
def backward(y, dy, dx, BLOCK_SIZE: lw.Const):
    row = lw.block.index
    scratch = lw.shared(lw.f32, lw.warp.count)
    y_row = lw.f32(lw.block.load(y[row].tile(BLOCK_SIZE)))
    dy_row = lw.f32(lw.block.load(dy[row].tile(BLOCK_SIZE), y_row))  # in the same layout as y_row
    dot = (y_row * dy_row).sum(scratch=scratch)
    (y_row * (dy_row - dot)).store(dx[row])


def launch_per_row(kernel, x, *others):
    rows, columns = x.shape
    if columns > LONGEST_ROW:
        raise ValueError(f"a row may have at most {LONGEST_ROW} elements; found {columns}")
    result = lw.empty(x.shape, x.dtype, like=x)
    if result.size:
        per_thread = 32 if columns > 2048 else 8
        threads = 32 * lw.cdiv(columns, 32 * per_thread)
        kernel[rows, threads](x, *others, result, threads * per_thread)
    return result


@lw.operator
def launch_forward(x):
    return launch_per_row(forward, x)


@lw.operator
def launch_backward(y, dy):
    return launch_per_row(backward, y, dy)


@torch.library.custom_op("examples::softmax", mutates_args=())
def softmax_op(x: torch.Tensor) -> torch.Tensor:
    return launch_forward(x)


@torch.library.custom_op("examples::softmax_backward", mutates_args=())
def backward_op(y: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
    return launch_backward(y, dy)


def save_output(ctx, inputs, output):
    ctx.save_for_backward(output)


softmax_op.register_fake(lambda x: x.new_empty(x.shape))
backward_op.register_fake(lambda y, dy: y.new_empty(y.shape))
softmax_op.register_autograd(lambda ctx, dy: backward_op(*ctx.saved_tensors, dy), setup_context=save_output)
softmax_of_matrix = lw.with_custom_op(launch_forward, softmax_op)


def softmax(x):
    """`torch.softmax(x, -1)`."""
    matrix = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return softmax_of_matrix(matrix).view(x.shape)


if __name__ == "__main__":
    x, dy = torch.randn(2, 4, 5, 1000, device="cuda" if torch.cuda.is_available() else "cpu")
    ours = softmax(x.requires_grad_())
    theirs = torch.softmax(x, -1)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, x, dy), torch.autograd.grad(theirs, x, dy))
    print(f"the softmax and its gradient agree with PyTorch's on {x.device}")
