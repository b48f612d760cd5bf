"""The C header of an exported kernel. It does in C what `arguments`, `tensor_map` and `launcher` do for a launch.

A parameter's C name ends in its position, which keeps it apart from keywords, from its fellows and from our locals.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from lanewise.codegen.signature import symbol
from lanewise.codegen.spelling import identifier, string
from lanewise.frontend.tracer.entry import NARROW_LIMIT, ScalarType, TensorType
from lanewise.ir import types
from lanewise.ir.nodes import Function
from lanewise.ir.types import DType
from lanewise.isa.boxes import RUN
from lanewise.runtime.arrays.map_rules import MOST_EXTENT
from lanewise.runtime.arrays.tensor_map import MapLayout
from lanewise.runtime.compilation.compiled import Specialization
from lanewise.runtime.kernel import Launch
from lanewise.runtime.launch.arguments import Arguments

FORMAT = "lanewise-export"
VERSION = 1
_WIDE_LIMIT = 2**48
_MAP_MODES = "Interleave", "Swizzle", "L2promotion", "FloatOOBfill"
_SCALARS = {types.bool_: "bool", types.f16: "uint16_t", types.f32: "float", types.f64: "double"}

_COMMON = f"""\
#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifndef LANEWISE_EXPORT_VERSION
#define LANEWISE_EXPORT_VERSION {VERSION}

// On success `code` is CUDA_SUCCESS, which is 0. `message` is a string constant, and never null.
typedef struct {{ CUresult code; const char* message; }} lanewise_status;
typedef struct {{ int64_t x, y, z; }} lanewise_grid;

static inline lanewise_status lanewise_result(CUresult code, const char* failure) {{
  lanewise_status status = {{code, code == CUDA_SUCCESS ? "no error" : failure}};
  return status;
}}

#define LANEWISE_REQUIRE(condition, message) \\
  do {{ if (!(condition)) return lanewise_result(CUDA_ERROR_INVALID_VALUE, message); }} while (0)

static inline uint32_t lanewise_adler32(const void* data, size_t bytes) {{
  uint32_t low = 1, high = 0;
  for (size_t i = 0; i < bytes; i++) {{
    low = (low + ((const unsigned char*)data)[i]) % 65521;
    high = (high + low) % 65521;
  }}
  return high << 16 | low;
}}

static inline bool lanewise_is_empty(const int64_t* shape, int rank) {{
  for (int i = 0; i < rank; i++) if (shape[i] == 0) return true;
  return false;
}}

// Whether each extent and stride, the size and the span are below `limit`. Doubles cannot overflow here.
static inline bool lanewise_fits(const int64_t* shape, const int64_t* strides, int rank, int64_t limit) {{
  double size = 1, span = 1;
  for (int i = 0; i < rank; i++) {{
    if (shape[i] < 0 || shape[i] >= limit || strides[i] <= -limit || strides[i] >= limit) return false;
    size *= (double)shape[i];
    span += (double)(shape[i] - 1) * (double)(strides[i] < 0 ? -strides[i] : strides[i]);
  }}
  return lanewise_is_empty(shape, rank) || (size < (double)limit && span < (double)limit);
}}

