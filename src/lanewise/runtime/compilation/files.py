"""Writes files so that a reader, or a failure, never leaves them half written."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(".part", f"{path.name}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.chmod(partial, 0o644)  # a cache may be filled by one user and read by another
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def write_all(folder: Path, files: Mapping[Path, bytes]) -> None:
    """All of the files, or else the folder is left as it was."""
    with contextlib.ExitStack() as undo:
        for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
            with contextlib.suppress(FileExistsError):  # another process has just made it
                missing.mkdir()
                undo.callback(_remove_if_empty, missing)
        with tempfile.TemporaryDirectory(".part", ".", folder) as staging, contextlib.ExitStack() as restore:
            for path, data in files.items():
                Path(staging, path.name).write_bytes(data)
            for path in files:
                if path.exists():
                    os.replace(path, earlier := Path(staging, f"{path.name}.old"))
                    restore.callback(os.replace, earlier, path)
                os.replace(Path(staging, path.name), path)
                restore.callback(path.unlink)
            restore.pop_all()
        undo.pop_all()


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
