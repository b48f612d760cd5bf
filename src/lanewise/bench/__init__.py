"""The benchmarks behind `lanewise bench`. Start with `harness`; the flags are in `lanewise.cli.bench`.

Most modules here import PyTorch, so a command imports its module only when it runs. `harness` and `overheads` work
without PyTorch.
"""
