"""GEMM: `ops.matmul`, with a kernel for each kind of chip."""
