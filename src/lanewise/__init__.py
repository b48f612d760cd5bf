"""Lanewise: a Python language for GPU kernels, with a CPU simulator that runs them lane by lane."""

from lanewise import random
from lanewise.codegen.nvrtc_library import UnavailableError
from lanewise.frontend.intrinsics.asm import asm
from lanewise.frontend.intrinsics.atomics import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_exch,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_xor,
)
from lanewise.frontend.intrinsics.functions import (
    atan2,
    cdiv,
    ceil,
    clamp,
    clz,
    copysign,
    cos,
    ctz,
    divide,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    fma,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    mulhi,
    popcount,
    rint,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tan,
    tanh,
    trunc,
    vector,
    where,
)
from lanewise.frontend.intrinsics.indices import indices
from lanewise.frontend.intrinsics.threads import (
    block_dim,
    block_idx,
    cluster_dim,
    cluster_rank,
    grid_dim,
    lane_idx,
    shuffle,
    shuffle_down,
    shuffle_up,
    shuffle_xor,
    sync_threads,
    sync_warp,
    thread_idx,
    warp_idx,
)
from lanewise.frontend.scalars.assumptions import assume
from lanewise.frontend.scalars.values import Scalar, Value, Vector
from lanewise.frontend.tensors.allocation import local, shared
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tracer.annotations import Const, Unaligned
from lanewise.frontend.tracer.interpreter import device
from lanewise.frontend.tracer.ranges import unroll
from lanewise.frontend.tracer.spans import span
from lanewise.frontend.tracer.tables import from_address, pick
from lanewise.ir.source import CompileError
from lanewise.ir.targets import Target
from lanewise.ir.types import (
    DType,
    bf16,
    bool_,
    e2m1,
    e4m3,
    e4m3fnuz,
    e5m2,
    e5m2fnuz,
    e8m0,
    f16,
    f32,
    f64,
    i4,
    i8,
    i16,
    i32,
    i64,
    u4,
    u8,
    u16,
    u32,
    u64,
)
from lanewise.isa.record import Access
from lanewise.models import registration as _registration
from lanewise.models.api import accelerate, load_quantized, report, restore
from lanewise.runtime.arrays.array import Array, ArrayLike
from lanewise.runtime.arrays.tensor_map import TensorMap
from lanewise.runtime.backends.cuda import DriverError
from lanewise.runtime.compilation.compiled import Compiled, PerformanceWarning
from lanewise.runtime.kernel import Kernel, Launch, kernel
from lanewise.runtime.new_arrays import descriptors, empty, zeros
from lanewise.runtime.operators import operator, with_custom_op
from lanewise.runtime.tools.autotune import autotune
from lanewise.runtime.tools.benchmark import benchmark
from lanewise.runtime.tools.export import Exported, export
from lanewise.runtime.watchers import children as _children
from lanewise.runtime.watchers.simulation import simulate, target_of
from lanewise.runtime.watchers.timeline import timeline
from lanewise.sim.findings import Finding, HazardError
from lanewise.tiles.copy.copies import copy
from lanewise.tiles.copy.retargeting import retarget
from lanewise.tiles.copy.staging import TmaPipeline, tma_store
from lanewise.tiles.grid import grid
from lanewise.tiles.groups import Group, block, cluster, warp, warps
from lanewise.tiles.mma.accumulator import Accumulator, mma
from lanewise.tiles.mma.mainloop import mainloop
from lanewise.tiles.pipelines import Barrier, Pipeline
from lanewise.tiles.portable import round_to_bytes, small_to_f32
from lanewise.tiles.schedules import raster
from lanewise.tiles.scratch import Mailbox
from lanewise.tiles.tile.combining import reduce, scan
from lanewise.tiles.tile.conversion import convert_layout
from lanewise.tiles.tile.core import Tile
from lanewise.tiles.tile.creation import join
from lanewise.tiles.tmem.tensor_memory import tensor_memory

__version__ = "0.2.0"

__all__ = [
    "Access",
    "Accumulator",
    "Array",
    "ArrayLike",
    "Barrier",
    "CompileError",
    "Compiled",
    "Const",
    "DType",
    "DriverError",
    "Exported",
    "Finding",
    "Group",
    "HazardError",
    "Kernel",
    "Launch",
    "Mailbox",
    "PerformanceWarning",
    "Pipeline",
    "Scalar",
    "Target",
    "Tensor",
    "TensorMap",
    "Tile",
    "TmaPipeline",
    "Unaligned",
    "UnavailableError",
    "Value",
    "Vector",
    "accelerate",
    "asm",
    "assume",
    "atan2",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_exch",
    "atomic_load",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_store",
    "atomic_xor",
    "autotune",
    "benchmark",
    "bf16",
    "block",
    "block_dim",
    "block_idx",
    "bool_",
    "cdiv",
    "ceil",
    "clamp",
    "cluster",
    "cluster_dim",
    "cluster_rank",
    "clz",
    "convert_layout",
    "copy",
    "copysign",
    "cos",
    "ctz",
    "descriptors",
    "device",
    "divide",
    "e2m1",
    "e4m3",
    "e4m3fnuz",
    "e5m2",
    "e5m2fnuz",
    "e8m0",
    "empty",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "export",
    "f16",
    "f32",
    "f64",
    "floor",
    "fma",
    "from_address",
    "grid",
    "grid_dim",
    "i4",
    "i8",
    "i16",
    "i32",
    "i64",
    "indices",
    "isinf",
    "isnan",
    "join",
    "kernel",
    "lane_idx",
    "load_quantized",
    "local",
    "log",
    "log1p",
    "log2",
    "mainloop",
    "maximum",
    "minimum",
    "mma",
    "mulhi",
    "operator",
    "pick",
    "popcount",
    "random",
    "raster",
    "reduce",
    "report",
    "restore",
    "retarget",
    "rint",
    "round_to_bytes",
    "rsqrt",
    "scan",
    "shared",
    "shuffle",
    "shuffle_down",
    "shuffle_up",
    "shuffle_xor",
    "sigmoid",
    "simulate",
    "sin",
    "small_to_f32",
    "span",
    "sqrt",
    "sync_threads",
    "sync_warp",
    "tan",
    "tanh",
    "target_of",
    "tensor_memory",
    "thread_idx",
    "timeline",
    "tma_store",
    "trunc",
    "u4",
    "u8",
    "u16",
    "u32",
    "u64",
    "unroll",
    "vector",
    "warp",
    "warp_idx",
    "warps",
    "where",
    "with_custom_op",
    "zeros",
]

_children.join_parent()
_registration.register_with_transformers()