#elif LANEWISE_EXPORT_VERSION != {VERSION}
#error "These headers have different versions of Lanewise's export format. Export the kernels again with one release."
#endif
"""


def _require(condition: str, message: str) -> str:
    return f"LANEWISE_REQUIRE({condition}, {string(message)});"


def _array_type(dtype: DType, rank: int) -> tuple[str, str]:
    """Its name and definition. Each type and rank has its own, so the C compiler checks those two."""
    name = f"lanewise_{dtype.name.rstrip('_')}_{rank}d"
    fields = "CUdeviceptr data;" + f" int64_t shape[{rank}], strides[{rank}];" * bool(rank)
    return name, f"#ifndef {name.upper()}\n#define {name.upper()}\ntypedef struct {{ {fields} }} {name};\n#endif"


class _Launcher:
    """The parts of the launch function, gathered parameter by parameter."""

    def __init__(self, arguments: Arguments, specializations: Sequence[Specialization]) -> None:
        written = set().union(*(specialization.written for specialization in specializations))
        self.limit = _WIDE_LIMIT if arguments.wide else NARROW_LIMIT
        self.types: dict[str, str] = {}
        self.declarations: list[str] = []
        self.checks: list[str] = []
        self.maps: list[str] = []
        self.pointers: list[str] = []
        self.sizes: list[str] = []
        for position, name in enumerate(arguments.values):
            kind = arguments.kinds[name]
            c = identifier(name, position)
            if isinstance(kind, ScalarType):
                dtype, *others = {
                    specialization.function.parameters[position].dtype for specialization in specializations
                }
                if others:
                    raise ValueError(f"{name} is an f32 for some targets and an f64 for others; annotate it with one")
                self.declarations.append(f"{_SCALARS.get(dtype) or f'{dtype.numpy.name}_t'} {c}")
                self.pointers.append(f"&{c}")
                continue
            type_name, self.types[type_name] = _array_type(kind.dtype, arguments.arrays[name].ndim)
            self.declarations.append(f"{type_name} {c}")
            if isinstance(kind, TensorType):
                self.tensor(name, c, kind)
            else:
                self.tensor_map(name, c, arguments.maps[name], name in written)

    def require(self, condition: str, message: str) -> None:
        self.checks.append(_require(condition, message))

    def multiple(self, name: str, c: str, field: str, unit: int) -> None:
        if unit > 1:
            self.require(f"{c}.{field} % {unit} == 0", f"{name}.{field} must be a multiple of {unit}")

    def tensor(self, name: str, c: str, kind: TensorType) -> None:
        rank = len(kind.stride_aligns)
        self.require(f"{c}.data" + f" || lanewise_is_empty({c}.shape, {rank})" * bool(rank), f"{name}.data is null")
        self.multiple(name, c, "data", kind.address_bytes)
        if rank:
            problem = f"{name} must have no negative extent, and its extents, strides, size and span must be below"
            self.require(f"lanewise_fits({c}.shape, {c}.strides, {rank}, {self.limit})", f"{problem} {self.limit}")
            self.multiple(name, c, f"shape[{rank - 1}]", kind.row_align)
        self.pointers.append(f"&{c}.data")
        self.sizes += [f"{c}.shape[{axis}]" for axis in range(rank)]
        for axis, align in enumerate(kind.stride_aligns):
            if align:
                self.multiple(name, c, f"strides[{axis}]", align)
                self.sizes.append(f"{c}.strides[{axis}]")
            else:
                self.require(f"{c}.strides[{axis}] == 1", f"{name}.strides[{axis}] must be 1")

    def tensor_map(self, name: str, c: str, layout: MapLayout, is_written: bool) -> None:
        fields = layout.fields
        size = layout.type.dtype.itemsize
        unit = layout.type.unit
        last = len(fields.box) - 1
        most = min(self.limit - 1, MOST_EXTENT)
        step = fields.align // size
        self.require(f"{c}.data", f"{name}.data is null")
        self.multiple(name, c, "data", fields.align)
        extents = [f"{c}.shape[{axis}]" for axis in range(last + 1)]
        for axis, n in enumerate(extents):
            self.require(f"{n} >= 1 && {n} <= {most}", f"{name}.shape[{axis}] must be from 1 to {most}")
        self.multiple(name, c, f"shape[{last}]", max(unit, RUN // size if is_written else 1))
        self.require(f"{extents[last]} == 1 || {c}.strides[{last}] == 1", f"{name}.strides[{last}] must be 1")
        strides = []
        for axis, n in enumerate(extents[:-1]):  # an axis of one element may have any stride
            s = f"{c}.strides[{axis}]"
            end = 2**40 // size
            rule = f"{name}.strides[{axis}] must be a multiple of {step}, from 0 to below {end}"
            self.require(f"{n} == 1 || ({s} % {step} == 0 && {s} >= 0 && {s} < {end})", rule)
            strides.append(f"{n} == 1 ? 32 : {s} * {size}")
        self.sizes += extents
        self.pointers.append(f"{c}_map")
        counted = [*extents[:-1], extents[-1] + f" / {unit}" * (unit > 1)]
        self.maps += [
            f"char {c}_room[256];",
            f"CUtensorMap* {c}_map = (CUtensorMap*)(((uintptr_t){c}_room + 127) / 128 * 128);",
            "{  // The driver counts axes from the last.",
            f"  cuuint64_t shape[] = {_braced('cuuint64_t', counted[::-1])};",
            f"  cuuint64_t strides[] = {_braced('cuuint64_t', strides[::-1] or ['0'])};",
            f"  cuuint32_t box[] = {{{_commas(fields.box[::-1])}}};",
            f"  cuuint32_t steps[] = {{{_commas(fields.element_strides[::-1])}}};",
            "  CUresult code = cuTensorMapEncodeTiled(",
            f"      {c}_map, (CUtensorMapDataType){fields.type_code}, {last + 1},"
            f" (void*)(uintptr_t){c}.data, shape, strides, box, steps,",
            f"      {_commas([f'(CUtensorMap{kind}){n}' for kind, n in zip(_MAP_MODES, fields.modes, strict=True)])});",
            f"  if (code) return lanewise_result(code, {string(f'the driver refused the tensor map of {name}')});",
            "}",
        ]


def _commas(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))


def _braced(c_type: str, expressions: Sequence[str]) -> str:
    return f"{{{_commas([f'({c_type})({x})' for x in expressions])}}}"


def _function(comment: str, head: str, body: list[str]) -> str:
    return "\n".join([f"// {comment}", f"static inline lanewise_status {head} {{", *(f"  {x}" for x in body), "}\n"])


def _load(name: str, specializations: Sequence[Specialization], fatbin: bytes) -> str:
    function = specializations[0].function
    settings = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": "(int)loaded.shared_bytes"}
    if function.cluster_size > 1:
        settings["CLUSTER_SCHEDULING_POLICY_PREFERENCE"] = "CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING"
    if function.cluster_size > 8:
        settings["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] = "1"
    targets = _commas([specialization.function.target.name for specialization in specializations])
    is_ours = f"fatbin && bytes == {len(fatbin)} && lanewise_adler32(fatbin, bytes) == {zlib.adler32(fatbin)}u"
    body = [
        f"{name}_module loaded = {{NULL, NULL, 0}};",
        "int image = 0;",
        _require("module", "module is null"),
        "*module = loaded;",
        _require(is_ours, "the fatbin is damaged, or was not exported with this header"),
        "CUresult code = cuModuleLoadData(&loaded.module, fatbin);",
        f'if (code == CUDA_ERROR_NO_BINARY_FOR_GPU) return lanewise_result(code, "the fatbin is for {targets} alone");',
        'if (code) return lanewise_result(code, "cuModuleLoadData failed; it needs a current context");',
        f'code = cuModuleGetFunction(&loaded.function, loaded.module, "{symbol(function)}");',
        "if (!code) code = cuFuncGetAttribute(&image, CU_FUNC_ATTRIBUTE_BINARY_VERSION, loaded.function);",
        "if (!code) switch (image) {",
        *(
            f"  case {v.function.target.generation}: loaded.shared_bytes = {v.function.bytes_in('shared')}; break;"
            for v in specializations
        ),
        "  default: code = CUDA_ERROR_INVALID_IMAGE;",
        "}",
        *(
            f"if (!code) code = cuFuncSetAttribute(loaded.function, CU_FUNC_ATTRIBUTE_{key}, {value});"
            for key, value in settings.items()
        ),
        "if (code) cuModuleUnload(loaded.module); else *module = loaded;",
        'return lanewise_result(code, "the kernel could not be set up; it may need more shared memory than there is");',
    ]
    head = f"{name}_load({name}_module* module, const void* fatbin, size_t bytes)"
    return _function("Load the contents of the fatbin file into the current context.", head, body)


def _unload(name: str) -> str:
    body = [
        _require("module && module->function", "the module is not loaded"),
        "module->function = NULL;",
        'return lanewise_result(cuModuleUnload(module->module), "cuModuleUnload failed");',
    ]
    return _function("Call it once no launch or graph needs the kernel.", f"{name}_unload({name}_module* module)", body)


def _resident_blocks(name: str, function: Function) -> str:
    body = [
        _require("module && module->function && blocks", "the module is not loaded, or blocks is null"),
        "int count = 0;",
    ]
    if function.cluster_size > 1:
        body += [
            "CUlaunchConfig config;",
            "memset(&config, 0, sizeof config);",
            " ".join(f"config.gridDim{axis} = {n};" for axis, n in zip("XYZ", function.cluster, strict=True)),
            " ".join(f"config.blockDim{axis} = {n};" for axis, n in zip("XYZ", function.block, strict=True)),
            "config.sharedMemBytes = module->shared_bytes;",
            "CUresult code = cuOccupancyMaxActiveClusters(&count, module->function, &config);",
            f"*blocks = (int64_t)count * {function.cluster_size};",
        ]
    else:
        body += [
            "int sms = 0;",
            "CUdevice device;",
            "CUresult code = cuCtxGetDevice(&device);",
            "if (!code) code = cuDeviceGetAttribute(&sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);",
            "if (!code) code = cuOccupancyMaxActiveBlocksPerMultiprocessor(",
            f"    &count, module->function, {function.threads}, module->shared_bytes);",
            "*blocks = (int64_t)count * sms;",
        ]
    body.append('return lanewise_result(code, "the driver could not tell how many blocks fit");')
    head = f"{name}_resident_blocks(const {name}_module* module, int64_t* blocks)"
    return _function("The launch is cooperative, so its grid may have no more blocks than this.", head, body)


def _launch(name: str, launch: Launch, parts: _Launcher, size_type: str, most_blocks: Sequence[int]) -> str:
    body = [_require("module && module->function", "the module is not loaded")]
    for axis, most, cluster in zip("xyz", most_blocks, launch.cluster, strict=True):
        body.append(_require(f"grid.{axis} >= 0 && grid.{axis} <= {most}", f"grid.{axis} must be from 0 to {most}"))
        if cluster > 1:
            body.append(_require(f"grid.{axis} % {cluster} == 0", f"grid.{axis} must be a multiple of {cluster}"))
    pointers = [*parts.pointers, *(f"&sizes[{i}]" for i in range(len(parts.sizes)))]
    body += [
        *parts.checks,
        'if (!grid.x || !grid.y || !grid.z) return lanewise_result(CUDA_SUCCESS, "");',
        *parts.maps,
        *[f"{size_type} sizes[] = {_braced(size_type, parts.sizes)};"] * bool(parts.sizes),
        f"void* parameters[] = {{{_commas(pointers or ['NULL'])}}};",
        "CUlaunchConfig config;",
        "memset(&config, 0, sizeof config);",
        " ".join(f"config.gridDim{axis.upper()} = (unsigned)grid.{axis};" for axis in "xyz"),
        " ".join(f"config.blockDim{axis} = {n};" for axis, n in zip("XYZ", launch.block, strict=True)),
        "config.sharedMemBytes = module->shared_bytes;",
        "config.hStream = stream;",
    ]
    flags = [("PROGRAMMATIC_STREAM_SERIALIZATION", "programmaticStreamSerializationAllowed")] * launch.pdl
    flags += [("COOPERATIVE", "cooperative")] * launch.cooperative
    if flags:
        body += [
            f"CUlaunchAttribute flags[{len(flags)}];",
            "memset(flags, 0, sizeof flags);",
            *(
                f"flags[{i}].id = CU_LAUNCH_ATTRIBUTE_{flag}; flags[{i}].value.{field} = 1;"
                for i, (flag, field) in enumerate(flags)
            ),
            f"config.attrs = flags; config.numAttrs = {len(flags)};",
        ]
    body.append(
        'return lanewise_result(cuLaunchKernelEx(&config, module->function, parameters, NULL), "the launch failed");'
    )
    declarations = [f"const {name}_module* module, lanewise_grid grid, CUstream stream", *parts.declarations]
    head = f"{name}_launch(\n    " + ",\n    ".join(declarations) + ")"
    return _function(f"The grid counts blocks of {launch.block} threads. Strides count elements.", head, body)


def header(
    name: str, launch: Launch, arguments: Arguments, specializations: Sequence[Specialization], fatbin: bytes
) -> str:
    """`name` starts each of its C names."""
    function = specializations[0].function
    parts = _Launcher(arguments, specializations)
    launcher = _launch(name, launch, parts, "int64_t" if arguments.wide else "int32_t", function.target.max_grid)
    # Two different exports of one name then clash in the compiler, where a plain guard would drop the second.
    guard = f"LANEWISE_{name}_{zlib.crc32(launcher.encode() + fatbin):08X}"
    sections = [
        f"// The kernel {string(function.name)}, exported by Lanewise. For C99 or C++; link with -lcuda.",
        f"#ifndef {guard}\n#define {guard}\n",
        _COMMON,
        *parts.types.values(),
        f"\ntypedef struct {{ CUmodule module; CUfunction function; unsigned shared_bytes; }} {name}_module;\n",
        _load(name, specializations, fatbin),
        _unload(name),
        *[_resident_blocks(name, function)] * launch.cooperative,
        launcher,
        "#endif\n",
    ]
    return "\n".join(sections)
