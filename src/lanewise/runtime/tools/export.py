"""`lw.export`: one specialisation of a kernel, as files that a C program can use with no Python."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from lanewise.codegen import nvrtc
from lanewise.codegen.nvrtc_library import UnavailableError
from lanewise.codegen.signature import symbol
from lanewise.frontend.tracer.entry import StructType
from lanewise.ir.source import CompileError
from lanewise.ir.targets import DEFAULT_TARGET, TARGETS, Target, find_target
from lanewise.runtime.compilation.compiled import Specialization
from lanewise.runtime.compilation.files import write_all
from lanewise.runtime.kernel import Launch, arguments_of, specialization_of
from lanewise.runtime.launch.arguments import Arguments
from lanewise.runtime.launch.launcher import require_parameters_fit
from lanewise.runtime.launch.occupancy import require_cooperative
from lanewise.runtime.tools.export_header import FORMAT, VERSION, header

_INSTALL = "pip install --upgrade 'lanewise[export]'"


@dataclass(frozen=True, kw_only=True)
class Exported:
    """What `lw.export` wrote."""

    header: Path
    """For C99 or C++: it loads, launches and unloads the kernel."""
    fatbin: Path
    """The machine code of every target."""
    source: Path
    """The C++ of every target, for reading."""
    manifest: Path
    """JSON, with the format's version, the launch's settings and what each target uses."""
    targets: tuple[str, ...]
    """The names of those in the fatbin."""
    skipped: dict[str, str]
    """Why each other default target was left out."""


def _c_name(kernel: str, name: str | None) -> str:
    if name is None:
        spelled = re.sub(r"\W", lambda found: f"u{ord(found[0]):04x}", kernel, flags=re.ASCII).lstrip("_")
        return spelled if spelled[:1].isalpha() else f"k{spelled}"
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise ValueError(f"name must be an ASCII letter, then letters, digits or underscores; found {name!r}")
    return name


def nvidia_targets(targets: str | Target | Iterable[str | Target]) -> list[Target]:
    found = {t.name: t for t in map(find_target, [targets] if isinstance(targets, str | Target) else targets)}
    if not found or any(target.is_amd for target in found.values()):
        raise ValueError(f"targets must be one or more of NVIDIA's; found {list(found)}")
    return sorted(found.values(), key=lambda target: target.generation)


def _built(launch: Launch, arguments: Arguments, target: Target) -> Specialization:
    """With no limit on waits, whose reports would be for Python to read."""
    specialization = specialization_of(launch, arguments, target, wait_limit=0.0)
    require_cooperative(specialization, launch.cooperative)
    require_parameters_fit(specialization.function, len(arguments.values))
    for name in specialization.written & arguments.maps.keys():
        arguments.maps[name].require_storable(specialization.function.name, name)
    specialization.build()
    return specialization


def _where_possible(launch: Launch, arguments: Arguments) -> tuple[list[Specialization], dict[str, str]]:
    specializations = []
    errors = {}
    for target in TARGETS.values():
        try:
            specializations += (
                [] if target.is_amd or not nvrtc.supports(target) else [_built(launch, arguments, target)]
            )
        except (CompileError, ValueError) as error:
            errors[target.name] = error
    if not specializations:
        raise errors[DEFAULT_TARGET.name]
    return specializations, {name: str(error).partition("\n")[0] for name, error in errors.items()}


def fatbin_library() -> Any:
    try:
        from cuda.bindings import nvfatbin

        nvfatbin.version()
    except Exception as error:  # its type depends on the version of the bindings
        raise UnavailableError(f"exporting needs NVIDIA's nvFatbin library: {_INSTALL}") from error
    return nvfatbin


def _fatbin(library: ModuleType, name: str, specializations: Sequence[Specialization]) -> bytes:
    handle = library.create(["-compress=false"], 1)
    try:
        for specialization in specializations:
            binary = specialization.build().binary
            library.add_cubin(
                handle, binary, len(binary), specialization.function.target.name.removeprefix("sm_"), name
            )
        library.get(handle, packed := bytearray(library.size(handle)))
        return bytes(packed)
    except library.nvFatbinError as error:
        raise UnavailableError(f"nvFatbin refused NVRTC's code ({error}): {_INSTALL}") from error
    finally:
        library.destroy(handle)


def _source(specializations: Sequence[Specialization]) -> str:
    """Targets whose code is the same share a section."""
    sections: dict[str, list[Target]] = {}
    for specialization in specializations:
        sections.setdefault(specialization.source, []).append(specialization.function.target)
    flags = " ".join(nvrtc.options(specializations[0].function.target)[1:])
    lines = [
        f"// Generated by Lanewise: {FORMAT} version {VERSION}.",
        f"// The fatbin holds what NVRTC made of this, with {flags}",
    ]
    for text, targets in sections.items():
        condition = " || ".join(f"__CUDA_ARCH__ == {10 * target.generation}" for target in targets)
        lines += [f"\n// {', '.join(target.name for target in targets)}", f"#if {condition}", f"{text}#endif"]
    return "\n".join(lines) + "\n"


def _manifest(
    launch: Launch, arguments: Arguments, specializations: Sequence[Specialization], skipped: dict[str, str]
) -> str:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "kernel": specializations[0].function.name,
        "symbol": symbol(specializations[0].function),
        "nvrtc": ".".join(map(str, nvrtc.version())),
        "block": launch.block,
        "cluster": launch.cluster,
        "pdl": launch.pdl,
        **({"cooperative": True} if launch.cooperative else {}),
        "parameters": list(arguments.values),
        "constants": {
            name: repr(kind)
            for name, kind in arguments.kinds.items()
            if name not in arguments.values and not isinstance(kind, StructType)
        },
        "targets": {
            v.function.target.name: {"registers": v.build().registers, "shared_bytes": v.function.bytes_in("shared")}
            for v in specializations
        },
        "skipped": skipped,
    }
    return json.dumps(document, indent=2) + "\n"


def _require_replaceable(paths: Sequence[Path], manifest: Path) -> None:
    """Only an earlier export is written over, and none from a release whose files we might not know."""
    try:
        document = json.loads(manifest.read_bytes())
        is_ours = document["format"] == FORMAT
    except (OSError, ValueError, LookupError, TypeError):
        is_ours = False
    if is_ours and (version := document.get("version")) != VERSION:
        raise FileExistsError(
            f"{manifest} is of version {version!r} of the export format, and this Lanewise writes version {VERSION}; "
            "upgrade Lanewise, or choose another folder or name"
        )
    for path in paths:
        if os.path.lexists(path) and not (is_ours and path.is_file()):
            raise FileExistsError(f"{path} exists and is not from an earlier export; choose another folder or name")


def export_classified(
    launch: Launch, arguments: Arguments, folder: Path, name: str | None, targets: Sequence[Target] | None
) -> Exported:
    name = _c_name(launch.kernel.__name__, name)
    library = fatbin_library()
    h, fatbin, cu, manifest = paths = [folder / f"{name}_kernel.{kind}" for kind in ("h", "fatbin", "cu", "json")]
    _require_replaceable(paths, manifest)
    if targets is None:
        specializations, skipped = _where_possible(launch, arguments)
    else:
        specializations = [_built(launch, arguments, target) for target in targets]
        skipped = {}
    packed = _fatbin(library, name, specializations)
    files = {
        manifest: _manifest(launch, arguments, specializations, skipped).encode(),
        fatbin: packed,
        cu: _source(specializations).encode(),
        h: header(name, launch, arguments, specializations, packed).encode(),
    }
    write_all(folder, files)
    built = tuple(specialization.function.target.name for specialization in specializations)
    return Exported(header=h, fatbin=fatbin, source=cu, manifest=manifest, targets=built, skipped=skipped)


def export(
    launch: Launch,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    to: str | os.PathLike[str],
    name: str | None = None,
    targets: str | Target | Iterable[str | Target] | None = None,
) -> Exported:
    """Write the code of `launch(*args, **kwargs)` into the folder `to`: a fatbin, its source, a C header, a manifest.

    Host arrays will do, and no GPU is needed. `name` starts the names of the files and the C functions. `targets` are
    by default all of NVIDIA's for which the kernel compiles; if they are given, it must compile for each.
    """
    if not isinstance(launch, Launch):
        raise TypeError(f"export takes a kernel with its grid and block, as in scale[grid, 256]; found {launch!r}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of the kernel's arguments; found a {type(args).__name__}")
    arguments = arguments_of(launch, args, kwargs or {})
    return export_classified(launch, arguments, Path(to), name, None if targets is None else nvidia_targets(targets))
