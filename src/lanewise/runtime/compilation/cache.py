"""The disk cache of machine code. It is disposable: whatever goes wrong with it, we compile instead.

An entry's name is the hash of the generated source, the options and the toolchain's version, so it cannot go stale.
It holds a checksum, a line of JSON with the PTX and the log, and the binary. It appears by an atomic rename.
The entries of `traces` share its folder, its checksums and its cap.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Protocol

from lanewise.codegen import clang, nvrtc
from lanewise.codegen.nvrtc import Artifact
from lanewise.ir.targets import Target
from lanewise.runtime.compilation.files import write_atomically

DEFAULT_LIMIT = 1 << 30
_OURS = re.compile(r"[0-9a-f]{64}\.(kernel|trace)(\..*\.part)?")


class _Toolchain(Protocol):
    def version(self) -> object: ...
    def options(self, target: Target) -> list[str]: ...
    def build(self, source: str, target: Target) -> Artifact: ...


def directory() -> Path:
    chosen = os.environ.get("LANEWISE_CACHE_DIR")
    return Path(os.path.expanduser(chosen or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lanewise")))


def limit() -> int:
    """The most bytes that the cache keeps; 0 turns it off."""
    text = os.environ.get("LANEWISE_CACHE_BYTES") or str(DEFAULT_LIMIT)
    if not text.isdecimal():
        raise ValueError(f"LANEWISE_CACHE_BYTES must be a whole number of bytes; found {text!r}")
    return int(text)


def entries() -> list[tuple[float, int, str]]:
    """Each entry's time of last use, size and path, the oldest first."""
    found = []
    with contextlib.suppress(OSError), os.scandir(directory()) as listing:
        for entry in listing:
            with contextlib.suppress(OSError):  # another process has evicted it
                if _OURS.fullmatch(entry.name):
                    found.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    return sorted(found)


def kernels_among(listed: list[tuple[float, int, str]]) -> int:
    return sum(".kernel" in os.path.basename(path) for *_, path in listed)


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def read(name: str) -> bytes | None:
    path = directory() / name
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if data[:32] != _checksum(path, data[32:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return data[32:]


def write(name: str, payload: bytes) -> None:
    if len(payload) > limit():  # it would push out every other entry, and then go itself
        return
    path = directory() / name
    with contextlib.suppress(OSError):
        write_atomically(path, _checksum(path, payload) + payload)
        _evict()


def _evict() -> None:
    present = entries()
    excess = sum(size for _, size, _ in present) - limit()
    for _, size, path in present:
        if excess > 0:
            Path(path).unlink(missing_ok=True)
            excess -= size


def _toolchain(target: Target) -> _Toolchain:
    return clang if target.is_amd else nvrtc


def key_of(source: object, target: Target) -> str:
    toolchain = _toolchain(target)
    return hashlib.sha256(repr((source, toolchain.options(target), toolchain.version())).encode()).hexdigest()


def artifact(key: str, target: Target) -> Artifact | None:
    if (payload := read(f"{key}.kernel")) is None:
        return None
    header, _, binary = payload.partition(b"\n")
    return (clang.Artifact if target.is_amd else Artifact)(binary, *json.loads(header))


def build(source: str, target: Target) -> Artifact:
    if not limit():
        return _toolchain(target).build(source, target)
    key = key_of(source, target)
    found = artifact(key, target)
    if found is None:
        found = _toolchain(target).build(source, target)
        write(f"{key}.kernel", json.dumps([found.ptx, found.log]).encode() + b"\n" + found.binary)
    return found
