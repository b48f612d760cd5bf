"""Times the gallery's examples against their Triton twins and `torch.compile`, on a GPU.

    python -m benchmarks.gallery [NAME ...]

Each module here has the `SIZES`, their `inputs`, the contenders `ours`, `twin` and `eager`, and a `check` of a result.
"""

import ast
import importlib
import inspect
import pkgutil
import statistics
import sys
from pathlib import Path

import torch

import lanewise as lw

NAMES = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.name != "__main__"]
_DECORATORS = ("lw.kernel", "lw.device", "triton.jit")


def kernel_lines(module, only=()):
    """Those in the bodies of its kernels and of the functions that they call, but for comments and blank ones."""
    source = inspect.getsource(module)
    functions = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
    is_kernel = lambda node: any(ast.unparse(x).startswith(_DECORATORS) for x in node.decorator_list)  # noqa: E731
    names = list(only) or [name for name, node in functions.items() if is_kernel(node)]
    lines = []
    for name in names:  # which grows
        node = functions[name]
        body = node.body[1:] if ast.get_docstring(node) else node.body
        lines += source.splitlines()[body[0].lineno - 1 : node.end_lineno]
        used = {x.id for statement in body for x in ast.walk(statement) if isinstance(x, ast.Name)}
        names += sorted(used & functions.keys() - set(names))
    return sum(bool(line.strip()) and not line.strip().startswith("#") for line in lines)


def lines_of(benchmark):
    """Ours and the twin's."""
    functions = (x for x in vars(benchmark).values() if callable(x))
    example = next(module for x in functions if (module := getattr(x, "__module__", "")).startswith("examples."))
    only = [kernel.__name__ for kernel in getattr(benchmark, "KERNELS", ())]
    return kernel_lines(sys.modules[example], only), kernel_lines(benchmark)


def contenders(benchmark):
    compiled = torch.compile(benchmark.eager, dynamic=False)
    return {"lanewise": benchmark.ours, "Triton": benchmark.twin, "torch.compile": compiled}


def measure(benchmark, size):
    """Each contender's microseconds, once its result has been checked."""
    inputs = benchmark.inputs(*benchmark.SIZES[size])
    functions = contenders(benchmark)
    for function in functions.values():
        benchmark.check(function(*inputs), *inputs)
    yardstick = {"copy": benchmark.copy} if hasattr(benchmark, "copy") else {}
    return lw.benchmark(functions | yardstick, *inputs, warmup=2, iterations=6)


def report(name):
    """It gives our speed at each size, as a multiple of the faster peer's."""
    benchmark = importlib.import_module(f"benchmarks.gallery.{name}")
    print("{}: {} lines, and {} in Triton".format(name, *lines_of(benchmark)))
    ratios = []
    for size, extents in benchmark.SIZES.items():
        times = measure(benchmark, size)
        ratios.append(min(times["Triton"], times["torch.compile"]) / times["lanewise"])
        print(f"  {size} {extents}: {ratios[-1]:.2f};", ", ".join(f"{x} {time:.2f} µs" for x, time in times.items()))
    return ratios


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"there is no example named {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    ratios = [ratio for name in sys.argv[1:] or NAMES for ratio in report(name)]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
